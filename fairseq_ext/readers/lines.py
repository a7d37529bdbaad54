"""The one place where bytes become lines of text.

Only LF or CRLF ends a line, so a stray CR cannot shift one side of a pair. A file
with CR and no LF at all is split on CR.
"""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.files import PathLike
from fairseq_ext.readers.streams import Progress, read_bytes

MAX_LINE_CHARACTERS = 1 << 24

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class _UndecodableError(Exception):
    """Raised after the last good text, by code that does not count lines."""


def read_lines(path: PathLike, *, encoding: str | None = None) -> Iterator[str]:
    """Yield each line, blank ones too, without its line end.

    Args:
        path: A plain, gzip, xz or bzip2 file.
        encoding: UTF-8 by default. A byte-order mark overrides it.
    """
    for block in read_blocks(path, encoding=encoding):
        yield from block[:-1].split("\n")


def read_text(path: PathLike, *, encoding: str | None = None, max_bytes: int) -> str:
    """Return a small file's text, with LF after every line.

    Reading stops as soon as the text, as UTF-8, is longer than ``max_bytes``.
    """
    blocks, size = [], 0
    for block in read_blocks(path, encoding=encoding):
        size += len(block.encode())
        if size > max_bytes:
            raise ValueError(
                f"{path} is larger than the limit of {max_bytes:,} bytes for this "
                "kind of file. Check that it is the file you meant"
            )
        blocks.append(block)
    return "".join(blocks)


def read_blocks(
    path: PathLike, *, encoding: str | None = None, progress: Progress | None = None
) -> Iterator[str]:
    """Yield the text in blocks of whole lines, each line ending in one LF."""
    line, pending = 1, ""
    ending = None  # Unknown until the first LF, or more than a line's worth of text.
    try:
        for text in _decode(path, encoding, progress):
            pending += text
            if "\n" in text:
                if ending == "\r":
                    raise _too_long(path, 1)
                ending = "\n"
            elif ending is None and len(pending) > MAX_LINE_CHARACTERS:
                ending = "\r"
            if ending is None:
                continue
            # Later lines lie within one block, which is shorter than the limit.
            first = pending.find(ending)
            if (len(pending) if first < 0 else first) > MAX_LINE_CHARACTERS:
                raise _too_long(path, line)
            if first >= 0:
                cut = pending.rfind(ending) + 1
                block, pending = _with_lf(pending[:cut], ending), pending[cut:]
                line += block.count("\n")
                yield block
    except _UndecodableError as error:
        line += 0 if ending == "\n" else pending.count("\r")
        raise ValueError(
            f"{path}, line {line}: {error}. Save the file as UTF-8, or name its "
            "encoding (in a recipe, for example, `encoding: cp1252`)"
        ) from None
    if pending:
        ending = ending or "\r"
        yield _with_lf(pending.removesuffix(ending) + ending, ending)


def lines_array(block: str) -> pa.Array:
    """Return the lines of a block from ``read_blocks`` as an Arrow array."""
    whole = pa.array([block[:-1].encode()], pa.large_binary())
    return pc.split_pattern(whole, b"\n").values.view(pa.large_string())


def _with_lf(text: str, ending: str) -> str:
    if "\r" not in text:
        return text
    return text.replace("\r\n" if ending == "\n" else "\r", "\n")


def _too_long(path: PathLike, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
        "characters. Check that this is a text file with one row a line"
    )


def _decode(
    path: PathLike, encoding: str | None, progress: Progress | None
) -> Iterator[str]:
    blocks = read_bytes(path, progress=progress)
    head = next(blocks, b"")
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    # UTF-16 with no mark often passes for UTF-8, with a NUL beside each letter.
    sample = head[:4096]
    if not mark and encoding is None and sample.count(0) > max(len(sample) // 4, 1):
        raise _UndecodableError("it is full of NUL bytes, as UTF-16 or binary data is")
    name = _MARKS.get(mark) or encoding or "utf-8"
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(
            f"{path}: {name!r} is not a text encoding. Use a name that Python knows, "
            "such as utf-8, cp1252 or utf-16-le"
        ) from None
    decoder = codecs.getincrementaldecoder(name)()
    for block in itertools.chain([head[len(mark) :]], blocks, [None]):
        try:
            yield decoder.decode(block or b"", final=block is None)
        except UnicodeDecodeError as error:
            yield error.object[: error.start].decode(name, "replace")
            byte = error.object[error.start]
            raise _UndecodableError(f"byte {byte:#04x} is not valid {name}") from None
        except UnicodeError as error:
            raise _UndecodableError(str(error)) from None
