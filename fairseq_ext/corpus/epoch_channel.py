"""Passing ``set_epoch`` on to the workers of a torch ``DataLoader``.

A worker reads its own copy of the dataset. With ``persistent_workers`` that copy is
made once, so a later ``set_epoch`` in the main process would never reach it.

A process that starts other processes therefore keeps a log, in a temporary file that
has no name. ``set_epoch`` appends the dataset's key and the epoch, and a worker checks
its parent's log before each read. One file serves any number of datasets.
"""

from __future__ import annotations

import os
import struct
import tempfile
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from torch.utils.data import get_worker_info

#: A dataset's key, and its new epoch.
_RECORD = struct.Struct("<16sq")


class _Writer:
    """The log of this process."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        self._handles: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def handle_for(self, process: Any) -> Any:
        """Return the descriptor in a form that a process being spawned can inherit."""
        if process not in self._handles:  # Passing a descriptor twice is an error.
            self._handles[process] = DupFd(self.file.fileno())
        return self._handles[process]

    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size


class _Reader:
    """The log of the parent process, from where it stood when this one started."""

    def __init__(self, descriptor: int, offset: int) -> None:
        self._descriptor, self._offset = descriptor, offset
        self._epochs: dict[bytes, int] = {}

    def pop(self, key: bytes) -> int | None:
        """Return the latest epoch logged for ``key`` since the last call, if any."""
        unread = os.fstat(self._descriptor).st_size - self._offset
        if unread >= _RECORD.size:
            whole = unread - unread % _RECORD.size
            data = os.pread(self._descriptor, whole, self._offset)
            self._epochs.update(_RECORD.iter_unpack(data))
            self._offset += whole
        return self._epochs.pop(key, None)


_writer: _Writer | None = None
_reader: _Reader | None = None
_size_at_fork = 0


def _own_log() -> _Writer:
    global _writer
    if _writer is None:
        _writer = _Writer()
    return _writer


def _before_fork() -> None:
    global _size_at_fork
    _size_at_fork = _own_log().size()


def _after_fork_in_child() -> None:
    global _reader, _writer
    if _writer is not None:
        _reader = _Reader(os.dup(_writer.file.fileno()), _size_at_fork)
        _writer.file.close()
        _writer = None


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def _after_spawn(key: bytes, handle: Any, offset: int) -> EpochChannel:
    global _reader
    _reader = _Reader(handle.detach(), offset)
    return EpochChannel(key)


class EpochChannel:
    """Connects one dataset with its copies in the workers that its process starts.

    Any other copy, by ``copy`` or ``pickle``, gets a channel of its own.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or uuid.uuid4().bytes
        self._is_muted = False

    def __reduce__(self) -> tuple[Any, ...]:
        process = get_spawning_popen()
        if process is None:
            return EpochChannel, ()
        log = _own_log()
        return _after_spawn, (self._key, log.handle_for(process), log.size())

    def send(self, epoch: int) -> None:
        if _writer is not None:  # Otherwise this process has never had a worker.
            _writer.file.write(_RECORD.pack(self._key, epoch))

    def receive(self) -> int | None:
        """In a worker, return the epoch that was last sent, once. Otherwise None."""
        if _reader is None or self._is_muted or get_worker_info() is None:
            return None
        return _reader.pop(self._key)

    def mute_in_worker(self) -> None:
        """Stop receiving in this worker, where a parent dataset sets the epoch."""
        self._is_muted = get_worker_info() is not None
