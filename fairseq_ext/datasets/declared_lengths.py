"""A map's ``lengths`` option: predicting the lengths, and checking the prediction."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths, longest
from fairseq_ext.corpus.steps import Step, Transform
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Samples
from fairseq_ext.samples.trees import measure

_KINDS = ("same", "at_most", "measure")


class DeclaredLengths(Transform):
    """A transform whose effect on lengths is declared, and checked on every fetch."""

    def __init__(
        self, name: str, declared: str | Callable[..., Any], column: str | int | None
    ) -> None:
        """``column`` is the one that the map writes, or None for the whole sample."""
        if not callable(declared) and declared not in _KINDS:
            raise ValueError(
                f"lengths must be one of {', '.join(map(repr, _KINDS))} or a function, "
                f"not {declared!r}"
            )
        self.name, self._column = name, None if column is None else str(column)
        self._kind = "a function" if callable(declared) else declared
        self._function = Portable(declared if callable(declared) else None)
        self.changes_lengths = self._kind not in ("same", "at_most")
        self.is_measured = self._kind == "measure"

    def max_lengths(self, lengths: Lengths) -> Lengths:
        function = self._function.value
        if function is None:
            return lengths
        rows = len(longest(lengths))
        given = {field: column.astype(np.int64) for field, column in lengths.items()}
        result: Any = None
        # The function is written either for the dict of fields, or for one array.
        with contextlib.suppress(TypeError, AttributeError):
            result = function(dict(given))
        if not isinstance(result, Mapping):
            column, fields = self._column, list(given)
            if column is not None and (column in given or len(given) > 1):
                fields = [column]
            is_array = np.ndim(result) == 1 and np.asarray(result).dtype != object
            result = {
                field: result
                if is_array
                else function(given.get(field, longest(given)))
                for field in fields
            }
        changed = {
            field: np.broadcast_to(np.asarray(values).astype(np.int64), rows)
            for field, values in result.items()
        }
        return {**given, **changed}

    def check(
        self, step: Step, before: Samples, after: Samples, rows: np.ndarray, uses: Uses
    ) -> None:
        found, is_exact = measure(after), self._kind != "at_most"
        if self.changes_lengths:
            expected = step.lengths(rows, uses)
            if not self.is_measured:
                # After an "at_most" map, the function was given upper bounds, so its
                # result is only an upper bound too.
                planned = longest(step.before.lengths_of_uses(rows, uses))
                is_exact = np.array_equal(planned, longest(measure(before)))
        else:
            expected = measure(before)
        if len(found) == len(expected) == 1:  # The map may have renamed the one field.
            expected = dict(zip(found, expected.values(), strict=True))
        for field, true in found.items():
            bound = expected.get(field, longest(expected))
            wrong = true != bound if is_exact and field in expected else true > bound
            for row in np.flatnonzero(wrong):
                fix = (
                    "It must give the same result each time: draw noise from "
                    "rng, with seed"
                    if self.is_measured
                    else "Declare lengths='measure', a function of the lengths, or "
                    "'at_most' if rows only shrink"
                )
                raise ValueError(
                    f"map {self.name} gave {field!r} a length of {true[row]} in "
                    f"{step.before.locate(int(rows[row]), uses.epoch)}, but batches "
                    f"were planned for {bound[row]} (lengths: {self._kind}). {fix}"
                )
