"""Tags and decoding for a node with several directions."""

import re

import pytest

from fairseq_ext.cli import vocab
from support.commands import PLUGIN, TRANSFORMER, run, train
from support.corpora import write_recipe

WORDS = {
    "de": ["Hund", "Katze", "Vogel"],
    "en": ["dog", "cat", "bird"],
    "fr": ["chien", "chat", "oiseau"],
}
PAIRS = ["de-en", "en-de", "fr-en", "en-fr"]
RECIPE = """
{tags}
train: {{text: words, pairs: {pairs}}}
test: {{text: words, pairs: {pairs}}}
"""


def project(folder, tags, pairs=PAIRS):
    for language, words in WORDS.items():
        (folder / f"words.{language}").write_text("\n".join(words) + "\n")
    tags = f"language_tags: {tags}" if tags else ""
    recipe = write_recipe(folder, RECIPE.format(tags=tags, pairs=pairs))
    vocab.main(f"--recipe {recipe} --dest {folder / 'vocab'}".split())
    return recipe


@pytest.mark.slow
@pytest.mark.parametrize("tags", ["[target]", "m2m", "mbart"])
def test_each_row_is_decoded_into_its_own_language(tmp_path, tags):
    recipe = project(tmp_path, tags)
    task = f"{tmp_path / 'vocab'} --task ext_translation --recipe {recipe}"
    # One long epoch is quicker than many short ones.
    recipe.write_text(recipe.read_text().replace("train: {", "train: {ratio: 120, "))
    flags = "--batch-size 16 --dropout 0 --max-epoch 1 --disable-validation"
    train(f"{task} {TRANSFORMER} {flags}", tmp_path / "model")
    output = run(
        f"fairseq-generate {task} --user-dir {PLUGIN} --beam 1 --max-len-b 5 --cpu "
        f"--path {tmp_path / 'model/checkpoint_last.pt'} --num-workers 0"
    )
    found = dict(re.findall(r"^D-(\d+)\t\S+\t(.*)", output, re.M))
    expected = [word for pair in PAIRS for word in WORDS[pair[-2:]]]
    assert [found[str(row)] for row in range(12)] == expected
