"""``fairseq-ext vocab --extend`` fills spare slots, and changes no other id."""

import pytest

from fairseq_ext.cli import vocab
from support.commands import TRANSFORMER, train, updates
from support.corpora import write_recipe

FIRST = "language_tags: [source, target]\ntrain: {text: a}"
SECOND = """
language_tags: [source, target]
train:
  corpora:
    a: {text: a}
    back: {text: b, pair: fr-en, map: [prepend: <逆>]}
"""


@pytest.fixture
def build(tmp_path):
    """Runs the command, and returns the lines of each dictionary."""
    files = {"a.de": "ein Hund", "a.en": "a dog", "a.it": "un cane"}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")

    def dictionaries(recipe, flags="-s de -t en"):
        line = f"--recipe {write_recipe(tmp_path, recipe)} --dest {tmp_path}/v {flags}"
        assert vocab.main(line.split()) == 0
        paths = tmp_path.glob("v/dict*.txt")
        return {path.name: path.read_text("utf-8").splitlines() for path in paths}

    return dictionaries


def changes(before, after):
    return [(old, new) for old, new in zip(before, after, strict=True) if old != new]


def test_every_copy_gets_the_tags_and_a_new_language_gets_a_copy(build):
    before = build(FIRST + "\nvalid: {text: a, pair: it-en}")
    after = build(SECOND, "-s de -t en --extend")  # The files of `back` do not exist.
    assert sorted(after) == [f"dict.{own}.txt" for own in ("de", "en", "fr", "it")]
    for lines in after.values():
        assert changes(before["dict.de.txt"], lines) == [
            ("madeupword0000 0", "__fr__ 0"),
            ("madeupword0001 0", "<逆> 0"),
        ]
    assert build(SECOND, "-s de -t en --extend") == after


def test_separate_dictionaries_stay_apart(build):
    before = build(FIRST, "-s de -t en --separate")
    after = build(SECOND, "-s de -t en --extend")
    assert after["dict.fr.txt"] == after["dict.de.txt"] != after["dict.en.txt"]
    assert all(len(changes(before[name], after[name])) == 2 for name in before)


def test_a_language_models_dictionary_is_extended(build):
    flags = "--task ext_language_modeling"
    before = build("train: {text: a.de}", flags)["dict.txt"]
    after = build("train: {text: a.de, map: [prepend: <x>]}", f"{flags} --extend")
    assert changes(before, after["dict.txt"]) == [("madeupword0000 0", "<x> 0")]


def test_with_too_few_slots_or_no_dictionary_nothing_is_written(build, tmp_path):
    with pytest.raises(FileNotFoundError, match="dict.de.txt does not exist"):
        build(FIRST, "-s de -t en --extend")
    before = build(FIRST, "-s de -t en --spare 0")
    tags = ", ".join(f"<t{number}>" for number in range(9))
    with pytest.raises(ValueError, match="5 spare slots, but the recipe has 10 new"):
        build(SECOND.replace("<逆>", f"[{tags}]"), "-s de -t en --extend")
    assert build(FIRST, "-s de -t en --extend") == before


@pytest.mark.slow
def test_a_run_goes_on_with_the_new_tags(build, tmp_path):
    line = (
        f"{tmp_path}/v --task ext_translation --recipe {tmp_path}/mix.yaml -s de -t en"
    )
    line += (
        f" {TRANSFORMER} --share-all-embeddings --max-tokens 99 --disable-validation"
    )
    build(FIRST)
    train(f"{line} --max-epoch 1", tmp_path / "model")
    build(SECOND, "-s de -t en --extend")
    for language in ("fr", "en"):
        (tmp_path / f"b.{language}").write_text("a dog\n")
    train(f"{line} --max-epoch 2", tmp_path / "model")
    assert updates(tmp_path / "model") == 2
