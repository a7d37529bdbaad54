"""Text datasets with some rows replaced by changed ones."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from fairseq_ext.augment.change import Change
from fairseq_ext.augment.changed_rows import ChangedEntry, ChangedRows, changed_entry
from fairseq_ext.augment.drawing import Augmentation, Tally, by_file
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.splicing import spliced
from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.sources.text import RawText, TextDataset
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.corpus.zip import Zip
from fairseq_ext.formats.texts import Text
from fairseq_ext.samples.rows import Samples, as_rows, token_column


class AugmentedDataset(RowWise):
    """Text in which ``changes`` have rewritten some rows, before the tokenizer.

    The rows are drawn ``variants`` times, and epochs take turns through the draws. The
    changed rows are tokenised once, into the cache, so their lengths are exact. Slice,
    filter and map afterwards.

    Args:
        dataset: A ``TextDataset``, whose one field is then called ``source``; or a
            ``ZipDataset`` of them by name, which may have other fields too.
        changes: Those of :mod:`fairseq_ext.augment`. Each draws its own rows.
        languages: The language of each field, for the case of Turkish and Greek.
        workers: How many cores tokenise; all by default. It never changes the rows.

    Attributes:
        tallies: Each change's name, and the rows that it altered in all variants.

    Example:
        >>> AugmentedDataset(pairs, [UpperCase(0.05), Typos(0.1)])  # doctest: +SKIP
    """

    def __init__(
        self,
        dataset: DatasetView,
        changes: Sequence[Change],
        *,
        variants: int = 4,
        seed: int = 1,
        languages: Mapping[str, str] | None = None,
        workers: int | None = None,
    ) -> None:
        raw = _raw_texts(dataset)
        super().__init__(dataset)
        augmentation = Augmentation(
            changes, variants=variants, seed=seed, languages=languages
        )
        self.variants = augmentation.variants
        fields = {"source" if name == BARE else name: raw[name] for name in raw}
        entries = _entries(fields, augmentation, workers) if changes else []
        self._changed = {
            name: ChangedRows(entries, number, self.variants)
            for number, name in enumerate(raw if entries else ())
        }
        self.tallies = [(change.name, Tally()) for change in augmentation.changes]
        for entry in entries:
            for (_, tally), more in zip(self.tallies, entry.tallies, strict=True):
                tally.add(more)
        varies = self.variants > 1 and bool(entries)
        self.own_traits = Traits(samples_vary=varies, lengths_vary=varies)

    def _variant(self, epoch: int) -> int:
        return (epoch - 1) % self.variants

    def rewrite(self, samples: Samples, indices: np.ndarray, epoch: int) -> Samples:
        table = as_rows(samples)
        for field, changed in self._changed.items():
            places, rows = changed.find(indices, self._variant(epoch))
            if len(places):
                clean, new = token_column(table, field), changed.tokens.read(rows)
                table = table.replace(field, spliced(clean, places, new))
        return table

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        clean = self.inner.lengths(indices, epoch)
        return self._longest(clean, indices, [self._variant(epoch)])

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        clean = self.inner.max_lengths(indices)
        return self._longest(clean, indices, range(self.variants))

    def _longest(
        self, clean: Lengths, indices: np.ndarray, variants: Sequence[int]
    ) -> Lengths:
        """Return each row's greatest length in these variants."""
        longest = dict(clean)
        for field, changed in self._changed.items():
            longest[field] = np.zeros(len(indices), np.int32)
            for variant in variants:
                places, rows = changed.find(indices, variant)
                lengths = clean[field].astype(np.int32)
                lengths[places] = changed.tokens.lengths(rows)
                np.maximum(longest[field], lengths, out=longest[field])
        return longest

    def checksum(self, epoch: int) -> str:
        own = (changed.tokens.checksum for changed in self._changed.values())
        return f"{key_of(self.inner.checksum(epoch), self.variants, *own):x}"


def _entries(
    fields: Mapping[str, RawText], augmentation: Augmentation, workers: int | None
) -> list[ChangedEntry]:
    # These copies share their word memos between files, and are dropped afterwards.
    encoders = {name: copy.copy(raw.encoder) for name, raw in fields.items()}

    def entry(files: dict[str, Text]) -> ChangedEntry:
        chosen = {
            name: encoders[name].for_text(text, fields[name].texts.split_lines)
            for name, text in files.items()
        }
        return changed_entry(files, chosen, augmentation, workers)

    texts = {name: raw.texts.parts for name, raw in fields.items()}
    return shared_map(entry, by_file(texts))


def _raw_texts(dataset: DatasetView) -> dict[str, RawText]:
    """Return the text behind each field of tokens that comes straight from text."""
    view = _unwrapped(dataset)
    parts = {BARE: view}
    if isinstance(view, Zip) and not view.as_tuples:
        parts = dict(zip(view.fields, map(_unwrapped, view.children), strict=True))
    found = {}
    for name, part in parts.items():
        if isinstance(part, TextDataset) and part.raw and not part.raw.encoder.discards:
            found[name] = part.raw
        elif any(isinstance(below, TextDataset) for below in part.descendants()):
            found.clear()
            break
    if not found or len({len(parts[name]) for name in found}) > 1:
        raise ValueError(
            "augmenting needs a TextDataset, or a ZipDataset of them by name, with all "
            "of its rows. Slice, filter, map and mix afterwards; and in place of "
            "overlong='discard', filter by max_length"
        )
    return found


def _unwrapped(view: DatasetView) -> DatasetView:
    """Look through the wrappers that leave every row as it is."""
    while isinstance(view, RowWise) and not isinstance(view, TextDataset):
        kind = type(view)
        if kind.rewrite is not RowWise.rewrite or kind.fetch is not RowWise.fetch:
            break
        view = view.inner
    return view
