"""Reading rows of token files in one step, whatever the number of files."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.ragged import Ragged, by_part, offsets_of, part_of, ranges

#: Tokens are copied in aligned pieces of this size, the largest for which NumPy's
#: ``take`` has a fast loop. A piece never crosses a page, so all of it is readable.
_PIECE_BYTES = 32
#: Up to this many bytes, a checksum is of all tokens; of more, it is of some pages.
#: Saved positions depend on the three values.
_CHECKED_BYTES, _PAGE_BYTES, _PAGES = 1 << 22, 4096, 64


def _spanning(arrays: Sequence[np.ndarray], step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one array over the memory that ``arrays`` span, and each one's start.

    It has an item every ``step`` bytes, in the unmapped gaps between them too. Reading
    one of those would kill the process, so every index has to be checked first.
    """
    # An empty array is not mapped, and so not aligned. Nothing is read from it.
    filled = max(arrays, key=len)
    arrays = [array if len(array) else filled for array in arrays]
    addresses = np.array([array.ctypes.data for array in arrays])
    lowest, highest = arrays[int(addresses.argmin())], arrays[int(addresses.argmax())]
    starts = (addresses - addresses.min()) // step
    count = starts.max() + (len(highest) - 1) * highest.itemsize // step + 1
    return as_strided(lowest, (max(count, 0),), (step,), writeable=False), starts


class TokenFiles:
    """The rows of some token files of one dtype, numbered through all of them."""

    def __init__(self, files: Sequence[IndexedFile]) -> None:
        self.files, self.dtype = files, files[0].tokens.dtype
        self._starts = offsets_of([len(file) for file in files])

    @classmethod
    def open(cls, prefixes: Sequence[str]) -> TokenFiles:
        return cls([IndexedFile(prefix) for prefix in prefixes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> tuple[type, tuple[Sequence[IndexedFile]]]:
        return TokenFiles, (self.files,)

    @cached_property
    def _all_lengths(self) -> np.ndarray:
        """In a byte or two a row, since planning reads them in any order."""
        parts = (file.lengths(np.arange(len(file))) for file in self.files)
        return np.concatenate(
            [part.astype(np.min_scalar_type(part.max(initial=0))) for part in parts]
        )

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        if len(self.files) == 1:
            return self.files[0].lengths(rows)
        return self._all_lengths.take(rows).astype(np.int32)

    @cached_property
    def _memory(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The files' pieces of tokens, lengths and pointers, and a table into them."""
        files, size = self.files, self.dtype.itemsize
        # Mappings start on a page, so every file's tokens are aligned to a piece. The
        # arrays of an index follow its odd-sized header. That leaves all lengths a
        # whole number of items apart, but pointers have to be addressed by byte.
        firsts, token_starts = _spanning([file.tokens for file in files], _PIECE_BYTES)
        shape = len(firsts), _PIECE_BYTES // size
        pieces = as_strided(firsts, shape, (_PIECE_BYTES, size))
        lengths, length_starts = _spanning([file.raw_lengths for file in files], 4)
        pointers, pointer_starts = _spanning([file.raw_pointers for file in files], 1)
        # A column for each file. Its first row is taken off the last two starts.
        table = [
            token_starts,
            length_starts - self._starts[:-1],
            pointer_starts - 8 * self._starts[:-1],
            [len(file.tokens) for file in files],
        ]
        return pieces, lengths, pointers, np.array(table)

    def read(
        self, rows: np.ndarray, spans: tuple[np.ndarray, np.ndarray] | None = None
    ) -> Ragged:
        """Read rows or, with ``spans``, so many tokens from such a place in each."""
        if not len(rows):
            return Ragged(np.empty(0, self.dtype), np.empty(0, np.int64))
        # As an unsigned number, a negative one is huge.
        if np.maximum.reduce(rows.astype(np.uint64)) >= len(self):
            raise IndexError(
                f"{self.files[0].prefix} was asked for a row that it lacks"
            )
        pieces, all_lengths, all_pointers, table = self._memory
        numbers = part_of(self._starts, rows)
        tokens, lengths, pointers, room = table.take(numbers, axis=1)
        lengths = all_lengths.take(lengths + rows).view("<i4").astype(np.int64)
        starts = all_pointers[pointers + 8 * rows].view("<i8")
        starts >>= self.dtype.itemsize.bit_length() - 1
        if spans is not None:
            starts, lengths = starts + spans[0], spans[1]
        # An OR of numbers is negative if any of them is.
        signs = starts | lengths | (room - starts - lengths)
        if np.minimum.reduce(signs) < 0:
            self.files[numbers[signs.argmin()]].refuse_damaged_index()
        width = pieces.shape[1]
        bits = width.bit_length() - 1
        within = starts & (width - 1)
        counts = (within + lengths + (width - 1)) >> bits
        data = pieces.take(ranges(tokens + (starts >> bits), counts), axis=0)
        firsts = (np.add.accumulate(counts) - counts) << bits
        return Ragged(data.ravel(), lengths, firsts + within)

    @property
    def has_sampled_checksum(self) -> bool:
        """Whether there are too many tokens for ``checksum`` to read them all."""
        return sum(file.tokens.nbytes for file in self.files) > _CHECKED_BYTES

    @cached_property
    def checksum(self) -> int:
        """A checksum of the tokens, however they are divided among the files."""
        parts = [file.tokens.view(np.uint8) for file in self.files]
        starts = offsets_of([len(part) for part in parts])
        value = sum(len(file.tokens) for file in self.files) & 0xFFFFFFFF
        if self.has_sampled_checksum:
            pages = np.linspace(0, starts[-1] - _PAGE_BYTES, _PAGES).astype(np.int64)
            places = (pages[:, None] + np.arange(_PAGE_BYTES)).ravel()
            parts = [parts[n][inner] for n, _, inner in by_part(starts, places)]
        for part in parts:
            value = zlib.crc32(part.data, value)
        return value


class CorpusFiles:
    """The token files of several corpora that have the same fields, in the same dtypes.

    Most of a small read's cost is fixed, so the fields of one dtype are read together.
    """

    def __init__(self, corpora: Sequence[Mapping[str, TokenFiles]]) -> None:
        self._fields = list(corpora[0])
        by_dtype: dict[np.dtype, list[str]] = {}
        for field, files in corpora[0].items():
            by_dtype.setdefault(files.dtype, []).append(field)
        #: Some fields, all their files, and the first row of each field of each corpus.
        self._groups: list[tuple[list[str], TokenFiles, np.ndarray]] = []
        for fields in by_dtype.values():
            parts = [corpus[field] for field in fields for corpus in corpora]
            joined = TokenFiles([file for part in parts for file in part.files])
            firsts = offsets_of([len(part) for part in parts])[:-1]
            self._groups.append((fields, joined, firsts.reshape(len(fields), -1)))

    def read(self, corpora: np.ndarray, rows: np.ndarray) -> dict[str, Ragged]:
        """Read one row or more, each given by its corpus and its number there."""
        found, count = {}, len(rows)
        for fields, files, firsts in self._groups:
            tokens = files.read((firsts.take(corpora, axis=1) + rows).ravel())
            # The rows lie in order, so each field has its own stretch of the data.
            bounds = [*tokens.starts[::count].tolist(), len(tokens.data)]
            for number, field in enumerate(fields):
                own = slice(number * count, (number + 1) * count)
                data = tokens.data[bounds[number] : bounds[number + 1]]
                starts = tokens.starts[own] - bounds[number]
                found[field] = Ragged(data, tokens.lengths[own], starts)
        return {field: found[field] for field in self._fields}
