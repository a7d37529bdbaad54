"""Mapping files into memory, and writing them atomically."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import uuid
import weakref
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

PathLike = str | os.PathLike[str]

_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")
# Libraries, threads and large allocations need memory maps too.
_SPARE_MAPS = 4096
_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = pointer
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_int64]
    libc.munmap.argtypes = [pointer, size]
    return libc


class _Mapping:
    """Owns a read-only mapping for as long as any array uses it."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }
        _mappings.add(self)
        # Not at exit: a daemon thread may still be reading.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


@cache
def _map_limit() -> float:
    return int(_MAP_LIMIT.read_text()) if os.access(_MAP_LIMIT, os.R_OK) else math.inf


def _check_room_for_a_map(path: PathLike) -> None:
    """Stop short of Linux's limit, at which any allocation may fail with no cause."""
    if len(_mappings) + _SPARE_MAPS >= _map_limit():
        raise OSError(
            f"cannot map {path}: {len(_mappings):,} files are mapped already, and "
            f"this machine allows a process {_map_limit():,} memory maps in all. Join "
            "the shards into fewer files, or have the limit raised with "
            "`sysctl -w vm.max_map_count=1048576`"
        )


def map_file(path: PathLike) -> np.ndarray:
    """Return a file's bytes as a read-only array, holding no file descriptor.

    Python's ``mmap`` keeps a descriptor for each mapping (before 3.13), and a
    thousand corpora are four thousand files.
    """
    _check_room_for_a_map(path)
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.empty(0, np.uint8)
        address = _libc().mmap(
            None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0
        )
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), os.fspath(path))
    return np.asarray(_Mapping(address, size))


def full_path(path: PathLike) -> str:
    """Return an absolute path. Links are kept, unless ``..`` leads back out of one."""
    plain = os.path.abspath(path)
    is_same = ".." not in str(path) or os.path.realpath(plain) == os.path.realpath(path)
    return plain if is_same else os.path.realpath(path)


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary file that appears at ``path`` whole, or not at all."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
