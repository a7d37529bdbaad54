"""A cache that a group shares, on a file system that may fail."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest
from filelock import FileLock

from fairseq_ext.cache.entries import cached_entry
from fairseq_ext.cache.folder import cache_folder
from fairseq_ext.cache.sharing import shared_map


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


@pytest.mark.parametrize(("mode", "shared"), [(0o2775, True), (0o1777, False)])
def test_below_a_groups_folder_the_group_may_build_too(root, mode, shared):
    root.chmod(mode)
    entry = cached_entry("kind", "key", write)
    for path in entry, *entry.parents[:3], *entry.parent.glob("*.lock"):
        assert bool(path.stat().st_mode & stat.S_IWGRP) == shared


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
