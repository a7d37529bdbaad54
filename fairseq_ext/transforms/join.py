"""Joining a row with the rows that follow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.draws import row_noise, running_sums, threshold_of
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.core.rules import count
from fairseq_ext.core.splicing import spliced
from fairseq_ext.corpus.contract import LengthTest
from fairseq_ext.corpus.steps import Step, Transform
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.tokenizers.seams import Seam

MAX_JOINED_ROWS = 64
#: Joins that are made at a time to find their lengths.
_MEASURED_JOINS = 4096


class Join(Transform):
    """Gives a share ``p`` of the rows the next rows of their corpus too, in each field.

    A join never takes a row that a slice or a filter has removed, before it or after
    it. It takes fewer rows at the end of a corpus, and where more would pass a length
    limit or be truncated. The rows that it takes are still used on their own as well.

    Args:
        rows: The least and the most rows in a join, counting the first; or one number.
        eos: The id that ends every row, of which a join keeps only the last. None
            joins the rows as they are.
        seams: For each field, what puts the right space between two of its rows.
    """

    has_random_lengths = joins_rows = True

    def __init__(
        self,
        p: float,
        rows: int | Sequence[int] = (2, 4),
        *,
        eos: int | None = 2,
        seed: int = 1,
        seams: Mapping[str, Seam] | None = None,
    ) -> None:
        given = rows if isinstance(rows, Sequence) else [rows]
        bounds = [count(bound, "rows", least=2) for bound in given]
        if len(bounds) not in (1, 2) or not bounds[0] <= bounds[-1] <= MAX_JOINED_ROWS:
            raise ValueError(
                f"rows must be [least, most], from 2 to {MAX_JOINED_ROWS}, not {rows}"
            )
        self.least, self.most = bounds[0], bounds[-1]
        self._threshold, self.eos, self.seed = threshold_of(p, "p"), eos, seed
        self.seams = {f: seam for f, seam in (seams or {}).items() if seam.is_needed}

    def most_added(self, lengths: Lengths) -> Lengths:
        """Return the most tokens that rows of these lengths bring as followers."""
        growth = {field: seam.most_growth for field, seam in self.seams.items()}
        return {field: lengths[field] + growth.get(field, 0) for field in lengths}

    def step(self, before: DatasetView, depth: int, salt: int) -> Step:
        return _Joining(self, before, depth, salt)

    def check_corpus(self, corpus: DatasetView) -> None:
        if corpus.traits.unsized or corpus.traits.rows_vary:
            raise ValueError(
                "join needs a corpus whose rows stay the same, not a stream or one "
                "that is new in each epoch. Put the join on the other corpora"
            )
        is_ready = corpus.supports_fetch_outside_dataloader
        if len(corpus) and is_ready and not corpus.supports_prefetch:
            first = as_rows(corpus.fetch(np.zeros(1, np.int64), 1))
            for field in _token_fields(first):
                self.tokens(first, field)

    def followers(self, rows: np.ndarray, key: int) -> np.ndarray:
        """Draw how many further rows each row should get: 0 for most."""
        counts = np.zeros(len(rows), np.int64)
        chosen = np.flatnonzero(row_noise(key, rows) < self._threshold)
        extra = row_noise(key_of(key, "rows"), rows[chosen])
        counts[chosen] = self.least - 1 + extra % (self.most - self.least + 1)
        return counts

    def tokens(self, table: Rows, field: str) -> Ragged:
        """Return a field's tokens, having checked that its rows can be joined."""
        try:
            tokens = token_column(table, field)
        except ValueError as error:
            raise ValueError(f"join works on rows of tokens alone: {error}") from None
        if self.eos is not None and not tokens.ends_with(self.eos).all():
            raise ValueError(
                f"join needs rows that end in end-of-sentence, but a row of {field!r} "
                "does not. Put the join before the map that changes its end; or, for "
                "rows that have none, pass eos=None"
            )
        return tokens


