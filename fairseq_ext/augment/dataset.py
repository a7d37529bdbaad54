"""Text datasets with some rows replaced by changed ones."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from fairseq_ext.augment.change import Change
from fairseq_ext.augment.changed_rows import ChangedEntry, ChangedRows, changed_entry
from fairseq_ext.augment.drawing import Augmentation, Files, Tally, by_file
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.splicing import spliced
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.sources.raw_text import RawText
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.samples.rows import Samples, as_rows, token_column


class AugmentedDataset(Composed):
    """Text in which ``changes`` have rewritten some rows, before the tokenizer.

    The rows are drawn ``variants`` times, and a row's uses take turns through the
    draws. The changed rows are tokenised once, into the cache, so their lengths are
    exact. Slice, filter and map afterwards.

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
        augmentation = Augmentation(
            changes, variants=variants, seed=seed, languages=languages
        )
        source = _Changed(as_corpus(dataset), augmentation, workers)
        super().__init__(Corpus(source))
        self.variants, self.tallies = source.variants, source.tallies


class _Changed(SameRows):
    """Reads a row from the changed ones, if its variant has it, or else as it was."""

    def __init__(
        self, clean: Corpus, augmentation: Augmentation, workers: int | None
    ) -> None:
        super().__init__(clean)
        raw, self.variants = _raw_texts(clean), augmentation.variants
        fields = {"source" if name == BARE else name: raw[name] for name in raw}
        entries = (
            _entries(fields, augmentation, workers) if augmentation.changes else []
        )
        self._changed = {
            name: ChangedRows(entries, number, self.variants)
            for number, name in enumerate(raw if entries else ())
        }
        self.tallies = [(change.name, Tally()) for change in augmentation.changes]
        for entry in entries:
            for (_, tally), more in zip(self.tallies, entry.tallies, strict=True):
                tally.add(more)
        varies = self.variants > 1 and bool(entries)
        self.own_traits = Traits(
            samples_vary=varies, lengths_vary=varies, varies_by_use=varies
        )

    @cached_property
    def variant_count(self) -> int:
        return math.lcm(self.variants, self.inner.variant_count)

    @property
    def text_changes(self) -> list[tuple[str, float, dict[str, str], dict[str, str]]]:
        """Each change's name, its share of the rows, and one row before and after."""
        draws = len(self) * self.variants
        return [(name, t.rows / draws, t.before, t.after) for name, t in self.tallies]

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        table = as_rows(self.inner.fetch_uses(indices, uses))
        for field, changed in self._changed.items():
            places, rows = changed.find(indices, uses.variants(self.variants))
            if len(places):
                clean, new = token_column(table, field), changed.tokens.read(rows)
                table = table.replace(field, spliced(clean, places, new))
        return table

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        clean = self.inner.lengths_of_uses(indices, uses)
        return self._longest(clean, indices, [uses.variants(self.variants)])

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        clean = self.inner.max_lengths(indices)
        return self._longest(clean, indices, range(self.variants))

    def _longest(
        self, clean: Lengths, indices: np.ndarray, variants: Sequence[np.ndarray | int]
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
        clean = self.inner.checksum(epoch)
        if BARE not in self._changed:  # Saved positions hash a zip once more.
            clean = f"{key_of(clean):x}"
        return f"{key_of(clean, self.variants, *own):x}"


def _entries(
    fields: Mapping[str, RawText], augmentation: Augmentation, workers: int | None
) -> list[ChangedEntry]:
    # These copies share their word memos between files, and are dropped afterwards.
    encoders = {name: copy.copy(raw.encoder) for name, raw in fields.items()}

    def entry(files: Files) -> ChangedEntry:
        chosen = {
            name: encoders[name].for_text(text, fields[name].texts.split_lines)
            for name, text in files.items()
        }
        return changed_entry(files, chosen, augmentation, workers)

    texts = {name: raw.texts.parts for name, raw in fields.items()}
    return shared_map(entry, by_file(texts))


def _raw_texts(dataset: DatasetView) -> dict[str, RawText]:
    """Return the text behind each field of tokens that comes straight from text."""
    texts = dataset.raw_texts()
    found = {name: raw for name, raw in texts.items() if raw is not None}
    discards = any(raw.encoder.discards for raw in found.values())
    if discards or not found or len(found) < len(texts):
        raise ValueError(
            "augmenting needs a TextDataset, or a ZipDataset of them by name, with all "
            "of its rows. Slice, filter, map and mix afterwards; and in place of "
            "overlong='discard', filter by max_length"
        )
    return found
