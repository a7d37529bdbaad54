"""A cache that a group shares, on a file system that may fail."""

import errno
import fcntl
import os
import pickle
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from fairseq_ext import RecordDataset, TextDataset
from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.folder import cache_folder
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.cache.unfinished import remove_leftovers


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    before = os.umask(0o022)
    yield tmp_path
    os.umask(before)


def write(folder):
    (folder / "data").write_text("kept")


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def modes_below(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("umask", [0o000, 0o022, 0o077])
@pytest.mark.parametrize("mode", [0o755, 0o777, 0o1777, 0o2755])
def test_the_cache_of_a_private_table_is_private(root, mode, umask):
    (root / "a.csv").write_text("text\nsecret\n")
    (root / "a.csv").chmod(0o600)
    (root / "dict").write_text("secret 1\n")
    root.chmod(mode)
    os.umask(umask)
    TextDataset.from_column(RecordDataset(root / "a.csv"), "text", root / "dict")
    assert modes_below(root / "cache") == {0o700, 0o600}


@pytest.mark.parametrize("umask", [0o000, 0o077])
@pytest.mark.parametrize("mode", [0o770, 0o775, 0o2775, 0o2777])
def test_below_a_groups_folder_that_group_alone_may_build_too(root, mode, umask):
    group = 4242 if os.getuid() == 0 else max(os.getgroups(), default=os.getgid())
    os.chown(root, -1, group)
    root.chmod(mode)
    os.umask(umask)
    cached_entry("kind", "key", write)
    assert modes_below(root / "cache") - {0o660} == {0o2770, 0o640}
    assert {path.stat().st_gid for path in root.rglob("*")} == {group}


def test_two_builders_whose_locks_do_not_meet_both_succeed(root, monkeypatch):
    monkeypatch.setattr(FileLock, "acquire", lambda *_, **__: None)
    both_building = threading.Barrier(2, timeout=30)

    def build(folder):
        write(folder)
        both_building.wait()
        remove_leftovers(folder.parent)
        both_building.wait()

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(cached_entry, "kind", "key", build) for _ in range(2)]
    assert [(job.result() / "data").read_text() for job in jobs] == ["kept"] * 2
    assert not list(root.rglob("*.partial"))


def test_another_machines_build_is_removed_only_once_it_has_long_been_idle(root):
    theirs = cache_folder("kind") / "key.elsewhere.99999999.0.partial"
    theirs.mkdir()
    remove_leftovers(theirs.parent)
    assert theirs.exists()
    os.utime(theirs, (0, 0))
    remove_leftovers(theirs.parent)
    assert not theirs.exists()


@pytest.mark.parametrize("size", [1000, 1 << 18])
def test_an_array_reaches_a_worker_from_a_read_only_cache(root, monkeypatch, size):
    monkeypatch.setattr(Path, "mkdir", failing(errno.EROFS))
    sent = pickle.loads(pickle.dumps(StoredArray(np.arange(size))))
    assert np.array_equal(sent.array, np.arange(size))


@pytest.mark.parametrize(
    ("code", "cause"),
    [(errno.ENOLCK, "no working locks"), (errno.EACCES, "chmod -R g\\+rwX")],
)
def test_a_lock_that_fails_gives_the_true_cause(root, monkeypatch, code, cause):
    monkeypatch.setattr(FileLock, "acquire", failing(code))
    with pytest.raises(OSError, match=f"cannot lock .*{os.strerror(code)}.*{cause}"):
        cached_entry("kind", "key", write)


def test_without_flock_a_dead_builders_marker_is_not_waited_for(root, monkeypatch):
    (cache_folder("kind") / "key.lock").write_text("4242\nanother-host\n")
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    for key in "key", "new":
        with pytest.raises(OSError, match="no working locks: mount it with flock"):
            cached_entry("kind", key, write)


def test_a_read_error_leaves_the_entry(root, monkeypatch):
    entry = cached_entry("kind", "key", write, [])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", failing(errno.EIO))
        with pytest.raises(OSError, match="cannot read .*Input/output error"):
            cached_entry("kind", "key", write, [])
    assert cached_entry("kind", "key", failing(errno.EIO), []) == entry
    assert (entry / "data").read_text() == "kept"


def test_an_entry_that_another_has_in_hand_is_left_for_last(root):
    held, order = FileLock(cache_folder("kind") / "a.lock"), []

    def job(key):
        def build(folder):
            order.append(key)
            if key == "c":
                held.release()

        return cached_entry("kind", key, build).name

    held.acquire()
    assert shared_map(job, "abc") == ["a", "b", "c"]
    assert order == ["b", "c", "a"]
