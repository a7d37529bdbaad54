"""Augmented text as a dataset: its rows, lengths, draws and cache."""

import pickle

import numpy as np
import pytest
from fairseq.data import Dictionary

from fairseq_ext import RecordDataset, TextDataset, ZipDataset
from fairseq_ext.augment import (
    Augmentation,
    AugmentedDataset,
    FunctionChange,
    LowerCase,
    Typos,
    UpperCase,
)
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.formats import streams
from fairseq_ext.formats.texts import FileText
from fairseq_ext.testing import check_dataset
from fairseq_ext.tokenizers import make_tokenizer
from support.tiny_tokenizers import sentences, write_sentencepiece

LETTERS = Dictionary(extra_special_symbols="abcdefß ABCDEFS0123456789!")
CHANGES = [UpperCase(0.3), Typos(0.3, words=0.5)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "v2" / "augmented"


def letters(line):
    return list(line)


def write(folder, name="a", rows=200):
    for side, word in ("source", "abcß"), ("target", "def fed def"):
        lines = (f"{word} {number}\n" for number in range(rows))
        (folder / f"{name}.{side}").write_text("".join(lines), encoding="utf-8")


def pairs(folder, **options):
    return ZipDataset(
        {
            side: TextDataset(
                f"{folder}/*.{side}", LETTERS, tokenizer=letters, **options
            )
            for side in ("source", "target")
        }
    )


def spelt(dataset, epoch=1, field="source"):
    rows = dataset.fetch(np.arange(len(dataset)), epoch)
    return ["".join(LETTERS[i] for i in row[field][:-1]) for row in rows]


def entries(cache):
    return {path for path in cache.iterdir() if path.is_dir()}


def test_a_share_of_pairs_is_changed_on_both_sides_and_epochs_take_turns(tmp_path):
    write(tmp_path, rows=3000)
    rows = AugmentedDataset(pairs(tmp_path), [UpperCase(0.2)], variants=3)
    draws = []
    for epoch in (1, 2, 3, 4):
        both = zip(spelt(rows, epoch), spelt(rows, epoch, "target"), strict=True)
        draws.append(set())
        for number, pair in enumerate(both):
            if pair != (f"abcß {number}", f"def fed def {number}"):
                assert pair == (f"ABCSS {number}", f"DEF FED DEF {number}")
                draws[-1].add(number)
        assert len(draws[-1]) == pytest.approx(600, abs=70)
    assert draws[3] == draws[0]
    assert len(draws[0] & draws[1]) == pytest.approx(120, abs=40)
    [(name, tally)] = rows.tallies
    assert (name, tally.rows) == ("upper_case", sum(map(len, draws[:3])))
    assert tally.after["source"] == tally.before["source"].upper()


def test_each_change_draws_on_its_own_and_they_apply_in_order(tmp_path):
    write(tmp_path, rows=2000)
    rows = AugmentedDataset(pairs(tmp_path), [UpperCase(0.5), LowerCase(0.5)])
    starts = [line.split()[0] for line in spelt(rows)]
    for start, share in ("abcß", 0.5), ("ABCSS", 0.25), ("abcss", 0.25):
        assert starts.count(start.replace("s", "<unk>")) / 2000 == pytest.approx(
            share, abs=0.04
        )
    capitals = sum(line.isupper() for line in spelt(rows, field="target"))
    assert capitals == pytest.approx(1000, abs=80)


def test_lengths_are_exact_and_bounded_and_survive_pickling(tmp_path):
    write(tmp_path)
    write(tmp_path, "b", 0)
    write(tmp_path, "c", 30)
    rows = AugmentedDataset(pairs(tmp_path), CHANGES)
    check_dataset(rows)
    indices = np.random.default_rng(0).integers(0, len(rows), 300)
    copy, seen = pickle.loads(pickle.dumps(rows)), []
    for epoch in range(1, 5):
        seen.append([len(row["source"]) for row in copy.fetch(indices, epoch)])
        assert rows.lengths(indices, epoch)["source"].tolist() == seen[-1]
    assert rows.max_lengths(indices)["source"].tolist() == np.max(seen, 0).tolist()


def test_draws_depend_on_the_seed_and_not_on_cores_or_blocks(tmp_path, monkeypatch):
    write(tmp_path)
    first = spelt(AugmentedDataset(pairs(tmp_path), CHANGES, workers=1), 2)
    assert spelt(AugmentedDataset(pairs(tmp_path), CHANGES, seed=2), 2) != first
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(streams, "BLOCK_BYTES", 300)
    assert spelt(AugmentedDataset(pairs(tmp_path), CHANGES, workers=3), 2) == first


def test_a_new_shard_costs_only_itself_and_moves_no_draw(tmp_path, cache):
    write(tmp_path, "b")
    before, old = spelt(AugmentedDataset(pairs(tmp_path), CHANGES), 3), entries(cache)
    write(tmp_path, "a", 7)
    assert spelt(AugmentedDataset(pairs(tmp_path), CHANGES), 3)[7:] == before
    assert len(entries(cache) - old) == 1


def test_only_changed_rows_are_cached(tmp_path, cache):
    write(tmp_path)
    clean = pairs(tmp_path)
    rows = AugmentedDataset(clean, [Typos(0.1, words=0.5)])
    differing = sum(
        a != b
        for epoch in range(1, 5)
        for a, b in zip(spelt(rows, epoch), spelt(clean), strict=True)
    )
    [entry] = entries(cache)
    assert [len(IndexedFile(entry / f"tokens{n}")) for n in (0, 1)] == [differing, 0]
    assert 20 < differing < 60


def test_every_setting_is_part_of_the_key(tmp_path, cache):
    write(tmp_path, rows=5)
    settings = [
        ([UpperCase(1)], {}),
        ([UpperCase(0.9)], {}),
        ([UpperCase(1, field="target")], {}),
        ([UpperCase(1, language="tr")], {}),
        ([UpperCase(1)], {"languages": {"source": "tr"}}),
        ([UpperCase(1)], {"variants": 2}),
        ([Typos(1)], {}),
        ([Typos(1, words=0.2)], {}),
        ([FunctionChange(lambda texts, rng: {"source": "a"})], {}),
        ([FunctionChange(lambda texts, rng: {"source": "b"})], {}),
    ]
    for changes, options in settings * 2:
        AugmentedDataset(pairs(tmp_path), changes, **options)
    assert len(entries(cache)) == len(settings)


def test_a_function_gets_the_row_and_a_generator_that_replays(tmp_path):
    def mark(texts, rng):
        return {"target": f"{texts['source']}!{rng.integers(10**6)}"}

    write(tmp_path, rows=20)
    rows = AugmentedDataset(pairs(tmp_path), [FunctionChange(mark)], variants=2)
    first, second = (spelt(rows, epoch, "target") for epoch in (1, 2))
    assert [line.partition("!")[0] for line in first] == spelt(rows)
    assert len({line.partition("!")[2] for line in first + second}) == 40
    mark.cache_key = "again"
    again = AugmentedDataset(pairs(tmp_path), [FunctionChange(mark)], variants=2)
    assert spelt(again, 1, "target") == first


@pytest.mark.parametrize("result", [None, "text", {"source": 1}, {"other": "a"}])
def test_a_functions_wrong_result_names_the_line(tmp_path, result):
    write(tmp_path, rows=9)
    change = FunctionChange(lambda t, rng: result if "6" in t["source"] else t)
    with pytest.raises(ValueError, match="a.source, line 7: .*dict of strings"):
        AugmentedDataset(pairs(tmp_path), [change])


def test_changes_come_before_transforms_and_truncation(tmp_path):
    write(tmp_path, rows=1)
    clean = pairs(tmp_path, transforms=lambda s: s.replace("B", "!"), max_length=5)
    assert spelt(AugmentedDataset(clean, [UpperCase(1)])) == ["A!CS"]


def test_it_works_together_with_sampling(tmp_path):
    lines = sentences(100)
    model = write_sentencepiece(tmp_path / "m", lines + [s.upper() for s in lines])
    (tmp_path / "text").write_text("\n".join(lines), encoding="utf-8")
    tokenizer = make_tokenizer(model)
    words = Dictionary(extra_special_symbols=tokenizer.symbols()[3:])
    sampling = {"alpha": 0.1, "variants": 3}
    text = TextDataset(tmp_path / "text", words, tokenizer=model, sampling=sampling)
    rows = AugmentedDataset(text, [UpperCase(0.5)], variants=2)
    check_dataset(rows)
    resampled = set()
    for epoch in range(1, 7):
        ours, clean = (d.fetch(np.arange(100), epoch) for d in (rows, text))
        for line, row, plain in zip(lines, ours, clean, strict=True):
            pieces = [words[i] for i in row[:-1]]
            if row.tolist() != plain.tolist():
                assert tokenizer.join(pieces) == line.upper()
                resampled.add(pieces != tokenizer.split([line.upper()])[0])
        assert rows.lengths(np.arange(100), epoch)["tokens"].tolist() == [
            len(row) for row in ours
        ]
    assert True in resampled


def test_a_tables_other_fields_are_kept(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\nab,1\ncd,0\n")
    table = RecordDataset(tmp_path / "t.csv")
    text = TextDataset.from_column(table, "text", LETTERS, tokenizer=letters)
    rows = AugmentedDataset(ZipDataset({"source": text, "n": [5, 6]}), [UpperCase(1)])
    assert spelt(rows) == ["AB", "CD"]
    assert [row["n"] for row in rows] == [5, 6]


def test_the_changed_text_is_what_the_dataset_holds(tmp_path):
    write(tmp_path, "a", 20)
    write(tmp_path, "b", 20)
    texts = {
        side: [FileText(tmp_path / f"{name}.{side}") for name in "ab"]
        for side in ("source", "target")
    }
    given = {
        (field, row, line)
        for field, rows, lines in Augmentation(CHANGES).changed_text(texts)
        for row, line in zip(rows.tolist(), lines.to_pylist(), strict=True)
    }
    clean = pairs(tmp_path)
    rows = AugmentedDataset(clean, CHANGES)
    assert given == {
        (field, row, line)
        for field in texts
        for epoch in range(1, 5)
        for row, line in enumerate(spelt(rows, epoch, field))
        if line != spelt(clean, 1, field)[row]
    }


def test_what_cannot_be_augmented_is_refused(tmp_path):
    write(tmp_path)
    with pytest.raises(ValueError, match="field 'text', but .* source, target"):
        AugmentedDataset(pairs(tmp_path), [UpperCase(1, field="text")])
    with pytest.raises(ValueError, match="variants must be from 1 to 64"):
        AugmentedDataset(pairs(tmp_path), CHANGES, variants=65)
    with pytest.raises(TypeError, match="FunctionChange"):
        AugmentedDataset(pairs(tmp_path), [str.upper])
    for rows in (
        pairs(tmp_path).filter(max_length=14),
        pairs(tmp_path, max_length=99, overlong="discard"),
        ZipDataset({"source": [1]}),
    ):
        with pytest.raises(ValueError, match="needs a TextDataset"):
            AugmentedDataset(rows, CHANGES)
