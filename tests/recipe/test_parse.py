import json
from pathlib import Path

import pytest

from fairseq_ext.recipe.nodes.parse import load_recipe
from support.corpora import write_recipe

CLEAN = """\
version: 1
train:
  epoch_size: 1000000
  corpora:
    no: {text: é/train, pair: no-en, weight: 0.5}
    b:
      binarized: b
      weight: {1: 3, 5: 0}
      map:
        - swap
        - prepend: {token: <BT>}
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n# A note\n\n{CLEAN.rstrip()}".encode(),
        CLEAN.replace("1000000", "1e6").replace("0.5", '"0.50"').encode(),
        CLEAN.replace("- swap", "- swap: {}").replace("{token: <BT>}", "<BT>").encode(),
    ],
)
def test_other_spellings_read_the_same(tmp_path, saved):
    clean = load_recipe(write_recipe(tmp_path, CLEAN)).splits["train"]
    (tmp_path / "other.yaml").write_bytes(saved)
    other = load_recipe(tmp_path / "other.yaml").splits["train"]
    assert other.describe() == clean.describe()
    assert other.children["no"].set_keys() == {
        "text": [tmp_path / "é/train"],
        "pair": ("no", "en"),
        "weight": 0.5,
    }


def test_settings_are_described_as_release_4bdfb90_saved_them():
    """Saved positions compare this text. The JSON is that release's own output."""
    folder = Path(__file__).parent / "described"
    roots = load_recipe(folder / "recipe.yaml").splits.values()
    saved = json.loads((folder / "4bdfb90.json").read_text())
    assert [root.describe() for root in roots] == saved


def mix(*corpora, top=""):
    lines = [f"    c{n}: {{text: x, {keys}}}" for n, keys in enumerate(corpora)]
    return "\n".join([f"train:{top}", "  corpora:", *lines])


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (
            "train:\n  text: a\n  raito: 2",
            3,
            "unknown key `raito`. Did you mean `ratio`",
        ),
        ("trian: {text: a}", 1, "Did you mean `train`"),
        ("train:\n  text: a\n  text: b", 3, r"`text` is repeated \(first on line 2\)"),
        ("train: {text: a, binarized: b}", 1, "exactly one of"),
        ("train:", 1, "must be a mapping"),
        ("train: {text: a, remap: true}", 1, "`remap` goes with `binarized`"),
        ("train: {corpora: {}}", 1, "is empty"),
        ("version: 2\ntrain: {text: a}", 1, "Upgrade"),
        ("train:\n\ttext: a", 2, "spaces, not tabs"),
        ("version:\xa01\ntrain: {text: a}", 2, "Line 1 has a no-break space"),
        ("train:\n  text: a\n  ratio: 0,25", 3, "with a point for decimals"),
        ("train: {text: a, epoch_size: 100.000}", 1, "whole number"),
        ("train: {text: a, weight: 1}", 1, "no siblings"),
        (mix("ratio: -1"), 3, "0 or more.*corpus 'c0'"),
        (mix("ratio: .nan"), 3, "must be a number"),
        (mix("ratio: true"), 3, "must be a number"),
        (mix("weight: 1", "ratio: 1"), 4, "ratios or weights, never both"),
        (mix("weight: 1", "pair: a-b"), 4, "has no `weight`"),
        (mix("ratio: 2", top="\n  temperature: 2"), 4, "never both"),
        (mix("weight: {2: 1}"), 3, "from 1"),
        (mix("pair: de"), 3, "two languages"),
        (mix("map: [word_drop: {p: 1}]"), 3, "Did you mean `word_dropout`"),
        (mix("map: [word_dropout: {p: 2}]"), 3, "probability"),
        (mix("map: [prepend]"), 3, "needs `token`"),
        ("train: !!python/object/apply:os.getcwd []", 1, "not allowed"),
        ("train: &a {corpora: {b: *a}}", 1, "the value that holds it"),
        ("train: " + "[" * 50_000, 1, "64 levels"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
            7,
            "200,000 values",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_recipe_gives_file_line_and_cause(tmp_path, text, line, message):
    with pytest.raises(ValueError, match=rf"mix.yaml, line {line}: .*{message}"):
        load_recipe(write_recipe(tmp_path, text))


def test_an_oversized_empty_or_absent_recipe(tmp_path):
    with pytest.raises(ValueError, match="larger than the limit"):
        load_recipe(write_recipe(tmp_path, "# note\n" * 400_000))
    with pytest.raises(ValueError, match="is empty"):
        load_recipe(write_recipe(tmp_path, "# note"))
    with pytest.raises(FileNotFoundError, match="--recipe"):
        load_recipe(tmp_path / "absent.yaml")
