"""Planning a dataset that is not ours, by its own hooks."""

from __future__ import annotations

from typing import Any

from fairseq_ext.corpus.foreign.adapter import as_view
from fairseq_ext.mix.record import Mix
from fairseq_ext.planning.plan import Plan, Request, make_plan
from fairseq_ext.planning.planner import Planner
from fairseq_ext.planning.stock_order import plan_by_hooks


class StockPlanner(Planner):
    """Gives the batches that fairseq's own iterator would make of a dataset."""

    def __init__(self, dataset: Any, request: Request, *, task: Any) -> None:
        self._stock = dataset
        super().__init__(as_view(dataset), request, task=task)

    def _follow_given(self) -> None:
        self._limited = self._given  # Its own hooks apply the length limit.
        self._use(self._given)

    @property
    def shown(self) -> Any:
        return self._stock

    @property
    def mixes(self) -> list[Mix]:
        return []

    def enter(self, epoch: int) -> None:
        self._stock.set_epoch(epoch)
        if len(self._stock) != len(self._given):  # Outside a mix, it may change size.
            self._given = as_view(self._stock)
            self._follow_given()

    def _plan(self, request: Request, epoch: int) -> Plan:
        # The sizes that it has copied from a dataset of ours may have gone stale.
        if request.one_corpus or any(p.traits.lengths_vary for p in self.view.below):
            return make_plan(self.view, request, epoch)
        return plan_by_hooks(self._task, self._stock, request, epoch)
