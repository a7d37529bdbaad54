"""Finding files, and reading their bytes whether or not they are compressed."""

from __future__ import annotations

import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from fairseq_ext.core.files import PathLike

BLOCK_BYTES = 1 << 20
Progress = Callable[[int], object]

COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".gzip", ".bzip2", ".zstd")
_ARCHIVES = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive",
}


def list_files(files: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the absolute paths that a path, a glob or several of them name.

    A glob's matches are sorted. A name that exists is never taken for a glob.
    """
    paths: list[Path] = []
    for name in [files] if isinstance(files, (str, os.PathLike)) else files:
        path = Path(name).expanduser().absolute()
        matches = [path] if path.exists() else matching_files(path)
        if not matches:
            raise _missing(path)
        paths += matches
    if not paths:
        raise ValueError("the list of files is empty. Give at least one path")
    for path in paths:
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise ValueError(f"{path} is {kind}. Give the path of a regular file")
    return paths


def matching_files(pattern: Path) -> list[Path]:
    """Return the files that a glob matches, in the order of their names."""
    # Brackets in the name of a folder that exists are not part of the pattern.
    root = next(parent for parent in pattern.parents if parent.exists())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in sorted(set(names)) if (root / name).is_file()]


def _missing(path: PathLike) -> FileNotFoundError:
    return FileNotFoundError(f"{path} does not exist. Check the path")


def plain_suffix(path: PathLike) -> str:
    """Return the extension in lower case: ``.csv`` for ``A.CSV.gz``."""
    name = Path(os.fspath(path).lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix


def read_bytes(path: PathLike, *, progress: Progress | None = None) -> Iterator[bytes]:
    """Yield a file's bytes in blocks, decompressed if it is gzip, xz, bzip2 or zstd.

    Args:
        path: The file. Its first bytes tell the compression, not its name.
        progress: Called with the number of bytes of the file that each block took.
    """
    with _open(path) as raw:
        stream = _decompressed(raw, path)
        position, is_first = 0, True
        while block := _read(stream, path):
            if is_first:
                _refuse_archive(block, path)
                is_first = False
            if progress:
                progress(raw.tell() - position)
                position = raw.tell()
            yield block
        # bz2 and lzma stop silently if a stream after the first is damaged.
        if stream is not raw and raw.read(1):
            raise _damaged(path, "it has unreadable data after the first part")


def _open(path: PathLike) -> io.BufferedReader:
    try:
        # Opened by descriptor, the file has no name, so xopen looks at its content.
        return open(os.open(path, os.O_RDONLY), "rb")
    except FileNotFoundError:
        raise _missing(path) from None
    except IsADirectoryError:
        raise ValueError(f"{path} is a folder. Give the path of a file") from None


def _decompressed(raw: io.BufferedReader, path: PathLike) -> IO[bytes]:
    head = raw.peek(16)
    if len(head) < 10 and os.fspath(path).lower().endswith(COMPRESSED_SUFFIXES):
        raise _damaged(path, f"it has only {len(head)} bytes")
    if re.match(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))", head):
        return raw  # A text that happens to begin as bzip2 does.
    # pzstd begins with a skippable frame, which xopen does not look for.
    is_zstd = re.match(rb"[P-_]\*M\x18", head)
    return xopen(raw, "rb", threads=0, format="zst" if is_zstd else None)


def _read(stream: IO[bytes], path: PathLike) -> bytes:
    try:
        block: bytes = stream.read(BLOCK_BYTES)
    except Exception as error:  # Each library behind xopen has its own error class.
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise _damaged(path, str(error)) from None
    return block


def _refuse_archive(head: bytes, path: PathLike) -> None:
    for magic, kind in _ARCHIVES.items():
        if re.match(magic, head):
            raise ValueError(
                f"{path} is {kind}. Unpack or export it: plain, gzip, xz, bzip2 and "
                "zstd files can be read"
            )


def _damaged(path: PathLike, cause: str) -> ValueError:
    return ValueError(
        f"{path} is truncated or damaged ({cause}). Copy or download it again"
    )
