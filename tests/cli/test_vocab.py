import random
import re
import shlex

import pytest
from fairseq.data import Dictionary
from fairseq.tasks.translation import TranslationTask

from fairseq_ext.cli import demo, vocab
from support.corpora import set_up, write_recipe

pytestmark = pytest.mark.slow


def make(folder, recipe, flags="-s de -t en"):
    path = write_recipe(folder, recipe)
    return vocab.main(shlex.split(f"--recipe {path} --dest {folder / 'out'} {flags}"))


@pytest.fixture
def raw(tmp_path):
    for language in ("de", "en", "fr"):
        lines = [f"{language} word{n} and some more words" for n in range(40)]
        (tmp_path / f"raw.{language}").write_text("\n".join(lines))
    return tmp_path


def test_words_tags_and_spare_slots_from_the_training_rows_alone(raw):
    recipe = """
language_tags: [source]
train: {text: raw, slice: {stop: 0.5, shuffle: true}, map: [prepend: <BT>]}
valid: {text: raw, pair: fr-en, slice: {start: 0.5, shuffle: true}}
"""
    make(raw, recipe)
    assert (
        len(
            {(raw / f"out/dict.{lang}.txt").read_bytes() for lang in ("de", "en", "fr")}
        )
        == 1
    )
    dictionary = Dictionary.load(str(raw / "out/dict.de.txt"))
    assert all(
        tag in dictionary
        for tag in ("<BT>", "<mask>", "__de__", "__fr__", "madeupword0015")
    )
    assert (len(dictionary) % 8, dictionary[4], dictionary.count[4]) == (0, "and", 40)
    task = set_up(
        f"{raw / 'out'} --task ext_translation --recipe {raw / 'mix.yaml'} -s de -t en"
    )
    unknown = {
        s: sum(3 in row["target"] for row in task.load_dataset(s))
        for s in ("train", "valid")
    }
    assert unknown == {"train": 0, "valid": 20}


def test_nothing_is_overwritten_without_force(raw):
    recipe, flags = (
        "tokenizer: spm.model\ntrain: {text: raw.en}",
        "--task ext_language_modeling",
    )
    make(raw, recipe, f"{flags} --sentencepiece 26")
    model = (raw / "spm.model").read_bytes()
    (raw / "out/dict.txt").unlink()
    with pytest.raises(FileExistsError, match="spm.model exists.*--force"):
        make(raw, recipe, f"{flags} --sentencepiece 25")
    with pytest.raises(ValueError, match="cannot train --sentencepiece 9000.*too high"):
        make(raw, recipe, f"{flags} --sentencepiece 9000 --force")
    assert ((raw / "spm.model").read_bytes(), (raw / "out/dict.txt").exists()) == (
        model,
        False,
    )
    make(raw, recipe, f"{flags} --sentencepiece 26 --force")
    assert "▁word" in Dictionary.load(str(raw / "out/dict.txt"))


def test_a_binarized_corpus_keeps_its_ids(raw, folder):
    make(raw, "train: {corpora: {a: {binarized: a}, raw: {text: raw}}}", "")
    task = set_up(f"{raw / 'out'} --task ext_translation --recipe {raw / 'mix.yaml'}")
    assert len(task.load_dataset("train")) == 160


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--source-lang"),
        ("--task translation", "reads text"),
        ("-s de -t en --sentencepiece 9", "`tokenizer: spm.model`"),
    ],
)
def test_what_is_missing_is_named(raw, flags, message):
    with pytest.raises(ValueError, match=message):
        make(raw, "train: {text: raw}", flags)


def test_each_side_gets_its_own_words_and_model(raw):
    recipe = """
tokenizer: {source: from.model, target: {sentencepiece: to.model, keep_unk: false}}
train: {corpora: {a: {text: raw}, b: {text: raw, pair: fr-en}}}
"""
    make(raw, recipe, "-s de -t en --separate --sentencepiece 24")
    de, fr, en = (
        Dictionary.load(str(raw / f"out/dict.{lang}.txt"))
        for lang in ("de", "fr", "en")
    )
    assert de == fr and "f" in de and "f" not in en
    assert (raw / "from.model").read_bytes() != (raw / "to.model").read_bytes()
    task = set_up(
        f"{raw / 'out'} --task ext_translation --recipe {raw / 'mix.yaml'} -s de -t en"
    )
    rows = task.load_dataset("train")
    assert not any(3 in row["source"] or 3 in row["target"] for row in rows)


