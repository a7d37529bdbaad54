"""Maps: a transform, and the step that applies it to one corpus."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from fairseq_ext.cache.fingerprint import function_key, joint_key
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.contract import LengthTest
from fairseq_ext.corpus.measured import MeasuredLengths, measured
from fairseq_ext.corpus.traits import Traits, comes_from
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.origin import Places
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Samples


class Transform:
    """A change to a batch of rows, which also says what it does to their lengths."""

    #: What the recipe calls it. ``preview`` shows the transforms that have a name.
    name: str | None = None
    #: With a seed, the result is new in each use of a row.
    seed: int | None = None
    changes_lengths = True
    #: A user's code is called for one batch at a time; array code for many at once.
    runs_user_code = False
    #: Whether lengths can only be known by running it on every row.
    is_measured = False
    #: Whether the noise changes lengths, so that they may fall short of max_lengths.
    has_random_lengths = False
    #: Whether it reads a row's neighbours too.
    joins_rows = False
    #: Whether it exchanges the source and the target.
    swaps_sides = False
    #: Marks the rows that it would cut short. A join stops before it makes such a row.
    would_cut: LengthTest | None = None
    #: The function that is to make the batches, if that is what the transform sets.
    collator: Collator | None = None
    #: Whether it gives each sample its index as ``id``.
    adds_ids = False
    #: The corpus's own budget for a batch, if that is what the transform sets.
    max_tokens: int | None = None

    def step(self, before: DatasetView, depth: int, salt: int) -> Step:
        return Step(self, before, depth, salt)

    def code_key(self) -> str | None:
        """Return a cache key for all that it does to samples, if there is one."""
        if not comes_from(type(self), "fairseq_ext.transforms"):
            return None
        return function_key((type(self).__name__, vars(self)))

    def files(self) -> list[Path]:
        """Return the user's files that its results depend on."""
        return []

    def check_corpus(self, corpus: DatasetView) -> None:
        """Raise now, and not in some batch, if a corpus's rows cannot be joined."""

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        """Return new samples. Noise must follow from ``key`` and each row's number."""
        raise NotImplementedError

    def max_lengths(self, lengths: Lengths) -> Lengths:
        """Return the lengths afterwards; the greatest possible, if they are random."""
        return lengths

    def lengths(
        self, before: Lengths, mapped: Callable[[np.ndarray], Samples]
    ) -> Lengths:
        """Return the exact lengths. ``mapped`` gives the new samples at some places."""
        return self.max_lengths(before)

    def check(
        self, step: Step, before: Samples, after: Samples, rows: np.ndarray, uses: Uses
    ) -> None:
        """Raise if the lengths are not those that batches were planned with."""


class Step:
    """A transform of one corpus. Its methods take rows as ``before`` numbers them.

    Args:
        before: The corpus as it was when the step was added. Its numbers key the
            noise, so a later filter changes no row's.
        depth: How many times the corpus had narrowed its rows by then.
        salt: Gives the corpus other noise than others that have the transform.
    """

    def __init__(
        self, transform: Transform, before: DatasetView, depth: int, salt: int
    ) -> None:
        self.transform, self.before = transform, before
        self.depth, self.salt = depth, salt
        self._measured, self._is_planned = MeasuredLengths(), False
        below, is_noisy = before.traits, transform.seed is not None
        follows_tokens = transform.is_measured or transform.has_random_lengths
        #: The traits of the corpus after this step.
        self.traits = below._replace(
            own_ids=below.own_ids and not transform.adds_ids
        ) | Traits(
            samples_vary=is_noisy,
            varies_by_use=is_noisy,
            lengths_vary=follows_tokens and (is_noisy or below.samples_vary),
            has_joins=transform.joins_rows,
            runs_user_code=transform.runs_user_code,
        )

    def moved(self, before: DatasetView, depth: int, number: int = 0) -> Step:
        """Return this step for other rows; with ``number``, for a mix's n-th corpus."""
        salt = key_of(self.salt, number) if number else self.salt
        return self.transform.step(before, depth, salt)

    def restrict(self, is_kept: np.ndarray | None, test: LengthTest | None) -> None:
        """If it is a join, make it take only kept rows, and pass ``test``."""

    def noise(self, rows: np.ndarray, uses: Uses) -> tuple[np.ndarray, int]:
        """Return the numbers and the key from which the rows' noise follows."""
        seed = self.transform.seed
        if seed is None:
            return rows, 0
        if not self.traits.unsized:
            rows = uses.numbered(rows, len(self.before))
        return rows, key_of(seed, self.salt, uses.epoch)

    def apply(self, samples: Samples, rows: np.ndarray, uses: Uses) -> Samples:
        after = self.transform.apply(samples, *self.noise(rows, uses))
        if self._is_planned and len(rows):
            self.transform.check(self, samples, after, rows, uses)
        return after

    def needs(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of ``before`` that it may read for these."""
        return rows

    def places(self, rows: np.ndarray, uses: Uses) -> Places:
        """Return the lines that these uses of some rows are made of."""
        return self.before.places(rows, uses)

    def _unchecked(self, rows: np.ndarray, uses: Uses) -> Samples:
        samples = self.before.fetch_uses(rows, uses)
        return self.transform.apply(samples, *self.noise(rows, uses))

    def lengths(self, rows: np.ndarray, uses: Uses) -> Lengths:
        self._is_planned = True

        def mapped(places: np.ndarray) -> Samples:
            return self._unchecked(rows[places], uses.take(places))

        if not self.transform.is_measured:
            before = self.before.lengths_of_uses(rows, uses)
            return self.transform.lengths(before, mapped)
        if self.traits.varies_by_use and not uses.are_usual:
            return measured(mapped, len(rows))
        usual = Uses(uses.epoch if self.traits.samples_vary else 1)
        read, size = partial(self._unchecked, uses=usual), len(self.before)
        return self._measured.take(rows, usual.epoch, read, size, self._lengths_key)

    def _lengths_key(self) -> str | None:
        if self.traits.samples_vary or (code := self.transform.code_key()) is None:
            return None
        return joint_key("lengths", code, self.before.samples_key())

    def max_lengths(self, rows: np.ndarray) -> Lengths:
        if self.transform.is_measured:
            return self.lengths(rows, Uses(1))
        self._is_planned = True
        return self.transform.max_lengths(self.before.max_lengths(rows))
