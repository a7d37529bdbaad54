"""Numbering the distinct words of a text, with no Python object for any word.

A word and the space after it are read eight bytes at a time. Each such chunk, with the
number of what came before it in the word, is a key in one hash table, and gets a number
of its own. A word's number is that of its last chunk. Keys are compared in full, so two
words never share a number.
"""

from __future__ import annotations

import numpy as np

CHUNK = 8
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(CHUNK + 1)], np.uint64)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class WordTable:
    """A hash table that numbers its keys as they arrive, from 1 to below ``room``."""

    def __init__(self, room: int) -> None:
        #: The next number.
        self.size = 1
        self.room, bits = room, (2 * room - 1).bit_length()
        self._shift = np.uint64(64 - bits)
        self._slots = np.zeros(1 << bits, np.int32)  # 0 is a free slot.
        self._chunks, self._parents = np.zeros(room, "<u8"), np.zeros(room, np.int32)

    def numbers(
        self, text: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return each word's number. There must be room for all of their chunks.

        Args:
            text: Bytes, with ``CHUNK`` to spare after the last word.
            starts: Where each word begins.
            sizes: Each word's bytes, counting its space.
        """
        eights = np.ndarray(len(text) - CHUNK + 1, f"V{CHUNK}", text, strides=(1,))

        def numbered(
            starts: np.ndarray, sizes: np.ndarray, by: np.ndarray
        ) -> np.ndarray:
            chunks = eights[starts].view("<u8") & _MASKS.take(sizes, mode="clip")
            found, more = self._find(chunks, by), np.flatnonzero(sizes > CHUNK)
            if len(more):
                rest = starts[more] + CHUNK, sizes[more] - CHUNK
                found[more] = numbered(*rest, found[more])
            return found

        return numbered(starts, sizes, np.zeros(len(starts), np.int32))

    def _find(self, chunks: np.ndarray, parents: np.ndarray) -> np.ndarray:
        """Return each key's number, adding those that are new."""
        hashes = chunks * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        hashes += parents.view(np.uint32)
        hashes *= _MULTIPLIER
        places = (hashes >> self._shift).view(np.int64)
        numbers, left = self._probe(places, chunks, parents)
        while len(left):
            places[left] = (places[left] + 1) % len(self._slots)
            numbers[left], wrong = self._probe(
                places[left], chunks[left], parents[left]
            )
            left = left[wrong]
        return numbers

    def _probe(
        self, places: np.ndarray, chunks: np.ndarray, parents: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Claim the free slots. Return each slot's number, and the collisions."""
        numbers = self._slots.take(places)
        free = np.flatnonzero(numbers == 0)
        if len(free):
            # Of the keys that want one slot, the last to write to it gets a number.
            wanted = places[free]
            self._slots[wanted] = free
            winners = free[self._slots.take(wanted) == free]
            new = slice(self.size, self.size + len(winners))
            self._chunks[new], self._parents[new] = chunks[winners], parents[winners]
            self._slots[places[winners]] = np.arange(new.start, new.stop)
            self.size, numbers[free] = new.stop, self._slots.take(wanted)
        held = numbers.astype(np.intp)
        is_other = self._chunks.take(held) != chunks
        is_other |= self._parents.take(held) != parents
        return numbers, np.flatnonzero(is_other)
