"""What outlives an epoch's iterator: the last plan, and the workers."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fairseq_ext.datasets.facade import Facade
from fairseq_ext.datasets.foreign.adapter import Adapter, as_view
from fairseq_ext.epochs.plan import Plan, Request, make_plan, plan_by_hooks
from fairseq_ext.epochs.report import Figures, corpus_figures, few, mix_table
from fairseq_ext.workers import Workers

logger = logging.getLogger(__name__)


class Planner:
    """Plans the epochs of one dataset, and logs its mix whenever that changes.

    Args:
        inspect: Adds to an epoch's figures what only reading rows can tell, and
            returns warnings.
    """

    def __init__(
        self,
        task: Any,
        dataset: Any,
        units_per_second: float | None,
        inspect: Callable[[Any, Figures, int], list[str]],
    ) -> None:
        self._inspect = inspect
        self._task, self.dataset, self._rate = task, dataset, units_per_second
        self._view = as_view(dataset)
        self._last: tuple[Request, Plan] | None = None
        self._workers: tuple[Any, Workers] | None = None
        self._logged: Any = None

    @property
    def is_foreign(self) -> bool:
        return isinstance(self._view, Adapter)

    @property
    def view(self) -> Any:
        if self.is_foreign and len(self._view) != len(self.dataset):
            self._view = as_view(self.dataset)  # Outside a mix, its size may change.
        return self._view

    def prepare(self, request: Request, epoch: int) -> None:
        """Put the dataset in the state that an epoch is planned from."""
        if request.skips_long_rows and isinstance(self.dataset, Facade):
            self.dataset.limit_lengths(request.max_positions, request.longest_row)
        self.dataset.set_epoch(epoch)

    def plan(self, request: Request, epoch: int) -> Plan:
        self.prepare(request, epoch)
        if self._last is None or (self._last[0], self._last[1].epoch) != (
            request,
            epoch,
        ):
            self._last = None  # Two plans need not be in memory at once.
            if request.one_corpus:
                plan = make_plan(self.view, request, epoch)
            elif self.is_foreign or self.view.get_batch_shapes() is not None:
                plan = plan_by_hooks(self._task, self.dataset, request, epoch)
            else:
                plan = make_plan(self.view, request, epoch)
                stock = getattr(self.dataset, "stock", None)
                if stock is not None and request.stock_seed is not None:
                    # Only its own hooks give stock's batches where it misstates sizes.
                    own = plan_by_hooks(self._task, stock, request, epoch)
                    plan.indices, plan.bounds = own.indices, own.bounds
            self._last = request, plan
        return self._last[1]

    def workers(self, count: int, buffer_size: int) -> Workers:
        view = self.view
        key = count, buffer_size, view, getattr(view, "inner", None)
        if self._workers is None or self._workers[0] != key:
            self._workers = (
                key,
                Workers(
                    view,
                    count,
                    persistent=True,
                    pin_memory=torch.cuda.is_available(),
                    buffer_size=buffer_size,
                ),
            )
        return self._workers[1]

    def figures(self, plan: Plan, skipped: np.ndarray) -> Figures:
        return corpus_figures(self.view, plan, skipped, self._rate)

    def log(self, plan: Plan, skipped: np.ndarray, update: int = 0) -> None:
        """Log the table for a new stage of the mix, or for other drops than before.

        Args:
            update: The last at which a schedule changed the mix.
        """
        if self.is_foreign:
            return
        figures = self.figures(plan, skipped)
        stage = bisect.bisect(self.view.stages, plan.epoch)
        state = stage, update, [corpus["drops"] for corpus in figures.values()]
        if state != self._logged:
            self._logged = state
            warnings = self._inspect(self.view, figures, plan.epoch)
            logger.info(
                "%s, epoch %d%s: %s batches\n%s",
                getattr(self.dataset, "name", "data"),
                plan.epoch,
                f", from update {update:,}" if update else "",
                f"{len(plan) - len(skipped):,}",
                mix_table(figures),
            )
            for warning in few(warnings):
                logger.warning("%s", warning)
