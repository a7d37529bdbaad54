"""``augment``, ``join`` and ``span_mask`` in recipes, through fairseq's iterator."""

import itertools
import re

import pytest
from fairseq.data import Dictionary

from support.corpora import batches, set_up, write_recipe

ROWS = 60
TRANSLATION = "--task ext_translation -s de -t en"
WORDS = [f"{letter}{n}" for letter in "dDeE" for n in range(ROWS)]


@pytest.fixture
def here(tmp_path):
    """Line n is its own word, once to three times. Every tenth is held out as well."""
    dictionary = Dictionary(extra_special_symbols=[*WORDS, "İ", "<BT>", "<mask>"])
    dictionary.nspecial = 4
    for name in ("dict.de.txt", "dict.en.txt", "dict.txt"):
        dictionary.save(str(tmp_path / name))
    for language in ("de", "en"):
        lines = [f"{f'{language[0]}{n} ' * (1 + n % 3)}\n" for n in range(ROWS)]
        (tmp_path / f"a.{language}").write_text("".join(lines))
        (tmp_path / f"valid.{language}").write_text("".join(lines[::10]))
    return tmp_path


def task_of(here, recipe, flags=TRANSLATION):
    return set_up(f"{here} {flags} --recipe {write_recipe(here, recipe)}")


def text_of(task, tokens):
    return [task.source_dictionary.string(row[row != 1]) for row in tokens]


def epoch_of(task, epoch=1, **limits):
    """Return the source and the target of each row that an epoch trains on."""
    return sorted(
        pair
        for batch in batches(task, epoch=epoch, **limits)
        for pair in zip(
            text_of(task, batch["net_input"]["src_tokens"]),
            text_of(task, batch["target"]),
            strict=True,
        )
    )


def lines_in(text):
    return [int(n) for n, _ in itertools.groupby(re.findall(r"\d+", text))]


def test_a_mixs_changes_reach_its_corpora_and_take_turns_by_seed(here):
    recipe = """
train:
  augment: [upper_case: 0.5]
  variants: 2
  corpora: {a: {text: a}, plain: {text: valid, augment: []}}
"""
    task = task_of(here, recipe)
    first, second, third = (epoch_of(task, epoch) for epoch in (1, 2, 3))
    assert first == third != second
    assert all(source.isupper() == target.isupper() for source, target in first)
    assert 15 < sum(source.isupper() for source, _ in first) < 45
    assert sum(source.islower() for source, _ in first if "0" in source) >= 6
    assert epoch_of(task_of(here, recipe, f"{TRANSLATION} --seed 2")) != first


def test_each_side_follows_its_own_language(here):
    for language in ("tr", "en"):
        (here / f"i.{language}").write_text("i\n")
    task = task_of(here, "train: {text: i, pair: tr-en, augment: [upper_case: 1]}")
    assert epoch_of(task) == [("İ", "<unk>")]
    recipe = (
        "train: {text: i, pair: tr-en, augment: [upper_case: {p: 1, language: tr}]}"
    )
    assert epoch_of(task_of(here, recipe)) == [("İ", "İ")]


@pytest.mark.parametrize(
    "recipe",
    [
        "{text: a, NOISE, filter: {not_in: valid}}",
        "{filter: {not_in: valid}, corpora: {a: {text: a, NOISE}}}",
        "{filter: {not_in: valid}, corpora: {m: {NOISE, corpora: {a: {text: a}}}}}",
    ],
)
def test_no_held_out_line_is_joined_or_hidden_by_a_change(here, recipe):
    noise = "augment: [upper_case: 0.5], map: [join: {p: 1, rows: 3}]"
    recipe = f"train: {recipe.replace('NOISE', noise)}\nvalid: {{text: valid}}"
    rows = epoch_of(task_of(here, recipe))
    assert all(lines_in(source) == lines_in(target) for source, target in rows)
    kept = [n for n in range(ROWS) if n % 10]
    expected = [kept[at : at + 3] for at in range(len(kept))]
    assert sorted(lines_in(source) for source, _ in rows) == expected


def test_a_mixs_slice_and_filter_hold_for_its_corporas_joins(here):
    recipe = """
train:
  slice: {stop: 30}
  filter: {min_length: 3, max_length: 6}
  corpora: {a: {text: a, map: [join: {p: 1, rows: 4}]}, b: {text: valid, ratio: 0}}
"""
    kept = [n for n in range(30) if n % 3]
    rows = sorted(lines_in(source) for source, _ in epoch_of(task_of(here, recipe)))
    assert rows == [kept[at : at + 2] for at in range(len(kept))]


