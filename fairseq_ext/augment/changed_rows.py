"""The tokens of the rows that augmenting changed: a cache entry for each file.

For the field at position N, an entry holds ``tokensN.bin`` and ``tokensN.idx``, with
the changed rows of all variants, and ``slotsN``, which says which row and variant each
is: ``row * variants + variant``, ascending. ``summary.json`` has the file's number of
rows, and the tally of each change. All other rows are read from the clean entry.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.augment.drawing import (
    Augmentation,
    Block,
    Files,
    Tally,
    blocks_of,
    naming_lines,
)
from fairseq_ext.cache.entries import cached_entry, progress_bar
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import map_file
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.indexed import IndexedWriter
from fairseq_ext.core.parallel import ordered_map
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.tokenizers.encoder import Encoder

# Raise this whenever the same input would give other bytes.
AUGMENT_VERSION = 2
_SUMMARY = "summary.json"


class ChangedEntry(NamedTuple):
    """A finished entry of the cache."""

    folder: Path
    #: All the rows of its file, changed or not.
    rows: int
    tallies: list[Tally]


class _EncodedBlock(NamedTuple):
    rows: int
    #: For each field, the slots of its changed rows, and their tokens.
    fields: list[tuple[np.ndarray, Ragged]]
    tallies: list[Tally]


def changed_entry(
    files: Files,
    encoders: Mapping[str, Encoder],
    augmentation: Augmentation,
    workers: int | None = None,
) -> ChangedEntry:
    """Return the entry for one file of each field, building it once."""
    parts = [augmentation.key(list(files)), *(e.key for e in encoders.values())]
    contents = [text.content for text in files.values()]
    key = (
        None if None in parts else digest(AUGMENT_VERSION, contents, parts, files.salt)
    )
    build = functools.partial(_write, files, encoders, augmentation, workers)
    folder = cached_entry("augmented", key, build, [t.file for t in files.values()])
    summary = json.loads((folder / _SUMMARY).read_bytes())
    return ChangedEntry(
        folder, summary["rows"], [Tally(**t) for t in summary["tallies"]]
    )


def _write(
    files: Files,
    encoders: Mapping[str, Encoder],
    augmentation: Augmentation,
    workers: int | None,
    folder: Path,
) -> None:
    first = next(iter(files.values()))
    rows, tallies = 0, [Tally() for _ in augmentation.changes]
    slots: list[list[np.ndarray]] = [[np.empty(0, np.int64)] for _ in files]
    with contextlib.ExitStack() as stack:
        stack.enter_context(naming_lines(files))
        bar = stack.enter_context(progress_bar("augmenting", first.file, first.size))
        writers = [
            stack.enter_context(IndexedWriter(folder / f"tokens{n}", e.vocabulary_size))
            for n, e in enumerate(encoders.values())
        ]
        results = ordered_map(
            functools.partial(_encode, augmentation, encoders),
            blocks_of(files, bar.update),
            holds_gil=True,
            workers=workers,
        )
        for block in stack.enter_context(contextlib.closing(results)):
            rows += block.rows
            for tally, more in zip(tallies, block.tallies, strict=True):
                tally.add(more)
            for number, (new_slots, tokens) in enumerate(block.fields):
                slots[number].append(new_slots)
                writers[number].write(tokens.flat(), tokens.lengths)
    slot_type = _slot_type(rows, augmentation.variants)
    for number, parts in enumerate(slots):
        (folder / f"slots{number}").write_bytes(
            np.concatenate(parts).astype(slot_type).tobytes()
        )
    summary = {"rows": rows, "tallies": list(map(dataclasses.asdict, tallies))}
    (folder / _SUMMARY).write_text(json.dumps(summary))


def _slot_type(rows: int, variants: int) -> str:
    return "<u4" if rows * variants < 1 << 32 else "<i8"


def _encode(
    augmentation: Augmentation, encoders: Mapping[str, Encoder], block: Block
) -> _EncodedBlock:
    count, tallies = augmentation.variants, [Tally() for _ in augmentation.changes]
    variants = [augmentation.apply(block, variant, tallies) for variant in range(count)]
    fields = []
    for field, encoder in encoders.items():
        slots, tokens = [np.empty(0, np.int64)], [Ragged.from_rows([])]
        for variant, changed in enumerate(variants):
            rows, texts = changed[field]
            if len(rows):
                slots.append(rows * count + variant)
                tokens.append(encoder.encode_variant(texts, rows, variant))
        all_slots = np.concatenate(slots)
        order = all_slots.argsort()
        fields.append((all_slots[order], Ragged.concatenate(tokens).take(order)))
    return _EncodedBlock(block.size, fields, tallies)


class ChangedRows:
    """One field's changed rows in all the files of a corpus. It pickles as paths."""

    def __init__(
        self, entries: Sequence[ChangedEntry], number: int, variants: int
    ) -> None:
        self.tokens = TokenFiles.open([f"{e.folder}/tokens{number}" for e in entries])
        self._slot_files = [entry.folder / f"slots{number}" for entry in entries]
        self._file_rows, self._variants = [entry.rows for entry in entries], variants

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_slots"}

    @cached_property
    def _slots(self) -> np.ndarray:
        """The slots of all files, with rows numbered through the corpus."""
        parts = [
            map_file(file).view(_slot_type(rows, self._variants))
            for file, rows in zip(self._slot_files, self._file_rows, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        slot_type = _slot_type(sum(self._file_rows), self._variants)
        firsts = (offsets_of(self._file_rows)[:-1] * self._variants).astype(slot_type)
        return np.concatenate([p + n for p, n in zip(parts, firsts, strict=True)])

    def find(
        self, rows: np.ndarray, variant: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which of ``rows`` a variant changed, and their rows in ``tokens``."""
        slots = self._slots
        if not len(slots):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        # With any other type, NumPy would convert all the slots in each search.
        wanted = (rows * self._variants + variant).astype(slots.dtype)
        # Sorted queries read nearby slots, which causes fewer CPU cache misses.
        order = wanted.argsort()
        found = np.empty(len(wanted), np.int64)
        found[order] = slots.searchsorted(wanted[order])
        places = np.flatnonzero(slots.take(found, mode="clip") == wanted)
        return places, found[places]
