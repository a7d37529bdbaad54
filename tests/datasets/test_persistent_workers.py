"""``set_epoch`` reaches the workers of torch's DataLoader, and only the right ones."""

import copy
import itertools
import multiprocessing
import pickle
from functools import partial

import pytest
import torch
from fairseq.data import BaseWrapperDataset
from fairseq.tasks import FairseqTask
from torch.utils.data import DataLoader

import fairseq_ext as fx
from support.corpora import pair_dataset


def persistent(dataset, start_method="fork", workers=2, batch_size=10):
    return DataLoader(
        dataset,
        batch_size=batch_size,
        collate_fn=list if batch_size else None,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context=start_method,
    )


def rows_of(loader):
    return [row for batch in loader for row in batch]


def quarter():
    return fx.ConcatDataset([list(range(100))], [0.25])


def in_epoch(dataset, epoch):
    dataset.set_epoch(epoch)
    return list(dataset)


@pytest.mark.parametrize("first_epoch", [0, 1])
def test_four_quarters_use_every_row(first_epoch):
    dataset, seen = quarter(), []
    loader = persistent(dataset)
    for epoch in range(first_epoch, first_epoch + 4):
        dataset.set_epoch(epoch)
        seen += rows_of(loader)
    assert sorted(seen) == list(range(100))


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_workers_that_get_a_pickle_follow_too(start_method):
    # The closure holds a second dataset, which is pickled apart from the first.
    names = fx.MappedDataset(range(100), str)
    dataset = quarter().map(lambda row: names[row])
    loader = persistent(dataset, start_method, workers=1)
    seen = rows_of(loader)  # The workers start before any call of set_epoch.
    for epoch in 2, 3, 4:
        dataset.set_epoch(epoch)
        seen += rows_of(loader)
    assert sorted(map(int, seen)) == list(range(100))


class Hooked(fx.DatasetView):
    def __len__(self):
        return 3

    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.offset = 10 * epoch

    def __getitem__(self, index):
        return self.offset + index


def numbered_lines(path):
    path.write_text("".join(f"{n}\n" for n in range(9_000)))
    return fx.StreamDataset(partial(open, path), epoch_size=1_500)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: fx.MixedDataset([range(9), range(10, 40)], [{1: 1, 3: 0}, 1]),
        lambda path: fx.ShuffledDataset(range(30)),
        lambda path: fx.MappedDataset(range(9), lambda n, rng: rng.random(), seed=1),
        lambda path: torch.utils.data.Subset(quarter(), range(5)),
        lambda path: fx.SubsetDataset(BaseWrapperDataset(quarter()), 5),
        lambda path: Hooked(),
        numbered_lines,
    ],
)
def test_workers_give_what_the_main_process_gives_in_any_order_of_epochs(
    make, tmp_path
):
    dataset, twin = make(tmp_path / "lines"), make(tmp_path / "lines")
    loader = persistent(dataset, batch_size=200)
    for epoch in 1, 2, 4, 3, 1:
        for each in dataset, twin:
            is_torchs = isinstance(each, torch.utils.data.Subset)
            (each.dataset if is_torchs else each).set_epoch(epoch)
        assert rows_of(loader) == [twin[index] for index in range(len(twin))]


def test_a_loader_without_batches_follows_too():
    dataset = quarter()
    loader = persistent(dataset, batch_size=None)
    assert list(loader) == in_epoch(quarter(), 1)
    dataset.set_epoch(2)
    assert list(loader) == in_epoch(quarter(), 2)


@pytest.mark.parametrize(
    "relative",
    [
        copy.copy,
        copy.deepcopy,
        lambda dataset: pickle.loads(pickle.dumps(dataset)),
        lambda dataset: dataset.map(int),
        lambda dataset: quarter(),
    ],
)
def test_a_copy_or_another_dataset_has_its_own_epoch(relative):
    first = quarter()
    second = relative(first)
    loaders = [persistent(dataset, workers=1) for dataset in (first, second)]
    for epochs in (1, 1), (2, 1), (2, 3):
        for dataset, epoch in zip((first, second), epochs, strict=True):
            if dataset.epoch != epoch:
                dataset.set_epoch(epoch)
        expected = [in_epoch(quarter(), epoch) for epoch in epochs]
        assert [rows_of(loader) for loader in loaders] == expected


def test_two_datasets_that_share_a_wrapped_corpus_keep_their_epochs():
    shared = BaseWrapperDataset(quarter())
    train, valid = fx.SubsetDataset(shared), fx.SubsetDataset(shared)
    train.set_epoch(2)
    loader = persistent(train, workers=1)
    assert rows_of(loader) == in_epoch(quarter(), 2)
    valid.set_epoch(1)
    assert rows_of(loader) == in_epoch(quarter(), 2)


def test_a_forked_rank_hears_neither_its_parent_nor_is_heard_by_it():
    dataset = quarter()
    loader = persistent(dataset, workers=1)
    assert rows_of(loader) == in_epoch(quarter(), 1)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def rank():
        theirs.recv()
        own_loader = persistent(dataset, workers=1)
        found = [list(dataset), rows_of(own_loader)]
        dataset.set_epoch(3)
        theirs.send([*found, rows_of(own_loader)])

    process = context.Process(target=rank)
    process.start()
    dataset.set_epoch(2)
    ours.send("go")
    assert ours.poll(60)
    assert ours.recv() == [in_epoch(quarter(), epoch) for epoch in (1, 1, 3)]
    process.join()
    assert rows_of(loader) == in_epoch(quarter(), 2)


def test_validating_on_the_training_set_leaves_fairseqs_workers_their_epoch():
    def sources(validates):
        dataset, task = fx.ConcatDataset([pair_dataset(200, 0)], 0.5), FairseqTask(None)
        options = {"max_sentences": 2, "disable_iterator_cache": True}
        epochs = task.get_batch_iterator(dataset, epoch=2, num_workers=1, **options)
        batches = epochs.next_epoch_itr()
        first = list(itertools.islice(batches, 1))
        if validates:
            task.get_batch_iterator(dataset, epoch=1, **options)
        return [b["net_input"]["src_tokens"].tolist() for b in [*first, *batches]]

    assert sources(validates=True) == sources(validates=False)


def test_a_stream_says_that_epochs_are_counted_from_one():
    with pytest.raises(ValueError, match=r"set_epoch\(epoch \+ 1\)"):
        fx.StreamDataset(itertools.count, epoch_size=3).set_epoch(0)
