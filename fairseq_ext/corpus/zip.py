"""Joining datasets row by row."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import BARE, NO_TENSOR, Lengths
from fairseq_ext.core.rules import flag
from fairseq_ext.corpus.alignment import (
    Fields,
    aligned,
    lost_the_same_rows,
    reasons_of,
)
from fairseq_ext.corpus.contract import Drop, Value, derived
from fairseq_ext.corpus.foreign.adapter import inner_view
from fairseq_ext.corpus.routed import Wrapper
from fairseq_ext.corpus.streaming import Stream, Ticket, finish, pull
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.select.selection import Selection, unfiltered
from fairseq_ext.samples.rows import Rows, Samples


class _Fields(DatasetView):
    """What ``Zip`` and ``_StreamZip`` share: joining the fields' samples."""

    fields: list[str]
    as_tuples: bool

    def _joined(self, parts: list[Samples]) -> Samples:
        if self.as_tuples:
            return list(zip(*parts, strict=True))
        columns = (
            p.columns[BARE] if isinstance(p, Rows) and p.bare else list(p)
            for p in parts
        )
        return Rows(dict(zip(self.fields, columns, strict=True)))

    def _named(self, parts: list[dict[str, Value]]) -> dict[str, Value]:
        """Merge the fields' lengths or padding ids, under names such as ``a.b``."""
        return {
            name if field == BARE else f"{name}.{field}": value
            for name, part in zip(self.fields, parts, strict=True)
            for field, value in part.items()
            if field != NO_TENSOR
        }

    @derived
    def padding(self) -> dict[str, int]:
        return self._named([field.padding for field in self.children])

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return self._joined([field.fetch(indices, epoch) for field in self.children])

    def locate(self, index: int, epoch: int) -> str:
        return " and ".join(
            dict.fromkeys(f.locate(index, epoch) for f in self.children)
        )


class Zip(_Fields, Wrapper):
    """Fields of known size, joined row by row.

    A row's corpus is the one that it has in the first field that is a mix.
    """

    own_traits = Wrapper.own_traits
    commutes = False
    drop_reason = None
    collator = None
    names = ()  # Its children are fields, not corpora.
    with_children = Wrapper.copy_with
    needs = DatasetView.needs  # A fetch reads every field, not only the routed one.

    def __init__(self, fields: Fields, as_tuples: bool) -> None:
        self.fields, self.as_tuples = list(fields), as_tuples
        self._adopt(list(fields.values()))
        self._lead = next((n for n, f in enumerate(self.children) if f.mixed), 0)

    def __len__(self) -> int:
        return min(map(len, self.children))

    def route(self, indices: np.ndarray, epoch: int) -> tuple[int, np.ndarray]:
        return self._lead, indices

    @derived
    def mixed(self) -> dict[str, DatasetView]:
        return self.children[self._lead].mixed

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        parts = [field.lengths(indices, epoch) for field in self.children]
        return self._named(parts) or parts[0]

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        parts = [field.max_lengths(indices) for field in self.children]
        return self._named(parts) or parts[0]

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

    def get_batch_shapes(self) -> None:
        return None


class _StreamZip(_Fields, Stream):
    """Fields of which at least one is a stream. A ticket holds one from each field."""

    def __init__(self, fields: Fields, as_tuples: bool, shortest: bool) -> None:
        self.fields, self.as_tuples, self._shortest = list(fields), as_tuples, shortest
        self.children, self.mixed = list(fields.values()), {}

    def pull(self, epoch: int) -> Iterator[Ticket]:
        rows = itertools.zip_longest(*(pull(field, epoch) for field in self.children))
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

    def finish(self, tickets: Sequence[Ticket], epoch: int) -> Samples:
        fields = enumerate(self.children)
        return self._joined(
            [finish(f, [t[1][n] for t in tickets], epoch) for n, f in fields]
        )


class ZipDataset(Facade):
    """Row i of each dataset, as a dict by field name (or a tuple, from a list).

    Unequal lengths are an error, unless ``shortest``. A row that a filter dropped
    from one field is dropped from all of them, so the fields stay aligned; where that
    row cannot be found, it is an error. ``align=False`` pairs the rows as they stand.

    Example:
        >>> ZipDataset({"word": ["a", "b"], "label": [0, 1]})[1]
        {'word': 'b', 'label': 1}
    """

    def __init__(
        self,
        datasets: Mapping[str, Any] | Sequence[Any],
        *,
        shortest: bool = False,
        align: bool = True,
    ) -> None:
        as_tuples = not isinstance(datasets, Mapping)
        pairs = (
            datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
        )
        fields = {str(name): inner_view(dataset) for name, dataset in pairs}
        if not fields:
            raise ValueError("a zip needs at least one dataset")
        sized = {n: f for n, f in fields.items() if not f.traits.unsized}
        if flag(align, "align"):
            _check_draws(sized)
            whole = _filtered_afterwards(fields, as_tuples) if sized == fields else None
            if whole is not None:
                super().__init__(whole)
                return
            fields = aligned(fields, shortest)
        if not flag(shortest, "shortest"):
            _check_lengths({name: fields[name] for name in sized})
        is_stream = len(sized) < len(fields)
        super().__init__(
            _StreamZip(fields, as_tuples, shortest)
            if is_stream
            else Zip(fields, as_tuples)
        )


def _filtered_afterwards(fields: Fields, as_tuples: bool) -> DatasetView | None:
    """Zip the unfiltered fields and then drop rows, if only maps wrap the filters.

    Saved positions depend on this form, in which a map's noise is keyed by each row's
    number from before the filter. Returns None if the fields do not allow it.
    """
    found = {name: unfiltered(field) for name, field in fields.items()}
    wholes = {name: whole for name, (whole, _) in found.items()}
    kept = [rows for _, rows in found.values() if rows is not None]
    if (
        not kept
        or len(set(map(len, wholes.values()))) > 1
        or not lost_the_same_rows(wholes)
    ):
        return None
    whole = Zip(wholes, as_tuples)
    dropped = np.setdiff1d(np.arange(len(whole)), reduce(np.intersect1d, kept))
    return Selection(whole, dropped, reasons_of(fields))


def _check_draws(fields: Fields) -> None:
    """Refuse fields that are separate mixes by tokens, as their quotas would differ."""
    token_mixes = {
        name: {
            p for p in field.descendants() if p.quota_tree and p.quota_tree.by_tokens
        }
        for name, field in fields.items()
    }
    names = [name for name, mixes in token_mixes.items() if mixes]
    if len(names) > 1 and len(set().union(*token_mixes.values())) > 1:
        raise ValueError(
            f"the fields {names[0]!r} and {names[1]!r} are each mixed by their own "
            "tokens, so they would draw different rows. Zip each corpus, and then mix"
        )


def _check_lengths(fields: Fields) -> None:
    if len(set(map(len, fields.values()))) > 1:
        counts = [
            f"{name!r} has {len(field):,} rows"
            + (f" (to {field.locate(len(field) - 1, 1)})" if len(field) else "")
            for name, field in fields.items()
        ]
        raise ValueError(
            f"the fields are not aligned: {', but '.join(counts)}. Each needs one row "
            "for every row of the others"
        )
