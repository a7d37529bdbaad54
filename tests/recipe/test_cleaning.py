"""``unique`` and ``not_in``, against Python's sets."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.cli import vocab
from fairseq_ext.formats import row_hashes
from fairseq_ext.recipe.building import comparison
from support.commands import OPTIMIZER, PLUGIN, TRANSFORMER, logged, run
from support.corpora import set_up, write_pairs, write_recipe, write_rows
from support.raw import RawFolder


@pytest.fixture
def raw(tmp_path):
    return RawFolder(tmp_path)


def write(raw, **corpora):
    """Write each corpus, a list of pairs, as plain text and as a table."""
    for name, rows in corpora.items():
        de, en = ("".join(f"{row[side]}\n" for row in rows) for side in (0, 1))
        table = "".join(f"{a}\t{b}\n" for a, b in [("source", "target"), *rows])
        raw.write({f"{name}.de": de, f"{name}.en": en, f"{name}.tsv": table})
    return raw


def random_pairs(seed, rows):
    words = np.random.default_rng(seed).integers(14, size=(rows, 2))
    return [(f"w{a}", f"w{b}") for a, b in words]


HALVES = st.sampled_from([0, 1, 2**63, 2**64 - 1])


@given(st.lists(st.lists(st.tuples(HALVES, HALVES), max_size=9), max_size=5))
def test_repeats_are_those_of_a_set(monkeypatch, blocks):
    monkeypatch.setattr(row_hashes, "_BUCKET_ROWS", 4)
    rows = [row for block in blocks for row in block]
    arrays = (np.array(block, np.uint64).reshape(-1, 2) for block in blocks)
    expected = [row in rows[:at] for at, row in enumerate(rows)]
    assert row_hashes.repeats(arrays, len(rows)).tolist() == expected


def test_unique_keeps_the_first_across_the_corpora_of_a_mix(raw, monkeypatch):
    monkeypatch.setattr(comparison, "_TEXT_ROWS", 16)
    a, b = random_pairs(1, 90), random_pairs(2, 120)
    recipe = (
        "train: {filter: {unique: true}, corpora: {a: {text: a}, b: {records: b.tsv}}}"
    )
    assert write(raw, a=a, b=b).rows(recipe) == list(dict.fromkeys(a + b))
    first, second = len(set(a)), len(set(b) - set(a))
    assert raw.counts(recipe) == {
        "a": {"rows": first, "unique": 90 - first},
        "b": {"rows": second, "unique": 120 - second},
    }


def test_unique_by_one_field_sees_only_the_rows_that_are_left(raw):
    rows, firsts = random_pairs(3, 60), {}
    for source, target in rows[10:]:
        firsts.setdefault(target, (source, target))
    recipe = "train: {text: a, slice: {start: %d}, filter: {unique: target}}"
    write(raw, a=rows).rows(recipe % 0)
    assert raw.rows(recipe % 10) == list(firsts.values())


def test_rows_are_compared_by_text_apart_from_spacing(raw):
    raw.write({"a.de": b"new\nother\n new \t\nNew\n", "a.en": b"x y\nx y\nx  y\nx y\n"})
    counts = raw.counts("train: {text: a, filter: {unique: true}}")
    assert counts == {"train": {"rows": 3, "unique": 1}}


def test_a_swapped_copy_is_no_repeat_and_a_switched_off_one_claims_no_row(raw):
    recipe = """
    train:
      filter: {unique: true}
      corpora:
        unused: {text: a, ratio: 0}
        forth: {text: a}
        back: {text: a, map: [swap]}
    """
    write(raw, a=[("a", "b"), ("c", "c")])
    assert raw.rows(recipe) == [("a", "b"), ("c", "c"), ("b", "a"), ("c", "c")]


def test_not_in_drops_a_row_that_shares_either_side(raw):
    rows, valid, test = random_pairs(4, 80), random_pairs(5, 2), random_pairs(6, 2)
    recipe = """
    train: {records: a.tsv, filter: {not_in: [valid, test]}}
    valid_news: {text: valid}
    test: {records: test.tsv}
    """
    for held_out in valid, random_pairs(7, 3):  # A cached result must not outlive it.
        write(raw, a=rows, valid=held_out, test=test)
        sources, targets = zip(*held_out, *test, strict=True)
        kept = [(a, b) for a, b in rows if a not in sources and b not in targets]
        assert 0 < len(kept) < len(rows)
        assert raw.rows(recipe) == kept


def test_not_in_sees_the_pair_whichever_way_it_is_trained(raw):
    write(raw, a=[("Hund", "dog"), ("Katze", "cat")], valid=[("Hund", "hound")])
    recipe = """
    train:
      filter: {not_in: valid}
      corpora: {forth: {text: a}, back: {text: a, pair: en-de}}
    valid: {text: valid}
    """
    assert ("Hund", "dog") not in raw.rows(recipe)
    assert {("Katze", "cat"), ("cat", "Katze")} <= set(raw.rows(recipe))


@pytest.mark.slow
def test_binarized_corpora_and_the_data_folders_splits_are_compared_by_ids(tmp_path):
    raw = RawFolder(write_pairs(tmp_path, 30, lengths=(12, 14)))
    recipe = """
    train:
      filter: {unique: true, not_in: valid}
      corpora: {half: {binarized: ., slice: {stop: 15}}, again: {binarized: .%s}}
    """
    assert raw.counts(recipe % "") == {
        "half": {"rows": 15},
        "again": {"rows": 15, "unique": 15},
    }
    with pytest.raises(ValueError, match=r"'again' is empty \(not_in dropped 20\)"):
        raw.counts(recipe % ", split: valid")


def test_the_same_text_with_another_label_is_no_repeat(raw):
    raw.write({"a.csv": "input0,label\na,x\na,y\na,x\nb,x\n"})
    flags = "--task ext_sentence_prediction --arch roberta"
    for fields, rows in ("true", 3), ("input0", 2):
        recipe = f"train: {{records: a.csv, filter: {{unique: {fields}}}}}"
        assert len(raw.task(recipe, flags).dataset("train")) == rows


def test_a_second_start_compares_nothing(raw, monkeypatch):
    recipe = "train: {text: a, filter: {unique: true, not_in: valid}}\nvalid: {text: b}"
    rows = write(raw, a=random_pairs(8, 50), b=random_pairs(9, 2)).rows(recipe)
    monkeypatch.delattr(comparison.Comparison, "field_hashes")
    assert raw.rows(recipe) == rows


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("unique: sorce", "no field `sorce`.*source"),
        ("not_in: dev", "`dev` is none"),
        ("not_in: train", "goes in a circle"),
        ("not_in: test", "test"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(raw, rule, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        write(raw, a=[("a", "b")]).rows(f"train: {{text: a, filter: {{{rule}}}}}")


@pytest.mark.slow
def test_mlqe_is_cleaned_and_trained_from_one_recipe(raw, shared_data):
    def table(name):
        with open(shared_data / "mlqe_en-de" / name, encoding="utf-8") as file:
            rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            return [(r["original"], r["translation"], float(r["z_mean"])) for r in rows]

    node = "fields: {source: original, target: translation}, records: "
    node += f"{shared_data}/mlqe_en-de"
    recipe = f"""
    allow: [unknown_words]  # The dictionary is small, so that training is quick.
    train:
      filter: {{unique: true, not_in: valid}}
      corpora:
        good: {{{node}/train.tsv, where: {{z_mean: {{min: 0}}}}}}
        fair: {{{node}/*.tsv, where: {{z_mean: {{min: -0.5}}}}}}
    valid: {{{node}/valid.tsv}}
    """
    train, valid = table("train.tsv"), table("valid.tsv")
    sources, targets, _ = map(set, zip(*valid, strict=True))
    expected, seen = {}, set()
    for name, rows, least in ("good", train, 0), ("fair", train + valid, -0.5):
        scored = [(a, b) for a, b, score in rows if score >= least]
        new = set(scored) - seen
        seen |= new
        kept = sum(a not in sources and b not in targets for a, b in new)
        counts = {
            "rows": kept,
            "where": len(rows) - len(scored),
            "unique": len(scored) - len(new),
            "not_in": len(new) - kept,
        }
        expected[name] = {key: count for key, count in counts.items() if count}
    assert len(expected["fair"]) == 4
    flags = "--task ext_translation -s en -t de"
    line = raw.arguments(recipe, flags)
    run(
        f"fairseq-ext vocab --recipe {raw.path}/mix.yaml --dest {raw.path} "
        "--source-lang en --target-lang de --threshold 20"
    )
    assert raw.counts(recipe, flags) == expected
    output = run(
        f"fairseq-train {line} --user-dir {PLUGIN} {TRANSFORMER} {OPTIMIZER} "
        "--max-tokens 4000 --max-epoch 1 --no-save --num-workers 0",
        cwd=raw.path,
    )
    [epoch] = logged(output, "train")
    trained = float(epoch["train_bsz"]) * int(epoch["train_num_updates"])
    assert trained == pytest.approx(sum(c["rows"] for c in expected.values()), abs=2)


def test_not_in_on_each_of_many_corpora_hashes_the_held_out_rows_once(raw, monkeypatch):
    calls, hashes = [], comparison.Comparison.hashes_by_language
    monkeypatch.setattr(
        comparison.Comparison,
        "hashes_by_language",
        lambda *args: calls.append(1) or hashes(*args),
    )
    corpora = {f"c{n}": [(f"a{n}", f"b{n}"), ("held", "out")] for n in range(12)}
    write(raw, **corpora, v=[("held", "out")])
    nodes = ", ".join(f"{n}: {{text: {n}, filter: {{not_in: valid}}}}" for n in corpora)
    rows = raw.rows(f"train: {{corpora: {{{nodes}}}}}\nvalid: {{text: v}}")
    assert rows == [own[0] for own in corpora.values()]
    assert len(calls) == 1


@pytest.mark.parametrize("key", ["not_in: valid", "unique: true"])
def test_sampled_text_is_compared_with_binarized_rows_as_it_is_tokenised(tmp_path, key):
    words = ["hundehütte", "katzenklappe", "mäusefalle", "vogelhäuschen", "bienenstock"]
    rng = np.random.default_rng(1)
    lines = list(dict.fromkeys(" ".join(rng.choice(words, 8)) for _ in range(400)))[
        :300
    ]
    for language in ("de", "en"):
        (tmp_path / f"t.{language}").write_text("\n".join(lines), encoding="utf-8")
    flags = f"--recipe {tmp_path / 'mix.yaml'} -s de -t en"
    head = "tokenizer: spm.model\n"
    write_recipe(tmp_path, f"{head}train: {{text: t}}")
    vocab.main(f"{flags} --dest {tmp_path} --sentencepiece 30".split())
    line = f"{tmp_path} --task ext_translation {flags}"
    held_out = [row["source"] for row in set_up(line).load_dataset("train")][:100]
    for language in ("de", "en"):
        write_rows(tmp_path / f"valid.de-en.{language}", held_out)
    first = "v: {binarized: ., split: valid}, " if "unique" in key else ""
    corpora = f"{{{first}t: {{text: t, sampling: {{alpha: 0.1, variants: 2}}}}}}"
    write_recipe(tmp_path, f"{head}train: {{filter: {{{key}}}, corpora: {corpora}}}")
    rows = set_up(line).load_dataset("train")
    assert [drop.rows for drop in rows.drops(1)] == [100]
