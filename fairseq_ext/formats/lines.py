"""The one place where bytes become lines of text.

Only LF or CRLF ends a line, so a stray CR cannot shift one side of a pair. A file
with CR and no LF at all is split on CR.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.core.files import PathLike
from fairseq_ext.formats.streams import Progress, read_bytes

MAX_LINE_CHARACTERS = 1 << 24

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def read_lines(path: PathLike, *, encoding: str | None = None) -> Iterator[str]:
    """Yield each line, blank ones too, without its line end.

    Args:
        path: A plain or compressed file.
        encoding: UTF-8 by default. A byte-order mark overrides it.
    """
    # Byte-order marks after the first line are kept: one may be a dictionary's symbol.
    for block in _raw_blocks(path, encoding, None):
        yield from without_cr(block)[:-1].split("\n")


def read_text(path: PathLike, *, max_bytes: int) -> str:
    """Return a small file's text, with LF after every line.

    Reading stops as soon as the text, as UTF-8, is longer than ``max_bytes``.
    """
    blocks, size = [], 0
    for block in read_blocks(path):
        size += len(block.encode())
        if size > max_bytes:
            raise ValueError(
                f"{path} is larger than the limit of {max_bytes:,} bytes for this "
                "kind of file. Check that it is the file you meant"
            )
        blocks.append(block)
    return "".join(blocks)


def read_blocks(
    path: PathLike,
    *,
    encoding: str | None = None,
    progress: Progress | None = None,
    keep_cr: bool = False,
) -> Iterator[str]:
    """Yield the text in blocks of whole lines, each line ending in one LF.

    A byte-order mark is dropped from the start of any line, since ``cat`` leaves one
    where each file began. With ``keep_cr``, a CRLF stays as it is.
    """
    for block in _raw_blocks(path, encoding, progress):
        if "\ufeff" in block:
            block = re.sub("(?m)^\ufeff+", "", block)
        yield block if keep_cr else without_cr(block)


def without_cr(block: str) -> str:
    return block.replace("\r\n", "\n") if "\r" in block else block


def without_lines(blocks: Iterator[str], count: int) -> Iterator[str]:
    """Yield the blocks without their first ``count`` lines."""
    for block in blocks:
        if count:
            *skipped, block = block.split("\n", count)
            count -= len(skipped)
        if block:
            yield block


def _raw_blocks(
    path: PathLike, encoding: str | None, progress: Progress | None
) -> Iterator[str]:
    pending = ""
    # LF ends lines once one is seen. CR does if there is too much text for one line.
    ending = None
    for line, text in read_decoded(path, encoding, progress):
        pending += text
        if "\n" in text:
            if ending == "\r":
                raise _too_long(path, 1)
            ending = "\n"
        elif ending is None and len(pending) > MAX_LINE_CHARACTERS:
            ending = "\r"
        if ending is None:
            continue
        # Only the first line can be too long: the others lie within one piece.
        first = pending.find(ending)
        if (len(pending) if first < 0 else first) > MAX_LINE_CHARACTERS:
            raise _too_long(path, line)
        if end := pending.rfind(ending) + 1:
            block, pending = pending[:end].replace(ending, "\n"), pending[end:]
            yield block
    # An empty file that `cat` added last may have left only its byte-order mark.
    if pending.strip("\ufeff"):
        ending = ending or "\r"
        yield (pending.removesuffix(ending) + ending).replace(ending, "\n")


def lines_array(block: str) -> pa.Array:
    """Return the lines of a block from ``read_blocks`` as an Arrow array."""
    whole = pa.array([block[:-1].encode()], pa.large_binary())
    return pc.split_pattern(whole, b"\n").values.view(pa.large_string())


def _too_long(path: PathLike, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
        "characters. Check that this is a text file with one row a line"
    )


def read_decoded(
    path: PathLike, encoding: str | None, progress: Progress | None
) -> Iterator[tuple[int, str]]:
    """Yield pieces of text that may end anywhere, each with the line it starts in."""
    blocks = read_bytes(path, progress=progress)
    head = next(blocks, b"")
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    name, lf, cr = _MARKS.get(mark) or encoding or "utf-8", 0, 0
    try:
        # UTF-16 with no mark often passes for UTF-8, with a NUL beside each letter.
        sample = b"" if mark or encoding else head[:4096]
        if sample.count(0) > max(len(sample) // 4, 1):
            raise UnicodeError("it is full of NUL bytes, as UTF-16 or binary data is")
        "".encode(name)  # Unlike iterdecode, this refuses codecs such as base64.
        for text in codecs.iterdecode(chain([head[len(mark) :]], blocks), name):
            yield 1 + (lf or cr), text
            lf += text.count("\n")
            cr += 0 if lf else text.count("\r")
    except LookupError:
        raise ValueError(
            f"{path}: {name!r} is not a text encoding. Use a name that Python knows, "
            "such as utf-8, cp1252 or utf-16-le"
        ) from None
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            good = error.object[: error.start].decode(name, "replace")
            lf, cr = lf + good.count("\n"), cr + good.count("\r")
            cause = f"byte {error.object[error.start]:#04x} is not valid {name}"
        raise ValueError(
            f"{path}, line {1 + (lf or cr)}: {cause}. Save the file as UTF-8, or name "
            "its encoding (in a recipe, for example, `encoding: cp1252`)"
        ) from None