def test_separate_dictionaries_begin_as_those_of_fairseq_preprocess(raw):
    make(raw, "train: {text: raw}", "-s de -t en --separate")
    for language in ("de", "en"):
        stock = TranslationTask.build_dictionary(
            [str(raw / f"raw.{language}")], padding_factor=1
        )
        ours = Dictionary.load(str(raw / f"out/dict.{language}.txt"))
        assert ours.symbols[: len(stock) + 1] == [*stock.symbols, "<mask>"]


@pytest.mark.parametrize(
    ("node", "flags", "message"),
    [
        ("pair: en-de", "-s de -t en --separate", "de is on both"),
        ("map: [swap]", "-s de -t en --separate", "`swap` exchanges"),
        ("", "--task ext_masked_lm --separate", "is for translation"),
        ("tokenizer: a.json", "-s de -t en --sentencepiece 24", "uses 0"),
    ],
)
def test_what_cannot_be_made_is_refused(raw, node, flags, message):
    with pytest.raises(ValueError, match=message):
        make(raw, f"train: {{text: raw, {node}}}", flags)


def test_too_many_characters_are_met_with_our_own_flags(tmp_path):
    rng = random.Random(0)
    signs = [chr(0x4E00 + n) for n in range(2500)]
    lines = ["".join(rng.choices(signs[:600], k=40)) + sign for sign in signs]
    (tmp_path / "zh").write_text("\n".join(lines), encoding="utf-8")
    recipe = "tokenizer: spm.model\ntrain: {text: zh}"
    flags = "--task ext_language_modeling --sentencepiece 2000 --sentencepiece-type bpe"
    with pytest.raises(ValueError, match="--character-coverage") as error:
        make(tmp_path, recipe, flags)
    assert not re.search("character_coverage|vocab_size", str(error.value))
    with pytest.raises(ValueError, match="--character-coverage must be from 0.98"):
        make(tmp_path, recipe, f"{flags} --character-coverage 0.95")
    assert make(tmp_path, recipe, f"{flags} --character-coverage 0.98") == 0


def test_the_demo_learns_to_translate(capsys):
    assert demo.main(["--epochs", "2"]) == 0
    output = capsys.readouterr().out
    first, second = map(float, re.findall(r"validation loss ([\d.]+)", output))
    assert second < first
    assert int(re.search(r"(\d+) of 60 translations", output)[1]) > 50


@pytest.mark.parametrize("flags", ["", "--sentencepiece 50"])
def test_augmented_text_has_no_unknown_tokens(raw, flags):
    recipe = """
train:
  text: raw
  augment: [upper_case: 0.2, title_case: 0.2, typos: 0.3]
  map: [span_mask: 0.1]
"""
    top = "tokenizer: spm.model" if flags else ""
    make(raw, top + recipe, f"-s de -t en --seed 7 {flags}")
    task = set_up(
        f"{raw / 'out'} --task ext_translation --recipe {raw / 'mix.yaml'} -s de -t en "
        "--seed 7"
    )
    dataset, seen = task.load_dataset("train"), set()
    for epoch in 1, 2, 3, 4:
        dataset.set_epoch(epoch)
        seen.update(i for row in dataset for i in row["source"].tolist())
    symbols = {task.source_dictionary[i] for i in seen}
    assert "<mask>" in symbols and "<unk>" not in symbols
    assert any(symbol.isupper() for symbol in symbols)


def test_augmented_rows_that_a_slice_holds_out_are_not_read(raw):
    make(raw, "train: {text: raw, slice: {stop: 20}, augment: [upper_case: 1]}")
    dictionary = Dictionary.load(str(raw / "out/dict.de.txt"))
    assert [f"WORD{n}" in dictionary for n in range(40)] == [True] * 20 + [False] * 20


def test_a_mixs_slice_counts_its_binarized_rows_as_training_does(raw, folder):
    corpora = "corpora: {a: {binarized: a}, raw: {text: raw}}"
    make(raw, f"train: {{slice: {{stop: 125}}, {corpora}}}")
    dictionary = Dictionary.load(str(raw / "out/dict.de.txt"))
    assert [n for n in range(40) if f"word{n}" in dictionary] == [0, 1, 2, 3, 4]