class _Joining(Step):
    """A ``Join`` of one corpus, which is told of the filters and limits after it."""

    transform: Join
    #: The rows that may follow another, ascending. None is all of them.
    _kept: StoredArray | None = None
    _limits: tuple[Portable, ...] = ()

    def moved(self, before: DatasetView, depth: int, number: int = 0) -> Step:
        other = cast(_Joining, super().moved(before, depth, number))
        other._limits = self._limits
        if self._kept is not None and len(before) == len(self.before):
            other._kept = self._kept
        return other

    def restrict(self, is_kept: np.ndarray | None, test: LengthTest | None) -> None:
        if is_kept is not None:
            rows = np.flatnonzero(is_kept)
            if self._kept is not None:
                rows = self._kept.array[is_kept[self._kept.array]]
            self._kept = StoredArray(rows)
        if test is not None:
            self._limits += (Portable(test),)

    def _following(self, indices: np.ndarray, wanted: np.ndarray) -> Ragged:
        """Return the rows that follow each index: as many as wanted, if they fit."""
        kept = None if self._kept is None else self._kept.array
        # Where each index's first follower is among the kept rows.
        firsts = indices + 1 if kept is None else kept.searchsorted(indices, "right")
        counts = np.minimum(wanted, len(self.before if kept is None else kept) - firsts)
        if kept is not None and len(kept):
            # A removed row joins nothing, so that its own tokens count as dropped.
            counts[kept.take(firsts - 1) != indices] = 0
        places = ranges(firsts, counts)
        following = Ragged(places if kept is None else kept[places], counts)
        is_barred = self._barred(indices, following)
        if not is_barred.any():
            return following
        # A join ends at its first barred row.
        return following.keep(running_sums(is_barred, counts) == 0)

    def _barred(self, indices: np.ndarray, following: Ragged) -> np.ndarray:
        """Mark the followers that are of another corpus, or would pass a limit."""
        before, counts = self.before, following.lengths
        leaders, followers = indices.repeat(counts), following.flat()
        is_barred = np.zeros(len(followers), bool)
        if before.mixed and len(followers):  # A slice of a mix is joined as a whole.
            is_barred |= before.corpus_of(leaders, 1) != before.corpus_of(followers, 1)
        if self._limits and len(followers):
            own = before.max_lengths(leaders)
            added = self.transform.most_added(before.max_lengths(followers))
            totals = {
                field: own[field] + running_sums(added[field] - self._overlap, counts)
                for field in own
            }
            for test in self._limits:
                if (marks := test.value(totals)) is not None:
                    is_barred |= marks
        return is_barred

    @property
    def _overlap(self) -> int:
        """The tokens that are lost where two rows meet."""
        return 0 if self.transform.eos is None else 1

    def _drawn(self, indices: np.ndarray, uses: Uses) -> Ragged:
        wanted = self.transform.followers(*self.noise(indices, uses))
        return self._following(indices, wanted)

    def _summed(self, own: Lengths, added: Lengths, following: Ragged) -> Lengths:
        bounds = offsets_of(following.lengths)
        return {
            field: own[field]
            + np.diff(offsets_of(added[field] - self._overlap)[bounds])
            for field in own
        }

    def lengths(self, indices: np.ndarray, uses: Uses) -> Lengths:
        own = self.before.lengths_of_uses(indices, uses)
        following = self._drawn(indices, uses)
        if not following.lengths.any():
            return own
        if not self.transform.seams:
            theirs = uses.take(np.arange(len(indices)).repeat(following.lengths))
            added = self.before.lengths_of_uses(following.flat(), theirs)
            return self._summed(own, added, following)
        # A seam depends on the tokens beside it, so the joins are made and measured.
        places = np.flatnonzero(following.lengths)
        lengths = {field: column.astype(np.int64) for field, column in own.items()}
        for part in np.array_split(places, 1 + len(places) // _MEASURED_JOINS):
            joins = self._joins(indices[part], following.take(part), uses.take(part))
            for field, tokens in joins.items():
                lengths[field][part] = tokens.lengths
        return lengths

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        most = np.full(len(indices), self.transform.most - 1)
        following = self._following(indices, most)
        own = self.before.max_lengths(indices)
        if not following.lengths.any():
            return own
        added = self.transform.most_added(self.before.max_lengths(following.flat()))
        return self._summed(own, added, following)

    def needs(self, indices: np.ndarray) -> np.ndarray:
        most = np.full(len(indices), self.transform.most - 1)
        return np.concatenate([indices, self._following(indices, most).flat()])

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        following = self._drawn(indices, uses)
        members = self.before.places(*_members(indices, following, uses))
        return members.grouped(following.lengths + 1)

    def apply(self, samples: Samples, indices: np.ndarray, uses: Uses) -> Samples:
        following = self._drawn(indices, uses)
        places = np.flatnonzero(following.lengths)
        if not len(places):
            return samples
        table = as_rows(samples)
        joins = self._joins(indices[places], following.take(places), uses.take(places))
        for field, tokens in joins.items():
            alone = token_column(table, field)
            table = table.replace(field, spliced(alone, places, tokens))
        return table

    def _joins(
        self, firsts: np.ndarray, following: Ragged, uses: Uses
    ) -> dict[str, Ragged]:
        """Return the tokens, in each field, of rows joined with their followers."""
        rows, theirs = _members(firsts, following, uses)
        counts = following.lengths
        members = as_rows(self.before.fetch_uses(rows, theirs))
        bounds = offsets_of(counts + 1)
        lost = np.full(len(rows), self._overlap)
        lost[bounds[1:] - 1] = 0
        joins = {}
        for field in _token_fields(members):
            parts = self.transform.tokens(members, field)
            parts = Ragged(parts.data, parts.lengths - lost, parts.starts)
            if seam := self.transform.seams.get(field):
                parts = seam.mended(parts, counts + 1)
            lengths = np.diff(offsets_of(parts.lengths)[bounds])
            joins[field] = Ragged(parts.flat(), lengths)
        return joins


def _members(
    firsts: np.ndarray, following: Ragged, uses: Uses
) -> tuple[np.ndarray, Uses]:
    """Return the rows of some joins, each before its followers, and their uses."""
    counts = following.lengths
    rows = np.insert(following.flat(), offsets_of(counts)[:-1], firsts)
    return rows, uses.take(np.arange(len(firsts)).repeat(counts + 1))


def _token_fields(table: Rows) -> list[str]:
    return [field for field in table.columns if field != "id"]
