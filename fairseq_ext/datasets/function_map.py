"""Calling a user's function on samples, or on some of their columns."""

from __future__ import annotations

import copy
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any, NamedTuple, cast

import numpy as np

from fairseq_ext.cache.fingerprint import scan_key
from fairseq_ext.core.rules import count, flag
from fairseq_ext.datasets.declared_lengths import DeclaredLengths
from fairseq_ext.samples.columns import lent, packed, packed_column
from fairseq_ext.samples.portable import Portable
from fairseq_ext.samples.rows import Column, Rows, Sample, Samples
from fairseq_ext.samples.trees import rebuilt

#: The key or position of a sample's column, or several of them.
Columns = Hashable | Sequence[Hashable]


class MapOptions(NamedTuple):
    """The options of ``MappedDataset``, whose docstring explains them."""

    input_col: Columns = None
    output_col: Columns = None
    fn_args: Sequence[Any] | None = None
    fn_kwargs: Mapping[str, Any] | None = None
    nesting_level: int = 0
    lengths: str | Callable[..., Any] = "same"
    batched: bool = False
    seed: int | None = None

    def given(self) -> list[str]:
        """Return the names of those that are not at their defaults."""
        defaults = self._field_defaults
        return [name for name in defaults if getattr(self, name) != defaults[name]]


class FunctionMap(DeclaredLengths):
    """The transform behind ``MappedDataset``."""

    runs_user_code = True

    def __init__(self, fn: Callable[..., Any], options: MapOptions) -> None:
        input_col, output_col = options.input_col, options.output_col
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        self._inputs = _listed(input_col)
        inputs = self._inputs
        if inputs is not None and not 0 < len(set(inputs)) == len(inputs):
            raise ValueError(f"input_col must name columns, each once, not {input_col}")
        outputs = _listed(output_col)
        if outputs is not None and self._inputs is None:
            raise ValueError("output_col needs input_col, to say what fn is given")
        if outputs is not None and len(outputs) != 1:
            raise ValueError(f"output_col must be one column, not {output_col}")
        self._output = outputs and outputs[0]
        self._depth = count(options.nesting_level, "nesting_level", least=-1)
        self._batched, self.seed = flag(options.batched, "batched"), options.seed
        if self._batched and self._depth:
            raise ValueError("a batched map takes whole samples: remove nesting_level")
        args, kwargs = options.fn_args or (), options.fn_kwargs or {}
        self._call = Portable((fn, tuple(args), dict(kwargs)))
        written = outputs or self._inputs or [None]
        name = getattr(fn, "__name__", None) or repr(fn)
        super().__init__(name, options.lengths, written[0])

    def code_key(self) -> str | None:
        options = self._inputs, self._output, self._depth, self._batched, self.seed
        return scan_key((self._call.value, options))

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        if not len(rows):
            return []
        rngs = []
        if self.seed is not None:
            rngs = [np.random.default_rng([key, row]) for row in rows.tolist()]
        if not self._depth:
            return self._mapped(samples, rngs)
        # The items of all the samples are mapped together, and then put back.
        samples = list(samples)
        items: list[list[Any]] = [[] for _ in samples]
        for sample, own in zip(samples, items, strict=True):
            self._nested(own.append, sample, self._depth)
        rngs = [rng for rng, own in zip(rngs, items, strict=False) for _ in own]
        results = iter(self._mapped([item for own in items for item in own], rngs))
        return [self._nested(lambda _: next(results), s, self._depth) for s in samples]

    def _nested(self, change: Callable[[Any], Any], data: Any, depth: int) -> Any:
        """Apply ``change`` so many lists deep, or innermost if ``depth`` is -1."""
        if depth and isinstance(data, list):
            return [self._nested(change, item, max(depth - 1, -1)) for item in data]
        if depth > 0:
            raise IndexError(
                f"nesting_level {self._depth} of map {self.name} is deeper than the "
                f"sample's {self._depth - depth} levels of lists"
            )
        return change(data)

    def _mapped(self, samples: Samples, rngs: list[np.random.Generator]) -> Samples:
        """Map the samples. Those that came as columns leave as columns, if they can."""
        if self._inputs is None:
            with lent(samples) as copies:
                results = self._results([list(copies)], rngs)
            return packed(results) if isinstance(samples, Rows) else results
        if isinstance(samples, Rows) and not samples.bare:
            # A dict of columns is read and edited as one sample would be.
            results = self._results_of(self._arguments(samples.columns), rngs)
            return Rows(self._placed(samples.columns, packed_column(results)))
        samples = list(samples)
        columns = zip(*map(self._arguments, samples), strict=True)
        results = self._results_of(list(map(list, columns)), rngs) if samples else []
        return [self._placed(s, r) for s, r in zip(samples, results, strict=True)]

    def _results_of(
        self, columns: list[Column], rngs: list[np.random.Generator]
    ) -> list[Any]:
        """Call the function on copies of the columns that ``input_col`` names."""
        named = dict(zip(self._inputs or (), columns, strict=True))
        with lent(Rows(named)) as copies:
            return self._results(list(cast(Any, copies).columns.values()), rngs)

    def _results(
        self, arguments: list[list[Any]], rngs: list[np.random.Generator]
    ) -> list[Any]:
        """Return a result for each row, given a list for each argument."""
        fn, args, kwargs = self._call.value
        calls: Iterable[Sequence[Any]] = zip(*arguments, strict=True)
        each_rng: Sequence[Any] = rngs
        size = len(arguments[0])
        if self._batched:
            calls, each_rng = [arguments], [rngs]
        if self.seed is None:
            results = [fn(*given, *args, **kwargs) for given in calls]
        else:
            results = [
                fn(*given, *args, **{**kwargs, "rng": rng})
                for given, rng in zip(calls, each_rng, strict=True)
            ]
        if not self._batched:
            return results
        if isinstance(results[0], Mapping | str) or len(results[0]) != size:
            raise ValueError(
                f"batched map {self.name} must return one result for each of the "
                f"{size} samples, in a list. Use a filter to drop rows"
            )
        return list(results[0])

    def _arguments(self, sample: Sample) -> list[Any]:
        try:
            return [sample[column] for column in self._inputs or ()]
        except (LookupError, TypeError) as error:
            has = list(sample) if isinstance(sample, Mapping) else repr(sample)[:60]
            raise type(error)(
                f"map {self.name} reads input_col {self._inputs}, but the sample "
                f"has {has}"
            ) from error

    def _placed(self, sample: Sample, result: Any) -> Sample:
        """Return a copy of ``sample`` with ``result`` in its output column."""
        inputs = self._inputs or []
        edited: Any
        if isinstance(sample, Mapping):
            is_mutable = isinstance(sample, MutableMapping)
            edited = copy.copy(sample) if is_mutable else dict(sample)
        else:
            edited = list(sample)
            inputs = [position % len(edited) for position in inputs]
        if self._output == -1 and isinstance(edited, list):
            edited.append(result)
        elif self._output is not None:
            edited[self._output] = result
        else:
            edited[inputs[0]] = result
            others = inputs[1:]
            for column in sorted(others)[::-1] if isinstance(edited, list) else others:
                del edited[column]
        return rebuilt(sample, edited) if isinstance(edited, list) else edited


def _listed(columns: Columns) -> list[Any] | None:
    if columns is None:
        return None
    return list(columns) if isinstance(columns, list | tuple) else [columns]
