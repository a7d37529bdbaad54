"""A Python filter's result, and measured lengths, are kept only under a full key."""

import functools
import os

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary

import fairseq_ext as fx
from fairseq_ext.core.indexed import IndexedWriter
from fairseq_ext.corpus import filtering, measured
from fairseq_ext.corpus.rows import Listed, Stretch

ROWS = [[4 + n % 7] * (1 + n % 5) for n in range(40)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def scans(monkeypatch):
    """Gets an entry for each scan that is really run."""
    calls = []
    for module in filtering, measured:

        def counting(key, scan, real=module.cached_scan):
            return real(key, lambda: calls.append(1) or scan())

        monkeypatch.setattr(module, "cached_scan", counting)
    return calls


def binarized(folder, rows=ROWS, **options):
    with IndexedWriter(folder / "new", 100) as writer:
        writer.write(np.concatenate(rows), np.array(list(map(len, rows))))
    for suffix in ".bin", ".idx":
        os.replace(folder / f"new{suffix}", folder / f"rows{suffix}")
    return fx.BinarizedDataset(folder / "rows", **options)


def function(source):
    """Return ``f`` as a new process would import it."""
    scope = {"__name__": "mine"}
    exec(source, scope)
    return scope["f"]


def is_even(tokens):
    return tokens.sum() % 2 == 0


def repeated(tokens):
    return tokens.repeat(int(tokens[0]) % 3 + 1)


def listed(dataset):
    return [row.tolist() for row in dataset]


def check(dataset, keeps=is_even):
    assert listed(dataset.filter(keeps)) == listed(filter(keeps, dataset))
    sizes = dataset.map(repeated, lengths="measure").sizes
    assert sizes.tolist() == [len(repeated(row)) for row in dataset]


def test_a_second_start_scans_nothing(tmp_path, scans):
    for _ in range(2):
        rows = binarized(tmp_path).map(fx.transforms.Prepend(5)).map(lambda t: t + 1)
        check(fx.SubsetDataset(rows, 3, 30, shuffle=True))
        assert len(scans) == 2


def test_each_edit_of_the_rows_is_noticed(tmp_path, scans):
    rows = binarized(tmp_path)
    edits = [
        lambda: rows,
        lambda: fx.SubsetDataset(rows, 0, 20),
        lambda: fx.SubsetDataset(rows, 1, 21),
        lambda: fx.SubsetDataset(rows, 1, 21, shuffle=True, seed=1),
        lambda: fx.SubsetDataset(rows, 1, 21, shuffle=True, seed=2),
        lambda: fx.SubsetDataset(rows, indices=[1, 2, 3]),
        lambda: fx.SubsetDataset(rows, indices=[3, 2, 1]),
        lambda: rows.filter(max_length=4),
        lambda: rows.filter(min_length=2),
        lambda: rows.map(fx.transforms.Prepend(5)),
        lambda: rows.map(fx.transforms.Prepend(6)),
        lambda: rows.map(fx.transforms.Append(6)),
        lambda: rows.map(lambda t: t + 1),
        lambda: rows.map(lambda t: t + 2),
        lambda: rows.map(lambda t, n: t + n, fn_args=[1]),
        lambda: rows.map(lambda t, n: t + n, fn_args=[2]),
        lambda: binarized(tmp_path, remap=np.arange(100) + 1),
        lambda: binarized(tmp_path, remap=np.arange(100) + 2),
        lambda: binarized(tmp_path, [[5], *ROWS[1:]]),
        lambda: binarized(tmp_path, [[4, 5], [5], *ROWS[2:]]),
    ]
    for edit in edits:
        dataset, before = edit(), len(scans)
        kept = dataset.filter(is_even)
        assert len(scans) > before
        assert listed(kept) == listed(filter(is_even, dataset))
        check(dataset)


def test_a_replaced_file_does_not_get_the_old_rows_result(tmp_path):
    old = binarized(tmp_path)
    new = binarized(tmp_path, ROWS[::-1])
    for dataset in old, new, old:
        check(dataset)


def test_edits_of_text_tables_and_fields_are_noticed(tmp_path, scans):
    def keeps(row):
        return (row["a"].sum() + row["b"]["n"] + row["c"]) % 2 == 0

    def run(text="x y", symbols="xy", cell=1, number=1, eos=True, column="n"):
        words = Dictionary()
        for symbol in symbols:
            words.add_symbol(symbol)
        (tmp_path / "a").write_text(f"x\n{text}\n")
        (tmp_path / "b.csv").write_text(f"n,m\n2,3\n{cell},4\n")
        (tmp_path / "c").write_text(f"2\n{number}\n")
        fields = {
            "a": fx.TextDataset(tmp_path / "a", words, eos=eos),
            "b": fx.RecordDataset(tmp_path / "b.csv", {"n": column}),
            "c": fx.ScalarDataset(tmp_path / "c"),
        }
        rows, before = fx.ZipDataset(fields), len(scans)
        assert repr(list(rows.filter(keeps))) == repr(list(filter(keeps, rows)))
        return len(scans) > before

    assert run()
    assert not run()
    assert run(text="x x")
    assert run(symbols="yx")
    assert run(eos=False)
    assert run(cell=2)
    assert run(column="m")
    assert run(number=2)


@pytest.mark.parametrize(
    "source",
    [
        "def f(t): return len(t) > {}",
        "N = {}\ndef f(t): return len(t) > N",
        "def f(t, n={}): return len(t) > n",
        "def g(): return {}\ndef f(t): return len(t) > g()",
        "BAD = {{{}, 5}}\ndef f(t): return len(t) not in BAD",
        "f = (lambda n: lambda t: len(t) > n)({})",
        "import torch\nN = {}\ndef f(t): return torch.numel(t) > N\nf.cache_key = 'a'",
        "N = [{0}]\ndef f(t): return len(t) > N[0]\nf.cache_key = 'v{0}'",
        "class F:\n cache_key = 'a'\n def __call__(s, t): return len(t) > s.n\n"
        "f = F()\nf.n = {}",
    ],
)
def test_each_edit_of_the_function_is_noticed(tmp_path, scans, source):
    rows = binarized(tmp_path)
    for number in 2, 3, 2:
        keeps = function(source.format(number))
        assert listed(rows.filter(keeps)) == listed(filter(keeps, rows))
    assert len(scans) == 2


@pytest.mark.parametrize("ending", ["", "f.cache_key = 'a'"])
def test_a_function_that_remembers_rows_is_always_run(tmp_path, ending):
    source = "seen = set()\ndef f(t): return not (len(t) in seen or seen.add(len(t)))\n"
    rows = binarized(tmp_path)
    first, second = fx.SubsetDataset(rows, 0, 3), fx.SubsetDataset(rows, 3, 9)
    for _ in range(2):
        is_new = function(source + ending)
        assert [len(part.filter(is_new)) for part in (first, second)] == [3, 2]
    assert len(second.filter(function(source + ending))) == 5


def test_noise_and_unknown_state_are_never_kept(tmp_path, scans):
    rows = binarized(tmp_path)
    limits, many = np.array([2]), set(range(3, 20_000))
    noisy = rows.map(lambda t, rng: t + int(rng.integers(2)), seed=1)
    cases = [
        (rows, lambda t: t.float().uniform_()[0] < 0.5),
        (rows, lambda t: torch.rand(()) < 0.5),
        (rows, lambda t: len(t) > limits[0]),
        (rows, lambda t: len(t) in many),
        (rows.map(functools.partial(torch.add, other=1)), is_even),
        (noisy, is_even),
        (list(rows), is_even),
    ]
    for dataset, keeps in cases * 2:
        fx.FilteredDataset(dataset, keeps)
    assert len(scans) == 2 * len(cases)


def test_a_filter_needs_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "file" / "cache"))
    check(binarized(tmp_path))


def test_a_slices_key_reads_no_row_numbers():
    huge = [(0, 2**50, 2**51, None), (1, 2**50, 2**51, None), (0, 2**50, 2**51, 7)]
    choices = [*(Stretch(*part) for part in huge), Listed(np.arange(3))]
    assert len({choice.rows_key for choice in choices}) == 4


def test_a_recipes_filter_is_cached(folder, task_for):
    (folder / "scanned_once.py").write_text("def f(s): return len(s['source']) % 2\n")
    sizes = []
    for name in "aab":
        task = task_for(
            f"train: {{binarized: {name}, filter: {{python: 'scanned_once:f'}}}}"
        )
        task.load_dataset("train")
        lengths = [len(sample["source"]) for sample in task.dataset("train")]
        assert all(length % 2 for length in lengths)
        sizes.append(len(lengths))
    assert sizes[0] == sizes[1] > sizes[2]
    assert len(list((folder / "cache").glob("*/scans/*/values.npy"))) == 2
