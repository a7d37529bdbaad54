"""``preprocess`` takes the names of ``augment``'s changes, in training and decoding."""

import pytest
from fairseq import checkpoint_utils

from fairseq_ext.cli import vocab
from support.commands import TRANSFORMER, train
from support.corpora import set_up, write_recipe

pytestmark = pytest.mark.slow


def prepared(folder, recipe, flags):
    flags += f" --recipe {write_recipe(folder, recipe)}"
    vocab.main(f"{flags} --dest {folder}/data".split())
    return f"{folder}/data {flags}"


def test_each_side_follows_its_own_language_and_a_checkpoint_needs_no_trust(tmp_path):
    (tmp_path / "a.tr").write_text("İyi günler, bilgi!\n", "utf-8")
    (tmp_path / "a.en").write_text("Good day, info!\n")
    recipe = "train: {text: a, preprocess: [strip_punctuation, upper_case]}"
    line = prepared(tmp_path, recipe, "--task ext_translation -s tr -t en")
    task = set_up(line)
    [row], words = task.load_dataset("train"), task.source_dictionary
    assert words.string(row["source"]) == "İYİ GÜNLER BİLGİ"
    assert words.string(row["target"]) == "GOOD DAY INFO"
    train(
        f"{line} {TRANSFORMER} --max-tokens 99 --max-update 1 --disable-validation",
        tmp_path / "model",
    )
    (tmp_path / "mix.yaml").unlink()
    _, cfg, loaded = checkpoint_utils.load_model_ensemble_and_task(
        [f"{tmp_path}/model/checkpoint_last.pt"]
    )
    assert loaded.build_bpe(cfg.bpe).encode("bilgi?") == "BİLGİ"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("preprocess: [lower_case], language: tr", "ırmak ile"),
        ("preprocess: [lower_case]", "irmak ile"),
        ("preprocess: [lower_case, title_case]", "Irmak Ile"),
    ],
)
def test_a_corpus_in_one_language_names_it(tmp_path, keys, expected):
    (tmp_path / "a.txt").write_text("IRMAK İLE\n", "utf-8")
    recipe = f"train: {{text: a.txt, {keys}}}"
    task = set_up(prepared(tmp_path, recipe, "--task ext_language_modeling"))
    [row] = task.load_dataset("train")
    assert task.dictionary.string(row["target"]) == expected
    assert task.build_bpe(None).encode("IRMAK İLE") == expected
