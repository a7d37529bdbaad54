import multiprocessing
import time
from collections import Counter

import numpy as np
import pytest
import torch

from fairseq_ext import (
    BatchLoader,
    BinarizedDataset,
    CachedDataset,
    ConcatDataset,
    MappedDataset,
    StreamDataset,
)
from support.corpora import assert_same, pair_dataset, sentences, write_rows

ROWS = 11


class Tally:
    """Counts calls by row in a file, so that workers' calls count too."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def __call__(self, row):
        with open(self.path, "a") as file:
            print(row, file=file)
        return row

    __getitem__ = __call__

    def __len__(self):
        return ROWS

    def each(self):
        counts = Counter(self.path.read_text().split())
        return sorted(counts[str(row)] for row in range(ROWS))


# For each laziness and caching: how to make it, then the loads and the calls for each
# row after construction, and after two epochs.
STRATEGIES = {
    ("none", "processed"): (
        lambda s, f: CachedDataset(MappedDataset(s, f), eager=True),
        (1, 1),
        (1, 1),
    ),
    ("process", "loaded"): (
        lambda s, f: CachedDataset(s, eager=True).map(f),
        (1, 0),
        (1, 2),
    ),
    ("process", "processed"): (
        lambda s, f: CachedDataset(CachedDataset(s, eager=True).map(f)),
        (1, 0),
        (1, 1),
    ),
    ("all", "none"): (MappedDataset, (0, 0), (2, 2)),
    ("all", "loaded"): (lambda s, f: CachedDataset(s).map(f), (0, 0), (1, 2)),
    ("all", "processed"): (
        lambda s, f: CachedDataset(MappedDataset(s, f)),
        (0, 0),
        (1, 1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("is_sized", [True, False])
@pytest.mark.parametrize("workers", [0, 1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES, ids="-".join)
def test_laziness_and_caching(tmp_path, strategy, workers, is_sized, seed, drop_last):
    make, at_first, at_last = STRATEGIES[strategy]
    loads, calls = Tally(tmp_path / "loads"), Tally(tmp_path / "calls")
    source = loads if is_sized else StreamDataset(lambda: map(loads, range(ROWS)))
    loader = BatchLoader(
        make(source, lambda row: calls(row) + 100),
        batch_size=4,
        seed=seed,
        shuffle_buffer=seed and 5,
        drop_last=drop_last,
        num_workers=workers,
    )
    assert (loads.each(), calls.each()) == tuple([n] * ROWS for n in at_first)
    epochs = [[batch.tolist() for batch in loader] for _ in range(2)]
    used = Counter()
    for batches in epochs:
        rows = [row - 100 for batch in batches for row in batch]
        assert [len(batch) for batch in batches] == [4, 4, 3][: 3 - drop_last]
        assert len(set(rows) & set(range(ROWS))) == len(rows)
        assert (rows == list(range(len(rows)))) == (seed is None)
        used.update(rows)
    assert (epochs[0] == epochs[1]) == (seed is None)
    # A row that drop_last leaves out is not computed, though a stream must pass it.
    wanted = [
        sorted(
            most if first or in_full else min(used[row], most) for row in range(ROWS)
        )
        for first, most, in_full in zip(
            at_first, at_last, (not is_sized, False), strict=True
        )
    ]
    assert [loads.each(), calls.each()] == wanted


def test_workers_compute_a_repeated_cached_row_once(tmp_path):
    calls = Tally(tmp_path / "calls")
    slow = CachedDataset(
        MappedDataset(range(ROWS), lambda row: time.sleep(0.01) or calls(row))
    )
    assert (
        len(list(BatchLoader(ConcatDataset([slow], 4), batch_size=ROWS, num_workers=2)))
        == 4
    )
    assert calls.each() == [1] * ROWS


@pytest.mark.parametrize("in_workers", [True, False])
@pytest.mark.parametrize("source", [range(4), StreamDataset(lambda: range(4))])
def test_processing_runs_where_it_is_told(source, in_workers):
    rows = MappedDataset(
        source, lambda _: torch.utils.data.get_worker_info() is not None
    )
    loader = BatchLoader(
        rows, batch_size=2, num_workers=1, process_in_workers=in_workers
    )
    assert torch.cat(list(loader)).tolist() == [in_workers] * 4


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_change_neither_rows_nor_order(tmp_path, start_method):
    lines = BinarizedDataset(write_rows(tmp_path / "a", sentences(50)))
    noisy = lines.map(
        lambda row, rng: row + rng.integers(9) + np.random.randint(9), seed=1
    )
    mix = ConcatDataset([CachedDataset(lines), noisy], [1, 1.5])
    alone = BatchLoader(mix, max_tokens=60, seed=2)
    several = BatchLoader(
        mix, max_tokens=60, seed=2, num_workers=2, start_method=start_method
    )
    assert_same(list(several), list(alone))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("is_sized", [True, False])
def test_the_token_budget_holds(seed, is_sized):
    pairs = pair_dataset(60)
    rows = pairs if is_sized else StreamDataset(lambda: (pairs[i] for i in range(60)))
    loader = BatchLoader(rows, max_tokens=50, seed=seed, collate_fn=pairs.collater)
    count = len(loader) if is_sized else None
    batches = list(loader)
    assert count in (None, len(batches))
    assert (
        max(
            max(b["target"].numel(), b["net_input"]["src_tokens"].numel())
            for b in batches
        )
        <= 50
    )
    ids = [i for batch in batches for i in sorted(batch["id"].tolist())]
    assert sorted(ids) == list(range(60))
    assert (ids == sorted(ids)) == (seed is None)
    with pytest.raises(
        ValueError, match=r"row \d+ has 1\d tokens, more than max_tokens 9"
    ):
        list(BatchLoader(rows, max_tokens=9, seed=seed))


def test_slices_and_copies_are_independent():
    def epochs(loader):
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    expected = epochs(BatchLoader(range(30), batch_size=4, seed=5))
    loader = BatchLoader(range(30), batch_size=4, seed=5)
    part, moved = loader.slice(10, 25).slice(2, 40), loader.to_device("meta")
    assert (part.num_items(), len(part), loader.num_items(), len(loader)) == (
        13,
        4,
        30,
        8,
    )
    assert [sorted(rows) for rows in epochs(part)] == [list(range(12, 25))] * 2
    assert next(iter(moved)).is_meta
    assert epochs(loader) == expected
    stream = BatchLoader(StreamDataset(lambda: range(9)), batch_size=2)
    assert [batch.tolist() for batch in stream.slice(3, 6)] == [[3, 4], [5]]


@pytest.mark.parametrize(
    "device",
    [
        "meta",
        pytest.param(
            "cuda",
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
        ),
    ],
)
def test_nested_batches_go_to_the_device(device):
    rows = [{"a": (torch.ones(2), "text"), "b": {"c": [1.0]}}] * 2
    [batch] = BatchLoader(rows, batch_size=2, device=device)
    assert (batch["a"][0].device.type, batch["b"]["c"][0].device.type) == (
        device,
        device,
    )
    assert batch["a"][1] == ["text", "text"]


@pytest.mark.parametrize(
    ("source", "total"), [(range(7), 7), (StreamDataset(lambda: range(7)), None)]
)
def test_progress_counts_what_was_handed_over(source, total):
    loader = BatchLoader(source, batch_size=3, num_workers=2)
    iterator = iter(loader)
    seen = [iterator.progress(), *(iterator.progress() for _ in iterator)]
    assert seen == [(done, total) for done in (0, 3, 6, 7)]
    assert (seen[1].items_processed, seen[1].items_total, loader.num_items()) == (
        3,
        total,
        total,
    )


@pytest.mark.parametrize("source", [range(40), StreamDataset(lambda: range(40))])
def test_an_error_names_its_row_and_leaves_no_process(source):
    before = set(multiprocessing.active_children())
    loader = BatchLoader(
        MappedDataset(source, lambda n: 1 / (n - 13)), batch_size=4, num_workers=2
    )
    with pytest.raises(ZeroDivisionError, match="while reading row 13"):
        list(loader)
    assert set(multiprocessing.active_children()) <= before
    iterator = iter(loader)
    next(iterator)
    assert len(set(multiprocessing.active_children()) - before) == 2
    del iterator
    assert set(multiprocessing.active_children()) <= before
