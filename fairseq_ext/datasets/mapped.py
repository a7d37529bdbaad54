"""Transforming samples on the fly."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.foreign.adapter import as_corpus
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.datasets.function_map import Columns, FunctionMap, MapOptions


class MappedDataset(Composed):
    """``fn`` of each sample, computed when it is read. The stored sample is kept.

    Args:
        fn: A function, or one of :mod:`fairseq_ext.transforms`, which take no options
            here. Lambdas and closures work in spawned workers too.
        input_col: A key or position, or several, passed to ``fn`` as separate
            arguments. The result replaces the first, and the others are removed. By
            default ``fn`` gets the whole sample.
        output_col: Where the result goes instead; -1 appends to a list or tuple.
        fn_args: Further positional arguments for ``fn``.
        fn_kwargs: Further keyword arguments for ``fn``.
        nesting_level: Applies ``fn`` so many lists deep; -1 at the innermost level.
        lengths: The effect on lengths: ``"same"``, ``"at_most"``, ``"measure"`` (runs
            ``fn`` on every row to plan), or a function. That takes and returns a
            dict of arrays by field, or one array, for the column written. Once
            batches are planned by length, every fetch checks it.
        batched: Calls ``fn`` once for many samples, with a list for each argument.
            It returns a list.
        seed: Also passes ``rng=``, a NumPy generator keyed by seed, epoch, row and use
            (a list of them if ``batched``).

    Example:
        >>> MappedDataset([(1, 2)], lambda a, b: a + b, [0, 1], -1)[0]
        (1, 2, 3)
    """

    def __init__(
        self,
        dataset: Any,
        fn: Callable[..., Any] | Transform,
        input_col: Columns = None,
        output_col: Columns = None,
        *,
        fn_args: Sequence[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        nesting_level: int = 0,
        lengths: str | Callable[..., Any] = "same",
        batched: bool = False,
        seed: int | None = None,
    ) -> None:
        options = MapOptions(
            input_col,
            output_col,
            fn_args,
            fn_kwargs,
            nesting_level,
            lengths,
            batched,
            seed,
        )
        if not isinstance(fn, Transform):
            fn = FunctionMap(fn, options)
        elif given := options.given():
            raise TypeError(
                f"{type(fn).__name__} takes its field and seed itself, and knows its "
                f"lengths. Remove {', '.join(given)} from the call to map"
            )
        super().__init__(as_corpus(dataset).mapped(fn))