@pytest.mark.parametrize("share", ["ratio: 1", "epoch_size: 60"])
@pytest.mark.parametrize(
    ("flags", "limits"),
    [
        ("", {"max_positions": (7, 7)}),
        ("", {"max_tokens": 7, "max_positions": (1024, 1024)}),
        ("--truncate-source --max-source-positions 7", {"max_positions": (7, 1024)}),
    ],
)
def test_a_join_keeps_within_the_runs_limits(here, share, flags, limits):
    recipe = f"train: {{text: a, {share}, map: [join: 1, prepend: <BT>]}}"
    rows = epoch_of(task_of(here, recipe, f"{TRANSLATION} {flags}"), **limits)
    assert sorted(lines_in(source)[0] for source, _ in rows) == list(range(ROWS))
    assert max(len(source.split()) for source, _ in rows) == 6
    for source, target in rows:
        assert source == f"<BT> {target.replace('e', 'd')}"


@pytest.mark.parametrize("share", ["ratio: 1", "epoch_size: 60"])
def test_no_variant_passes_the_length_limit(here, share):
    (here / "more.py").write_text(
        "def words(texts, rng):\n    return {'source': texts['source'] + 'd0 ' * 4}\n"
    )
    change = "python: {function: 'more:words', p: 0.2}"
    task = task_of(here, f"train: {{text: a, {share}, augment: [{change}]}}")
    epochs = [epoch_of(task, n, max_positions=(6, 6)) for n in (1, 2)]
    assert max(len(source.split()) for rows in epochs for source, _ in rows) == 5
    # Whole passes lose a row only where it is too long. A weighted mix loses it always.
    first, second = ({target for _, target in rows} for rows in epochs)
    assert (first == second) == (share != "ratio: 1")


def test_monolingual_text_is_masked_in_the_source_alone(here):
    task = task_of(
        here, "train: {text: a, pair: de-de, map: [join: 1, span_mask: 0.5]}"
    )
    rows = epoch_of(task)
    assert rows != epoch_of(task, 2)
    for source, target in rows:
        assert "<mask>" in source and "<mask>" not in target
        assert re.fullmatch(source.replace("<mask>", ".+"), target)


@pytest.mark.parametrize("kind", ["text: a.de", "records: documents.jsonl"])
def test_a_language_model_gets_every_token_of_its_changed_text(here, kind):
    lines = (here / "a.de").read_text().splitlines()
    records = (f'{{"source": "{a}\\n{b}"}}\n' for a, b in zip(*[iter(lines)] * 2))  # noqa: B905
    (here / "documents.jsonl").write_text("".join(records))
    flags = "--task ext_language_modeling --arch transformer_lm --tokens-per-sample 8"
    task = task_of(here, f"train: {{{kind}, augment: [upper_case: 0.5]}}", flags)
    words = " ".join(
        t for b in batches(task) for t in text_of(task, b["target"])
    ).split()
    assert sorted(map(str.lower, words)) == sorted(" ".join(lines).split())
    assert 30 < sum(map(str.isupper, words)) < 90


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("augment: [upper_case: 1.5]", "from 0 to 1"),
        ("augment: [typos: {p: 0.1, words: 2}]", "from 0 to 1"),
        ("augment: [typos: {p: 0.1, field: text}]", "field 'text'"),
        ("augment: [uppercase: 0.1]", "upper_case"),
        ("map: [join: -0.1]", "from 0 to 1"),
        ("map: [join: {p: 0.1, rows: [4, 2]}]", r"\[least, most\]"),
        ("map: [join: {p: 0.1, rows: 1}]", "2"),
        ("map: [append: {token: <BT>, after_eos: true}, join: 0.1]", "join before"),
        ("map: [span_mask: {p: 0.1, length: 0}]", "more than 0"),
        ("map: [span_mask: {p: 0.1, token: <gap>}]", "<gap> is not in the dictionary"),
    ],
)
def test_a_bad_setting_is_an_error_with_its_line(here, keys, message):
    with pytest.raises(ValueError, match=f"line 3.*{message}"):
        task_of(here, f"train:\n  text: a\n  {keys}").load_dataset("train")


def test_span_mask_needs_a_mask(task_for):
    task = task_for("train:\n  binarized: a\n  map: [span_mask: 0.3]")
    del task.source_dictionary.indices["<mask>"]
    with pytest.raises(ValueError, match="line 3.*<mask> is not in the dictionary"):
        task.load_dataset("train")
