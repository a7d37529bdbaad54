"""fairseq's memory-mapped ``.bin``/``.idx`` format.

``.idx`` holds a 26-byte header, each row's length (int32), then each row's byte
offset in ``.bin`` (int64). ``.bin`` holds the tokens of all rows.
"""

from __future__ import annotations

import os
import struct
from types import TracebackType
from typing import NoReturn

import numpy as np

from fairseq_ext.compat.repairs.large_index import unwrapped_offsets
from fairseq_ext.core.files import PathLike, map_file
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.core.watch import note_mapped

_MAGIC = b"MMIDIDX\x00\x00"
#: How an ``.idx`` file begins in fairseq's other formats, and what each is called.
_OTHER_FORMATS = {
    b"TNTIDX\x00\x00": "older index format (--dataset-impl cached or lazy)",
    b"HUFFIDX\x00": "Huffman format (--dataset-impl huffman)",
}
_HEADER = struct.Struct("<9sQBQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_REDO = "Copy it again, or run fairseq-preprocess again"
#: Numbers of rows whose int32 lengths overflow the CPU's cache, but fit it as uint8 or
#: uint16. Random reads of such a file's lengths are faster from a narrow copy.
_NARROWED_ROWS = range(1 << 18, 1 << 24)
#: The files that now hold a narrow copy, oldest first.
_narrowed: list[IndexedFile] = []


def is_indexed(prefix: PathLike) -> bool:
    """Say whether ``prefix.idx`` exists and is in the memory-mapped format."""
    try:
        with open(f"{os.fspath(prefix)}.idx", "rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


class IndexedFile:
    """A ``.bin``/``.idx`` pair. Opening reads a few bytes; it pickles as its path."""

    def __init__(self, prefix: PathLike) -> None:
        self.prefix = os.path.abspath(prefix)
        index, data = self._map(".idx"), self._map(".bin")
        header = index[: _HEADER.size].tobytes().ljust(_HEADER.size, b"\xff")
        magic, version, code, rows = _HEADER.unpack(header)
        if other := _OTHER_FORMATS.get(magic[:8]):
            raise ValueError(
                f"{self.prefix}.idx is in fairseq's {other}, and only the mmap format "
                "can be read here. Run fairseq-preprocess again with --dataset-impl "
                "mmap (the default). Or, in a recipe, write `task: FOLDER` in place of "
                "`binarized`, which reads the folder with fairseq's own loader"
            )
        if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
            raise ValueError(
                f"{self.prefix}.idx is damaged: it does not begin as an index of "
                f"fairseq's does. {_REDO} with --dataset-impl mmap (the default)"
            )
        self._check_size(".idx", len(index), _HEADER.size + 12 * rows)
        # The header leaves both arrays unaligned, and ndarray.take copies a whole
        # unaligned array before it gathers. Opaque items need no alignment.
        middle = _HEADER.size + 4 * rows
        self.raw_lengths = index[_HEADER.size : middle].view("V4")
        self.raw_pointers = index[middle:].view("V8")
        dtype = np.dtype(_DTYPES[code])
        if self._end(dtype) != len(data):
            # fairseq's offsets can wrap round in a large file: see large_index.py.
            lengths, pointers = (
                self.raw_lengths.view("<i4"),
                self.raw_pointers.view("<i8"),
            )
            mended = unwrapped_offsets(lengths, pointers, dtype.itemsize)
            if mended is not None:
                self.raw_pointers = mended.astype("<i8", copy=False).view("V8")
        self._check_size(".bin", len(data), self._end(dtype))
        self.tokens = data.view(dtype)
        self._scattered_reads = 0
        self._narrow: np.ndarray | None = None

    def _end(self, dtype: np.dtype) -> int:
        """Return the byte at which the index says that the last row ends."""
        last_start = int(self.raw_pointers[-1:].view("<i8").sum())
        return (
            last_start + int(self.raw_lengths[-1:].view("<i4").sum()) * dtype.itemsize
        )

    def _map(self, suffix: str) -> np.ndarray:
        try:
            note_mapped(self.prefix + suffix)
            return map_file(self.prefix + suffix)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.prefix}{suffix} does not exist. Check the path, or make it "
                "with fairseq-preprocess"
            ) from None

    def _check_size(self, suffix: str, found: int, expected: int) -> None:
        if found != expected:
            fault = "is truncated" if found < expected else "does not match its index"
            raise ValueError(
                f"{self.prefix}{suffix} {fault}: it has {found:,} bytes, and should "
                f"have {expected:,}. {_REDO}"
            )

    def __len__(self) -> int:
        return len(self.raw_lengths)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.prefix,)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        if len(self) in _NARROWED_ROWS and _is_scattered(rows):
            self._scattered_reads += len(rows)
            if self._narrow is None and self._scattered_reads > len(self) // 32:
                self._make_narrow()  # Enough random reads to repay the copy.
            if self._narrow is not None:
                return self._narrow.take(rows).astype(np.int32)
        return self.raw_lengths.take(rows).view("<i4")

    def _make_narrow(self) -> None:
        """Copy the lengths in the narrowest type. Only the last few files keep one."""
        lengths = self.raw_lengths.view("<i4")
        self._narrow = lengths.astype(np.min_scalar_type(lengths.max()))
        _narrowed.append(self)
        if len(_narrowed) > 4:
            oldest = _narrowed.pop(0)
            oldest._narrow, oldest._scattered_reads = None, 0

    def refuse_damaged_index(self) -> NoReturn:
        raise ValueError(
            f"{self.prefix}.idx is damaged: a row lies outside the .bin file. {_REDO}"
        )


def _is_scattered(rows: np.ndarray) -> bool:
    """Guess, from the last two, whether many rows are asked for in random order."""
    return len(rows) >= 8192 and abs(rows[-1] - rows[-2]) > 64


class IndexedWriter:
    """Writes the bytes that ``fairseq-preprocess`` would, in bounded memory.

    Use it as a context manager. The files are written in place, so give it a folder
    that is published afterwards, as the cache does.
    """

    def __init__(self, prefix: PathLike, vocabulary_size: int) -> None:
        # The threshold is that of indexed_dataset.py:best_fitting_int_dtype.
        self._code = 8 if vocabulary_size < 65500 else 9
        self.dtype = np.dtype(_DTYPES[self._code])
        self.rows = 0
        self._data = open(f"{os.fspath(prefix)}.bin", "wb")  # noqa: SIM115
        self._index = open(f"{os.fspath(prefix)}.idx", "w+b")  # noqa: SIM115
        self._index.write(bytes(_HEADER.size))

    def write(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        """Add rows, given as their joined tokens and their lengths."""
        self._data.write(np.ascontiguousarray(tokens, self.dtype).data)
        self._index.write(np.ascontiguousarray(lengths, "<i4").data)
        self.rows += len(lengths)

    def __enter__(self) -> IndexedWriter:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._data, self._index:
            if error is None:
                self._finish_index()

    def _finish_index(self) -> None:
        index, address, step = self._index, 0, 1 << 18
        for start in range(0, self.rows, step):
            index.seek(_HEADER.size + 4 * start)
            lengths = np.frombuffer(index.read(4 * min(step, self.rows - start)), "<i4")
            pointers = offsets_of(lengths) * self.dtype.itemsize + address
            address = int(pointers[-1])
            index.seek(0, os.SEEK_END)
            index.write(pointers[:-1].astype("<i8").data)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, self._code, self.rows))
