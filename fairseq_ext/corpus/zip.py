"""The sources whose rows have a field from each of several corpora."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from fairseq_ext.cache.fingerprint import joint_key
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.lengths import BARE, NO_TENSOR, Lengths
from fairseq_ext.corpus.contract import Drop, LengthTest
from fairseq_ext.corpus.lineage import NO_ROWS, Lineage
from fairseq_ext.corpus.routed import Parts, Routed
from fairseq_ext.corpus.sources.raw_text import RawText
from fairseq_ext.corpus.streaming import Stream
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView, Ticket
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.rows import Rows, Samples

_Value = TypeVar("_Value")


class _Fields(DatasetView):
    """What ``Zip`` and ``StreamZip`` share: joining the fields' samples."""

    def __init__(self, fields: Mapping[str, DatasetView], as_tuples: bool) -> None:
        self.fields, self.children = list(fields), tuple(fields.values())
        self._as_tuples = as_tuples

    def _joined(self, parts: list[Samples]) -> Samples:
        if self._as_tuples:
            return list(zip(*parts, strict=True))
        columns = (
            p.columns[BARE] if isinstance(p, Rows) and p.bare else list(p)
            for p in parts
        )
        return Rows(dict(zip(self.fields, columns, strict=True)))

    def _named(self, parts: Sequence[Mapping[str, _Value]]) -> dict[str, _Value]:
        """Merge what each field has by name, under names such as ``a.b``."""
        return {
            name if field == BARE else f"{name}.{field}": value
            for name, part in zip(self.fields, parts, strict=True)
            for field, value in part.items()
            if field != NO_TENSOR
        }

    @cached_property
    def padding(self) -> dict[str, int]:
        return self._named([field.padding for field in self.children])

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return self.children[0].places(indices, uses)

    def locate(self, index: int, epoch: int) -> str:
        return " and ".join(
            dict.fromkeys(f.locate(index, epoch) for f in self.children)
        )


class Zip(_Fields, Routed):
    """Fields of known size, joined row by row.

    A row's corpus is the one that it has in the first field that is a mix.
    """

    own_traits = Routed.own_traits
    collator = None
    needs = DatasetView.needs  # A fetch reads every field, not only the first mix.

    def with_children(self, children: Sequence[DatasetView]) -> Zip:
        return Zip(dict(zip(self.fields, children, strict=True)), self._as_tuples)

    def __len__(self) -> int:
        return min(map(len, self.children))

    @cached_property
    def _lead(self) -> int:
        return next((n for n, field in enumerate(self.children) if field.mixed), 0)

    def parts(self, indices: np.ndarray, epoch: int) -> Parts:
        return [(self._lead, indices)], None

    @cached_property
    def mixed(self) -> dict[str, DatasetView]:
        return self.children[self._lead].mixed

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Samples:
        return self._joined([f.fetch_uses(indices, uses) for f in self.children])

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        parts = [field.lengths_of_uses(indices, uses) for field in self.children]
        return self._named(parts) or parts[0]

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        parts = [field.max_lengths(indices) for field in self.children]
        return self._named(parts) or parts[0]

    def token_files(self) -> dict[str, TokenFiles] | None:
        each = [field.token_files() or {} for field in self.children]
        is_plain = all(list(files) == [BARE] for files in each) and not self._as_tuples
        return self._named(each) if is_plain and self.fields != [BARE] else None

    def samples_key(self) -> str | None:
        keys = (field.samples_key() for field in self.children)
        return joint_key(["zip", repr(self.fields), self._as_tuples], *keys)

    def raw_texts(self) -> Mapping[str, RawText | None]:
        each = [field.raw_texts() for field in self.children]
        texts = self._named(each)
        is_flat = set(texts) <= set(self.fields) and not self._as_tuples
        is_whole = (
            len({len(f) for f, own in zip(self.children, each, strict=True) if own}) < 2
        )
        return texts if is_flat and is_whole else dict.fromkeys(texts)

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        """Return one field's drops, since a dropped row is lost from every field.

        It is the field that lost the most rows. In a tie it is the target, whose
        tokens ``ntokens`` counts.
        """

        def rank(at: int) -> tuple[int, bool, bool]:
            rows = sum(drop.rows for drop in self.children[at].drops(epoch))
            return (
                rows,
                self.children[at].mixed.keys() == self.mixed.keys(),
                self.fields[at] == "target",
            )

        field = self.children[max(range(len(self.fields)), key=rank)]
        if field.mixed.keys() == self.mixed.keys():
            return field.corpus_drops(epoch)
        return [(0, drop) for _, drop in field.corpus_drops(epoch)]

    def lineage(self, to_sources: bool) -> Lineage:  # type: ignore[override]
        """The fields are aligned, so the most filtered one stands for all."""
        if not (to_sources or self.filters_applied()):
            return Lineage.whole(len(self))
        field = max(self.children, key=lambda field: len(field.filters_applied()))
        return field.lineage(to_sources).picked(np.arange(len(self)), NO_ROWS)

    def restricting_joins(
        self, is_kept: np.ndarray | None, is_too_long: LengthTest | None
    ) -> DatasetView:
        # One field's lengths must not end its joins, as all fields have to join alike.
        is_alone = len(self.fields) == 1
        return super().restricting_joins(is_kept, is_too_long if is_alone else None)

    def get_batch_shapes(self) -> None:
        return None


class StreamZip(_Fields, Stream):
    """Fields of which at least one is a stream. A ticket holds one from each field."""

    def __init__(
        self, fields: Mapping[str, DatasetView], as_tuples: bool, shortest: bool
    ) -> None:
        super().__init__(fields, as_tuples)
        self._shortest, self.mixed = shortest, {}

    def tickets(self, epoch: int) -> Iterator[Ticket]:
        rows = itertools.zip_longest(*(field.tickets(epoch) for field in self.children))
        for position, tickets in enumerate(rows):
            ended = [ticket is None for ticket in tickets]
            if any(ended) and self._shortest:
                return
            if any(ended):
                raise ValueError(
                    f"field {self.fields[ended.index(True)]!r} ended after "
                    f"{position:,} rows, but {self.fields[ended.index(False)]!r} goes "
                    "on, so the rows may be misaligned. If that is meant, pass "
                    "shortest=True"
                )
            yield position, tickets

    def fetch_tickets(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        return self._joined(
            [
                field.fetch_tickets([ticket[1][number] for ticket in tickets], epoch)
                for number, field in enumerate(self.children)
            ]
        )
