"""Sealing a finished cache entry, and telling later whether it is still intact.

The manifest has each file's size, which is always checked. The checksum is compared
only if a file has been written to since, so that opening a large entry reads nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from pathlib import Path

from fairseq_ext.cache.permissions import set_permissions

_MANIFEST = "manifest.json"
_CHECKSUM = "checksum"
# The coarsest file systems count time in steps of two seconds.
_BACKDATED_SECONDS = 2
_PAGE_BYTES = 1 << 16
_CHECKED_PAGES = 256


def seal(folder: Path) -> None:
    """Add the checksum and the manifest, and flush every file to disk."""
    (folder / _CHECKSUM).write_bytes(_checksum(folder))
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / _MANIFEST).write_text(json.dumps(sizes))
    earlier = (folder / _MANIFEST).stat().st_mtime - _BACKDATED_SECONDS
    for file in folder.iterdir():
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())
        set_permissions(file)
        if file.name != _MANIFEST:
            # A later write then makes the file newer than the manifest. If the time
            # cannot be set, the checksum is just compared at every opening.
            with contextlib.suppress(OSError):
                os.utime(file, (earlier, earlier))


def is_intact(entry: Path) -> bool:
    """Say whether an entry is as it was sealed."""
    try:
        sizes = dict(json.loads((entry / _MANIFEST).read_bytes()))
    except (ValueError, TypeError):
        return False
    files = {file.name: file.stat() for file in os.scandir(entry)}
    if any(name not in files or files[name].st_size != n for name, n in sizes.items()):
        return False
    sealed_at = files.pop(_MANIFEST).st_mtime_ns
    if all(file.st_mtime_ns < sealed_at for file in files.values()):
        return True
    return (entry / _CHECKSUM).read_bytes() == _checksum(entry)


def holds_bytes(path: Path, content: bytes | memoryview) -> bool:
    expected = memoryview(content).cast("B")
    with open(path, "rb") as file:
        for start in range(0, len(expected), _PAGE_BYTES):
            if file.read(_PAGE_BYTES) != bytes(expected[start : start + _PAGE_BYTES]):
                return False
        return not file.read(1)


def _checksum(folder: Path) -> bytes:
    """Return a CRC of each file: all of it up to 16 MiB, else that much in samples."""
    value = 0
    for path in sorted(folder.iterdir()):
        if path.name in (_CHECKSUM, _MANIFEST):
            continue
        size = path.stat().st_size
        with open(path, "rb") as file:
            for start in range(0, size, max(_PAGE_BYTES, size // _CHECKED_PAGES)):
                file.seek(start)
                value = zlib.crc32(file.read(_PAGE_BYTES), value)
    return b"%08x" % value
