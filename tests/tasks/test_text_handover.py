"""A model with a released model's kind of tokenizer, moved away from its files."""

import re
import shutil

import pytest
import sacrebleu
from fairseq.models.transformer import TransformerModel

from fairseq_ext.cli import vocab
from support.commands import PLUGIN, TRANSFORMER, logged, run, train
from support.corpora import write_recipe
from support.tiny_tokenizers import write_codes, write_gpt2, write_json

pytestmark = pytest.mark.slow

# Moses changes each of these, and only its detokeniser gives them back.
PAIRS = {
    'Der "Hund" läuft z.B. nicht.': "The well-known dog isn't running.",
    "Das Mädchen schläft, oder?": "She sleeps, doesn't it?",
}
OURS = f"--user-dir {PLUGIN} --task ext_translation"
BOTH = "{bpe: codes, moses: true}"
FLAGS = "--bpe subword_nmt --bpe-codes codes --tokenizer moses --eval-bleu-detok moses"
# The recipe's setting, and the flags that stand in for it in training, if any.
CASES = {
    "moses and codes": (BOTH, ""),
    "gpt2 and json": ("{source: {gpt2: g}, target: tokenizer.json}", ""),
    "flags": (BOTH, FLAGS),
}


@pytest.fixture(scope="module", params=CASES)
def moved(request, tmp_path_factory):
    """Holds a model that knows the pairs, its dictionaries, its log and raw text."""
    (setting, flags), root = CASES[request.param], tmp_path_factory.mktemp("cut")
    old, lines = root / "old", [*PAIRS, *PAIRS.values()] * 2
    old.mkdir()
    write_codes(old / "codes", lines)
    write_gpt2(old / "g", lines)
    write_json(old / "tokenizer.json", lines)
    # The model cannot know of one reference's last word, so BLEU is below 100.
    references = [text.replace("running", "running it") for text in PAIRS.values()]
    files = {
        "old/train.de": [*PAIRS] * 150,
        "old/train.en": [*PAIRS.values()] * 150,
        "valid.de": PAIRS,
        "valid.en": references,
    }
    for name, content in files.items():
        (root / name).write_text("\n".join(content), encoding="utf-8")
    splits = "train: {text: train}\nvalid: {text: ../valid}"
    recipe = write_recipe(old, f"tokenizer: {setting}\n{splits}")
    task = f"--recipe {recipe} -s de -t en"
    vocab.main(f"{task} --dest {root} --separate".split())
    if flags:
        write_recipe(old, splits)
    train(
        f"{root} --task ext_translation {task} {TRANSFORMER} {flags} --dropout 0 "
        "--batch-size 8 --max-update 110 --validate-interval 99 --eval-bleu "
        """--eval-bleu-args '{"beam": 1, "max_len_b": 40}'""",
        root / "saved",
        cwd=old,
    )
    shutil.rmtree(old)
    (root / "saved/checkpoint_last.pt").rename(root / "model.pt")
    return root


def decoded(folder, command, flags):
    output = run(
        f"fairseq-{command} {folder} --path {folder}/model.pt {OURS} --beam 1 {flags}",
        env={"FAIRSEQ_EXT_CACHE": str(folder / "another cache")},
    )
    return [
        t for _, t in sorted(re.findall(r"^D-(\d)\t\S+\t(.*)", output, re.M))
    ], output


def test_it_takes_raw_text_and_gives_text(moved):
    lines, output = decoded(moved, "interactive", f"--input {moved}/valid.de")
    assert lines == [*PAIRS.values()] and "<unk>" not in output
    hub = TransformerModel.from_pretrained(str(moved))
    assert hub.translate([*PAIRS], beam=1) == [*PAIRS.values()]
    assert all(hub.task.src_dict.unk() not in hub.encode(line) for line in PAIRS)


@pytest.mark.parametrize("moved", ["moses and codes"], indirect=True)
def test_words_are_split_once_if_the_flag_is_given_too(moved):
    flags = f"--input {moved}/valid.de --tokenizer moses -s de -t en"
    lines, output = decoded(moved, "interactive", flags)
    assert lines == [*PAIRS.values()] and "<unk>" not in output


def test_bleu_is_of_text(moved):
    lines, output = decoded(moved, "generate", "--gen-subset valid --scoring sacrebleu")
    references = (moved / "valid.en").read_text().splitlines()
    bleu = sacrebleu.corpus_bleu([*PAIRS.values()], [references]).score
    [*_, stats] = logged((moved / "saved/log").read_text())
    assert lines == [*PAIRS.values()] and f"BLEU = {bleu:.2f}" in output
    assert 0 < float(stats["valid_bleu"]) == round(bleu, 2) < 100
