import itertools
import json
import pickle
import tracemalloc
from collections import Counter

import pytest
import torch

from fairseq_ext import (
    BatchLoader,
    CachedDataset,
    ConcatDataset,
    MixedDataset,
    StreamDataset,
    SyntheticDataset,
    ZipDataset,
)


def window(dataset, epoch):
    dataset.set_epoch(epoch)
    return list(dataset)


def test_a_stream_is_lazy_and_composes():
    read = []
    stream = StreamDataset(lambda: (read.append(n) or n for n in itertools.count()))
    rows = stream.filter(lambda n: n % 2).map(lambda n: n * 10).collate(sum)
    assert (next(iter(rows)), read) == (10, [0, 1])
    assert next(iter(BatchLoader(rows, batch_size=3))) == 90
    with pytest.raises(TypeError, match="unknown"):
        len(rows)
    with pytest.raises(TypeError, match=r"corpus 'live'.*epoch_size"):
        ConcatDataset({"live": rows})


def test_a_torch_iterable_dataset_is_a_stream():
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    loader = BatchLoader(Numbers(), batch_size=2, num_workers=2)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4]]


def test_zipping_with_random_access_checks_the_ends():
    stream = StreamDataset(lambda: iter("abc"))
    assert list(ZipDataset({"x": stream, "y": [1, 2, 3]}))[2] == {"x": "c", "y": 3}
    assert len(list(ZipDataset([stream, [1]], shortest=True))) == 1
    with pytest.raises(ValueError, match="'y' ended after 2 rows"):
        list(ZipDataset({"x": stream, "y": [1, 2]}))


def test_windows_wrap_round_without_rereading():
    starts = []
    stream = StreamDataset(lambda: starts.append(1) or range(10), epoch_size=4)
    assert [window(stream, epoch) for epoch in (1, 2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert len(starts) == 1
    assert (window(stream, 3), len(starts)) == ([8, 9, 0, 1], 2)
    assert window(pickle.loads(pickle.dumps(stream)), 7) == [4, 5, 6, 7]


def test_a_filter_refills_each_window():
    stream = StreamDataset(itertools.count, epoch_size=3).filter(lambda n: n % 4 == 0)
    assert [window(stream, epoch) for epoch in (1, 2)] == [[0, 4, 8], [12, 16, 20]]
    assert stream.drops(2)[0].rows == 9


def test_a_failing_stream_never_passes_for_a_finished_one():
    def breaks():
        yield from range(5)
        raise OSError("disk gone")

    stream = StreamDataset(breaks, epoch_size=4)
    assert window(stream, 1) == [0, 1, 2, 3]
    cached = CachedDataset(StreamDataset(breaks))
    for _ in range(2):
        for read in (lambda: window(stream, 2), lambda: list(cached)):
            with pytest.raises(RuntimeError, match="row 5: OSError: disk gone"):
                read()


def test_an_empty_or_spent_stream_is_an_error():
    with pytest.raises(ValueError, match="gave no rows"):
        window(StreamDataset(list, epoch_size=2), 1)
    once = StreamDataset(n for n in range(3))
    assert list(once) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="cannot start again"):
        list(once)


def test_a_cache_reads_a_generator_once_even_if_an_epoch_is_abandoned():
    cached = CachedDataset(StreamDataset(n for n in range(5)))
    assert next(iter(cached)) == 0
    assert list(cached) == list(cached) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "varying",
    [
        ConcatDataset([range(9)], 0.5),
        ConcatDataset([range(9)]).map(lambda n, rng: n, seed=1),
        StreamDataset(itertools.count, epoch_size=2),
        SyntheticDataset(abs, epoch_size=2),
    ],
)
def test_a_cache_refuses_what_varies_by_epoch(varying):
    with pytest.raises(ValueError, match="varies by epoch"):
        CachedDataset(varying)


def test_planning_through_a_cache_computes_each_row_once():
    calls = Counter()
    made = ConcatDataset([range(9)]).map(
        lambda n: calls.update([n]) or torch.ones(n + 1), lengths="measure"
    )
    assert sum(map(len, BatchLoader(CachedDataset(made), max_tokens=20, seed=1))) == 9
    assert set(calls.values()) == {1}


@pytest.mark.slow
def test_memory_is_flat_over_fifty_epochs_of_an_endless_stream():
    stream = StreamDataset(
        lambda: (bytes(2000) + bytes([n % 256]) for n in itertools.count()),
        epoch_size=200,
    )
    loader = BatchLoader(
        MixedDataset([stream, [b""] * 200], [1, 1]), batch_size=50, collate_fn=len
    )
    tracemalloc.start()
    try:
        used = [sum(loader) and tracemalloc.get_traced_memory()[0] for _ in range(50)]
    finally:
        tracemalloc.stop()
    assert 400_000 < used[4] < 800_000  # One window.
    assert max(used[5:]) - used[4] < 100_000


@pytest.mark.slow
def test_a_hugging_face_dataset_is_a_member_or_a_stream(tmp_path):
    import datasets

    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"n": n}) + "\n" for n in range(10)))
    table = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path))
    streamed = datasets.Dataset.from_json(
        str(path), cache_dir=str(tmp_path)
    ).to_iterable_dataset()
    stream = StreamDataset(streamed, epoch_size=4).map(lambda n: n + 100, "n")
    loader = BatchLoader(
        ConcatDataset([table, stream], [0.5, 1]), batch_size=4, seed=1, num_workers=1
    )
    seen = [n for _ in range(2) for batch in loader for n in batch["n"].tolist()]
    assert sorted(seen) == [*range(10), *range(100, 108)]
    assert [b["n"].tolist() for b in BatchLoader(streamed, batch_size=9)] == [
        [*range(9)],
        [9],
    ]
