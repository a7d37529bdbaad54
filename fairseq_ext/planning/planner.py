"""The state that outlives an epoch's iterator: views, the last plan, workers."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np
import torch

from fairseq_ext.corpus.foreign.adapter import as_view
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.mix.every_use import EveryUse
from fairseq_ext.mix.record import Mix, mix_in, mixes_within, with_mix
from fairseq_ext.planning.figures import Figures, corpus_figures, count_rows
from fairseq_ext.planning.length_limit import check_lengths_are_bounded, within_limit
from fairseq_ext.planning.mix_log import MixLog
from fairseq_ext.planning.plan import Plan, Request, make_plan, plan_of
from fairseq_ext.planning.stock_order import plan_by_hooks
from fairseq_ext.workers import Workers


class Planner:
    """Plans the epochs of one dataset under one length limit.

    The dataset that it is given stays as it is, so validation can read it under
    another limit while training is in the middle of an epoch.

    Args:
        request: Gives the length limit, which all later requests must share.
        task: fairseq's task, for a dataset that has to plan itself.
        rows: Plans only these rows.

    Attributes:
        dataset: The given dataset, or a copy of it within the limit.
        view: What plans index. For a steered mix it has an index for every use of
            every row, so that workers need not know which round they serve.
    """

    def __init__(
        self,
        dataset: DatasetView,
        request: Request,
        *,
        task: Any = None,
        log: MixLog | None = None,
        rows: range | None = None,
    ) -> None:
        self._given, self._task, self._rows = dataset, task, rows
        self._limit, self._skips = request.length_limit, request.skips_long_rows
        self.log = log
        self.is_steered = dataset.traits.steered
        self._follow_given()

    def _follow_given(self) -> None:
        # fairseq's own iterator may yet apply its length limit to the given dataset.
        self._known = self._given.own_record
        self._limited = within_limit(self._given, self._limit, self._skips)
        self._use(self._limited)

    def _use(self, dataset: DatasetView) -> None:
        self.dataset, self.view = dataset, as_view(dataset)
        #: The mix whose corpora have cursors of their own, if there is one.
        self.mix = mix_in(dataset)
        if self.is_steered:
            for part in [dataset] if self.mix is None else self.mix.children:
                part.refuse_if_steered("a slice, a zip or a wrapper")
        if self.is_steered and self.mix is not None:
            self.view = as_view(with_mix(dataset, self.mix.whole()))
            if dataset.traits.varies_by_use:
                self.view = EveryUse(self.view)
        self._last: tuple[Request, Plan] | None = None
        self._workers: tuple[tuple[int, int], Workers] | None = None

    @property
    def shown(self) -> Any:
        """The dataset that fairseq and its tasks see on the iterator."""
        return self.dataset

    @property
    def mixes(self) -> list[Mix]:
        """The mixes at any depth, outermost first."""
        return mixes_within(self.dataset)

    def start_at(self, epoch: int, cursors: np.ndarray | None) -> None:
        """Make ``epoch`` start at these cursors; with None, at the recipe's own."""
        mix = mix_in(self._limited)
        if mix is None:
            return
        if cursors is not None:
            windows = mix.windows
            is_costly = mix.quota_tree.by_tokens and windows.is_far(epoch)
            if is_costly or (windows.layout(epoch).cursors != cursors).any():
                moved = mix.starting_at(epoch, cursors)
                self._use(with_mix(self._limited, moved))
                return
        if self.dataset is not self._limited:
            self._use(self._limited)

    def enter(self, epoch: int) -> None:
        """Tell the dataset which epoch is about to be planned."""
        if self._given.own_record is not self._known:
            self._follow_given()
        if self._skips:
            check_lengths_are_bounded(self.dataset, self._limit, epoch)
        if self._task is None:
            self.view.enter_epoch(epoch)
        else:
            self.dataset.set_epoch(epoch)  # As fairseq promises its datasets.

    def plan(self, request: Request, epoch: int) -> Plan:
        """Return the plan of an unsteered epoch."""
        if not (
            self._last and self._last[0] == request and self._last[1].epoch == epoch
        ):
            self._last = None  # Two plans need not be in memory at once.
            self.enter(epoch)
            self._last = request, self._plan(request, epoch)
        return self._last[1]

    def _plan(self, request: Request, epoch: int) -> Plan:
        view, rows = self.view, self._rows
        if rows is not None:
            return plan_of(view, np.arange(rows.start, rows.stop), request, epoch)
        if self._task is None or request.one_corpus:
            return make_plan(view, request, epoch)
        if view.get_batch_shapes() is not None:
            return plan_by_hooks(self._task, self.dataset, request, epoch)
        plan = make_plan(view, request, epoch)
        stock = getattr(self.dataset, "stock", None)
        if stock is not None and request.stock_seed is not None:
            # Some stock datasets misstate their sizes. Only their own hooks then give
            # stock's very batches.
            own = plan_by_hooks(self._task, stock, request, epoch)
            plan.indices, plan.bounds = own.indices, own.bounds
        return plan

    def workers(self, count: int, buffer_size: int) -> Workers:
        """Return worker processes that serve one epoch after another."""
        if self._workers is None or self._workers[0] != (count, buffer_size):
            workers = Workers(
                self.view,
                count,
                persistent=True,
                pin_memory=torch.cuda.is_available(),
                buffer_size=buffer_size,
            )
            self._workers = (count, buffer_size), workers
        return self._workers[1]

    def stage_of(self, epoch: int) -> int:
        """Return the number of the stage of the schedules by epoch."""
        return bisect.bisect(self.dataset.stages, epoch)

    def figures(
        self, plan: Plan, skipped: np.ndarray, passed_over: np.ndarray = NO_ROWS
    ) -> Figures:
        """Return each corpus's figures in a plan.

        Args:
            skipped: The batches that ``--skip-remainder-batch`` takes from it.
            passed_over: The rows that ``--skip-updates`` does.
        """
        rows = plan.rows(plan.spans(np.asarray(skipped, np.int64)))
        return corpus_figures(
            self.view,
            plan.counts,
            plan.epoch,
            self.log.units_per_second if self.log else None,
            skipped={
                "--skip-remainder-batch": count_rows(self.view, rows, plan.epoch),
                "--skip-updates": count_rows(self.view, passed_over, plan.epoch),
            },
        )
