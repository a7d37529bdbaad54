"""A run must notice that its files were written over, and cope with little /dev/shm."""

import os
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch

import fairseq_ext as fx
from fairseq_ext.samples.portable import Parcel
from support.corpora import (
    assert_same,
    batches,
    iterator,
    set_up,
    write_lines,
    write_pairs,
    write_recipe,
)


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 4 * 2)
        file.write(b"\x01\x00" * 4)
    os.utime(path, (1, 1))  # The clock may not have ticked since it was written.


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("node", ["binarized: new", "task: new"])
def test_an_overwritten_file_stops_the_next_epoch_or_checkpoint(
    folder, task_for, node, is_large, monkeypatch
):
    write_pairs(folder / "new", 40)
    if is_large:
        monkeypatch.setattr("fairseq_ext.core.watch._HASHED_BYTES", 0)
    task = task_for(f"train: {{{node}, slice: {{stop: 40}}}}")
    epochs = iterator(task)
    next(epochs.next_epoch_itr())
    overwrite(folder / "new/train.de-en.en.bin")
    for step in (
        epochs.state_dict,
        epochs.next_epoch_itr,
        lambda: iterator(task, epoch=2),
    ):
        with pytest.raises(RuntimeError, match="train.de-en.en.bin has changed since"):
            step()


@pytest.mark.parametrize("node", ["binarized: c", "task: c", None])
def test_so_it_stops_a_batch_loader(folder, node):
    if node is None:
        rows = fx.ConcatDataset([fx.BinarizedDataset(folder / "c/train.de-en.en")])
        rows = rows.map(torch.clone)
    else:
        recipe = write_recipe(folder, f"train: {{{node}}}")
        rows = fx.open_recipe(recipe, data=folder / "a")
    loader = fx.BatchLoader(rows, batch_size=10)
    running = iter(loader)
    next(running)
    overwrite(folder / "c/train.de-en.en.bin")
    for step in lambda: list(running), loader.state_dict, lambda: iter(loader):
        with pytest.raises(RuntimeError, match="train.de-en.en.bin has changed since"):
            step()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["train: {binarized: .}", "valid: {binarized: .}"])
def test_so_it_does_where_the_stock_loader_reads_it(tmp_path, recipe):
    write_lines(tmp_path, 40)
    task = set_up(
        f"{tmp_path} --task ext_masked_lm --recipe {write_recipe(tmp_path, recipe)}"
    )
    epochs = iterator(task, max_tokens=600)
    os.truncate(tmp_path / "train.bin", 10)
    with pytest.raises(RuntimeError, match="train.bin has changed"):
        epochs.state_dict()


def test_touching_moving_or_replacing_a_file_changes_no_row(folder, task_for):
    task = task_for("train: {corpora: {a: {binarized: a}, b: {binarized: b}}}")
    before = batches(task)
    os.utime(folder / "a/train.de-en.de.bin", (1, 1))
    os.replace(folder / "c/train.de-en.de.bin", folder / "b/train.de-en.de.bin")
    os.replace(folder / "b/train.de-en.en.bin", folder / "elsewhere")
    assert_same(batches(task), before)


def is_shared(parcel):
    return isinstance(parcel.__reduce__()[1][0], torch.Tensor)


def unpacked(parcel):
    load, arguments = parcel.__reduce__()
    return load(*arguments)


def test_batches_take_the_pipe_when_shared_memory_is_short(monkeypatch):
    contents = [torch.arange(250_000)]
    for mebibytes, shares in (64, True), (16, False):
        usage = SimpleNamespace(free=mebibytes << 20)
        monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=usage: usage)
        parcel = Parcel(contents, shared=True)
        assert is_shared(parcel) == shares
        assert_same(unpacked(parcel), contents)


@pytest.mark.slow
def test_workers_go_on_when_shared_memory_is_refused(folder, task_for):
    task = task_for("train: {synthetic: {rows: 6000, length: [100, 200]}}")
    expected = batches(task, max_tokens=4000)
    # torch sizes shared memory as a file, so this limit acts as a full /dev/shm.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, limits[1]))
    try:
        with pytest.raises(RuntimeError):
            torch.zeros(1 << 18).share_memory_()
        found = batches(task, max_tokens=4000, num_workers=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(found, expected)
