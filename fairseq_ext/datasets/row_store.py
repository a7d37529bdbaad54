"""Rows on disk, shared by a process and its workers."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fairseq_ext.samples.portable import to_bytes

#: A row's offset and size in the data file. Unwritten entries read as zeros.
_ENTRY = struct.Struct("<qq")


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker must leave it for the others.
        shutil.rmtree(folder, ignore_errors=True)


class RowStore:
    """Values by row number, in a temporary folder that is deleted with the store."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="fairseq-ext-rows-")
        weakref.finalize(self, _remove, self._folder, os.getpid())
        self._locks: dict[int, threading.Lock] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_folder": self._folder, "_locks": {}}

    @contextlib.contextmanager
    def _files(self) -> Iterator[tuple[int, int]]:
        # File locks do not keep one process's threads apart, so those need a thread
        # lock. Each process makes its own, since a fork may copy one that is held.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT
            with contextlib.ExitStack() as stack:
                index = os.open(f"{self._folder}/index", flags, 0o600)
                stack.callback(os.close, index)  # This releases its locks too.
                data = os.open(f"{self._folder}/data", flags | os.O_APPEND, 0o600)
                stack.callback(os.close, data)
                yield index, data

    def get(
        self, rows: Sequence[int], compute: Callable[[list[int]], Sequence[Any]]
    ) -> list[Any]:
        """Return fresh copies of the rows, computing those that no process has yet."""
        with self._files() as (index, data):
            missing = sorted({row for row in rows if not _entry(index, row)[1]})
            for row in missing:  # Locking in ascending order rules out deadlock.
                fcntl.lockf(index, fcntl.LOCK_EX, _ENTRY.size, row * _ENTRY.size)
            missing = [row for row in missing if not _entry(index, row)[1]]
            values = compute(missing) if missing else []
            for row, value in zip(missing, values, strict=True):
                blob = to_bytes(value)
                if os.write(data, blob) != len(blob):
                    raise OSError(
                        f"no room to cache rows in {self._folder}. Set TMPDIR"
                    )
                offset = os.lseek(data, 0, os.SEEK_CUR) - len(blob)
                os.pwrite(index, _ENTRY.pack(offset, len(blob)), row * _ENTRY.size)
            entries = [_entry(index, row) for row in rows]
            return [pickle.loads(os.pread(data, size, at)) for at, size in entries]


def _entry(index: int, row: int) -> tuple[int, int]:
    found = os.pread(index, _ENTRY.size, row * _ENTRY.size)
    return _ENTRY.unpack(found.ljust(_ENTRY.size, b"\0"))
