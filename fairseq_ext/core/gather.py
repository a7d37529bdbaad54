"""Reading rows of many token files in one step, whatever the number of files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges

#: Tokens are copied in aligned pieces of this size, the largest for which NumPy's
#: ``take`` has a fast loop. A piece never crosses a page, so all of it is readable.
_PIECE_BYTES = 32


def _spanning(arrays: Sequence[np.ndarray], step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one array over the memory that ``arrays`` span, and each one's start.

    It has an item every ``step`` bytes, in the unmapped gaps between them too. Reading
    one of those would kill the process, so every index has to be checked first.
    """
    addresses = np.array([array.ctypes.data for array in arrays])
    lowest, highest = arrays[int(addresses.argmin())], arrays[int(addresses.argmax())]
    starts = (addresses - addresses.min()) // step
    count = starts.max() + (len(highest) - 1) * highest.itemsize // step + 1
    return as_strided(lowest, (count,), (step,), writeable=False), starts


class Gather:
    """Reads from several token files, which have the same dtype and are not empty."""

    def __init__(self, files: Sequence[IndexedFile]) -> None:
        self._files = files  # They stay mapped for as long as this lives.
        size = files[0].tokens.itemsize
        self._shift = size.bit_length() - 1
        # Mappings start on a page, so every file's tokens are aligned to a piece. The
        # arrays of an index follow its odd-sized header, and are addressed by byte.
        firsts, tokens = _spanning([file.tokens for file in files], _PIECE_BYTES)
        self._pieces = as_strided(
            firsts, (len(firsts), _PIECE_BYTES // size), (_PIECE_BYTES, size)
        )
        self._lengths, lengths = _spanning([file.raw_lengths for file in files], 1)
        self._pointers, pointers = _spanning([file.raw_pointers for file in files], 1)
        sizes = np.array([(len(file), len(file.tokens)) for file in files]).T
        # A column for each file: where its three arrays start, its rows, its tokens.
        self._table = np.array([tokens, lengths, pointers, *sizes])

    def __reduce__(self) -> tuple[type, tuple[Sequence[IndexedFile]]]:
        return Gather, (self._files,)

    def read(self, numbers: np.ndarray, rows: np.ndarray) -> Ragged | None:
        """Return row ``rows[i]`` of file ``numbers[i]``, or None if any is invalid."""
        tokens, lengths, pointers, size, room = self._table.take(numbers, axis=1)
        # An OR of numbers is negative if any of them is.
        if (rows | (size - 1 - rows)).min(initial=0) < 0:
            return None
        lengths = self._lengths[lengths + 4 * rows].view("<i4").astype(np.int64)
        starts = self._pointers[pointers + 8 * rows].view("<i8") >> self._shift
        if (starts | lengths | (room - starts - lengths)).min(initial=0) < 0:
            return None
        width = self._pieces.shape[1]
        bits = width.bit_length() - 1
        within = starts & (width - 1)
        counts = (within + lengths + (width - 1)) >> bits
        data = self._pieces.take(ranges(tokens + (starts >> bits), counts), axis=0)
        return Ragged(data.ravel(), lengths, (offsets_of(counts)[:-1] << bits) + within)
