"""Finding files, and reading their bytes whether or not they are compressed."""

from __future__ import annotations

import bz2
import errno
import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import xz
from xopen import xopen
from xz.strategy import RollingBlockReadStrategy

from fairseq_ext.core.errors import printable_errors
from fairseq_ext.core.files import PathLike

BLOCK_BYTES = 1 << 20
_BZIP2_INPUT_BYTES = 1 << 18
Progress = Callable[[int], object]

COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".gzip", ".bzip2", ".zstd")
_COMPRESSIONS = {
    "gz": rb"\x1f\x8b",
    "xz": rb"\xfd7zXZ\x00",
    # A text may begin with BZh too, so the start of the first block is included.
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    # pzstd begins with a skippable frame.
    "zst": rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18",
}
_ARCHIVES = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive",
}


@printable_errors()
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
            raise ValueError(
                f"{path} is {kind}. Give the path of a regular file, or a glob"
            )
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
        position = 0
        for number, block in enumerate(_blocks(raw, path)):
            if number == 0:
                _refuse_archive(block, path)
            if progress:
                progress(raw.tell() - position)
                position = raw.tell()
            yield block


def is_compressed(path: PathLike) -> bool:
    with _open(path) as raw:
        return _compression(raw) is not None


def _open(path: PathLike) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except FileNotFoundError:
        raise _missing(path) from None
    except IsADirectoryError:
        raise ValueError(f"{path} is a folder. Give the path of a file") from None


def _compression(raw: io.BufferedReader) -> str | None:
    head = raw.peek(16)
    return next(
        (k for k, magic in _COMPRESSIONS.items() if re.match(magic, head)), None
    )


def _blocks(raw: io.BufferedReader, path: PathLike) -> Iterator[bytes]:
    size = len(raw.peek(16))
    if size < 10 and os.fspath(path).lower().endswith(COMPRESSED_SUFFIXES):
        raise _damaged(path, f"it has only {size} bytes")
    # Python's own bz2.open and lzma.open stop silently at a damaged stream after the
    # first, and lzma.open also at the padding that may lie between two streams.
    try:
        match _compression(raw):
            case "bz2":
                yield from _bzip2_blocks(raw)
            case "xz":
                # Keep one block's decompressor, as each holds a large dictionary.
                one_block = RollingBlockReadStrategy(1)
                yield from _blocks_of(xz.XZFile(raw, block_read_strategy=one_block))
            case None:
                yield from _blocks_of(raw)
            case compression:
                yield from _blocks_of(xopen(raw, "rb", threads=0, format=compression))
    except Exception as error:  # Each library has its own error class.
        # A damaged xz index may lead to a place before the start of the file.
        is_systems = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_systems or isinstance(error, MemoryError):
            raise
        raise _damaged(path, str(error)) from None


def _blocks_of(stream: IO[bytes] | xz.XZFile) -> Iterator[bytes]:
    while block := stream.read(BLOCK_BYTES):
        yield block


def _bzip2_blocks(raw: IO[bytes]) -> Iterator[bytes]:
    """Yield the bytes of one stream after another, as pbzip2 and ``cat`` leave them.

    pyarrow's reader refuses a sound file in which one of the streams is empty.
    """
    data = b""
    while data := data or raw.read(_BZIP2_INPUT_BYTES):
        stream = bz2.BZ2Decompressor()
        while not stream.eof:
            if stream.needs_input and not (
                data := data or raw.read(_BZIP2_INPUT_BYTES)
            ):
                raise EOFError("it ends in the middle of a stream")
            if block := stream.decompress(data, BLOCK_BYTES):
                yield block
            data = b""
        data = stream.unused_data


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
