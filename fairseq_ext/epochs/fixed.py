"""An epoch whose weights do not change by the update: a single round."""

from __future__ import annotations

import dataclasses

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.plain_text import plural
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.epochs.epoch import Dealing, Round
from fairseq_ext.epochs.journal import Facts
from fairseq_ext.mix.record import Mix
from fairseq_ext.planning.plan import Order, Plan, Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.planning.stock_order import stock_habits
from fairseq_ext.resume.changes import Carryover, changed, check_plan
from fairseq_ext.resume.cursors import Cursors
from fairseq_ext.resume.position import EvenPosition, Position, without_remainder
from fairseq_ext.resume.saved import SavedEpoch, SavedPosition, saved_mix
from fairseq_ext.resume.versions import check_uses


class FixedEpoch:
    """Implements :class:`~.epoch.Epoch` with one plan of all rows.

    Args:
        plan: A plan to serve, in place of the planner's.
    """

    def __init__(
        self,
        planner: Planner,
        request: Request,
        dealing: Dealing,
        number: int,
        plan: Plan | None = None,
    ) -> None:
        if request.order is Order.STOCK:
            seed = request.seed + stock_habits().seed_offset + number - 1
            request = dataclasses.replace(request, stock_seed=seed)
        self._planner, self._request, self._dealing = planner, request, dealing
        self.number, self._plan = number, plan
        self.steps: range | None = None
        self.carryover = Carryover()
        #: The seed of a stock task that began this epoch.
        self._stock_seed: int | None = None
        self._first_ranks = dealing.ranks
        self._position: Position | EvenPosition | None = None
        self._round: Round | None = None
        self._steps_done = 0
        #: The rows that --skip-updates has passed over since this launch began.
        self._passed_over = NO_ROWS

    def _token_mixes(self) -> list[Mix]:
        """Return the mixes, outermost first, whose cursors depend on every epoch."""
        return [mix for mix in self._planner.mixes if mix.quota_tree.by_tokens]

    @property
    def awaits_cursors(self) -> bool:
        """Whether planning is slow without cursors, which a checkpoint may yet give."""
        return any(mix.windows.is_far(self.number) for mix in self._token_mixes())

    def take_cursors(self, saved: SavedPosition, is_unchanged: bool) -> None:
        """Start each corpus where a saved position left it."""
        if is_unchanged and "cursors" in saved:
            # The inner mixes' cursors only spare the work of laying out earlier epochs.
            # They are matched from the end, as version 2 lists the outermost mix first.
            epoch, lists = saved["cursors"]["epoch"], saved["cursors"]["mixes"]
            for mix, own in zip(self._token_mixes()[::-1], lists[::-1], strict=False):
                mix.windows.start_at(epoch, np.array(own))
        corpora = saved_mix(saved).get("corpora")
        if corpora is None or self._planner.mix is None:
            self._planner.start_at(self.number, None)
        else:
            cursors = Cursors(self._planner.mix)
            self.carryover = cursors.restore(corpora)
            for name, owed in zip(self._planner.mix.names, cursors.owed, strict=True):
                if len(owed):
                    self.carryover.kept[name] += (
                        f", less {plural(len(owed), 'row')} that a steered round "
                        "put back"
                    )
            self._planner.start_at(self.number, cursors.positions)
        self._planner.enter(self.number)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            plan = self._planner.plan(self._request, self.number)
            if plan.owners is not None and not self._dealing.even:
                plan = plan.split(self._first_ranks)
            self._plan = plan
        return self._plan

    def __len__(self) -> int:
        if self._dealing.even:
            spans = self._even_start().remaining_spans(self.plan, self._dealing.ranks)
            return len(spans) // self._dealing.ranks
        return -(-len(self.plan) // self._dealing.ranks)

    def sample_plan(self) -> Plan:
        # fairseq asks for a batch before it loads the position.
        if self._plan is None and self.awaits_cursors:
            return self._planner.plan(self._request, 1)
        return self.plan

    def start(self, shuffle: bool, ranks: int | None = None) -> Position:
        plan, request, dealing = self.plan, self._request, self._dealing
        ranks, used = ranks or dealing.ranks, len(plan)
        if dealing.skips_remainder:
            used = without_remainder(len(plan), ranks, dealing.update_freq(self.number))
            if not used:
                raise ValueError(
                    f"--skip-remainder-batch would skip all {len(plan)} batches of the "
                    "epoch. Remove it, or use smaller batches or fewer ranks"
                )
        # fairseq's main branch drops an odd last batch. We keep it, but at the end.
        is_odd = (
            request.stock_seed is not None
            and plan.owners is None
            and stock_habits().drops_odd_batch
            and len(plan) > 0
            and len(plan.batch(len(plan) - 1)) % request.row_multiple > 0
        )
        seed = request.seed + self.number
        grouped = dealing.grouped or plan.owners is not None
        return Position(len(plan), seed, shuffle, grouped, ranks, used, int(is_odd))

    def _even_start(self) -> EvenPosition:
        request = self._request
        # Batches of shuffled rows are in a random order already, unless cut by corpus.
        shuffles = request.order is Order.BY_LENGTH or (
            request.order is Order.SHUFFLED and request.one_corpus
        )
        key = key_of(request.seed, self.number) if shuffles else None
        return EvenPosition(key, request.drop_last)

    def begin(self, shuffle: bool) -> None:
        self.go_on(self._even_start() if self._dealing.even else self.start(shuffle))

    def resume(self, saved: SavedPosition, shuffle: bool) -> None:
        if "steering" in saved:
            raise changed(self.number, ["the mix: it is no longer steered"])
        position: Position | EvenPosition
        if self._dealing.even:
            position = EvenPosition.from_dict(saved["position"])
        else:
            position = Position.from_dict(saved["position"])
            self._first_ranks, self._plan = position.ranks, None
        if "stock_seed" in saved:
            self.order_as_stock(saved["stock_seed"])
        for mix in self._planner.mixes if saved.get("is_before_version_4") else ():
            layout = mix.windows.layout(self.number)
            check_uses(mix, self.number, layout.cursors, layout.quotas())
        check_plan(self.number, saved, self.plan)
        self.go_on(position)

    def order_as_stock(self, seed: int) -> None:
        """Plan as the stock task did that began this epoch."""
        self._stock_seed, self._plan = seed, None
        self._request = dataclasses.replace(
            self._request, order=Order.STOCK, stock_seed=seed, width_multiple=1
        )

    def go_on(self, position: Position | EvenPosition) -> None:
        """Start at a position of ``plan``."""
        ranks, update_freq = self._dealing.ranks, self._dealing.update_freq(self.number)
        spans = position.remaining_spans(self.plan, ranks)
        steps = -(-len(spans) // ranks)
        if self._dealing.skips_remainder:
            # The remainder was set aside when the epoch began. If the ranks have
            # changed since, empty batches keep fairseq from skipping a second one.
            steps += -steps % update_freq
        # fairseq's grouping by --update-freq loses a step if it starts within a group.
        taken = position.steps_taken(ranks)
        first = 0 if taken % update_freq else taken
        self._position, self._steps_done = position, 0
        self._round = Round(self.plan, spans, steps)
        self.steps = range(first, first + steps)
        if isinstance(position, Position) and (steps or not position.legs):
            self._log(position)

    def _log(self, position: Position) -> None:
        planner = self._planner
        if planner.log is not None:
            planner.log.expected(
                planner.view,
                planner.figures(self.plan, position.skipped(), self._passed_over),
                self.number,
                f": {plural(position.used, 'batch')}",
                (planner.stage_of(self.number), 0),
            )

    def next_round(self) -> Round | None:
        only, self._round = self._round, None
        return only

    def count_step(self) -> None:
        self._steps_done += 1

    def count_skipped(self, rows: np.ndarray) -> None:
        self._passed_over = np.concatenate([self._passed_over, rows])
        if isinstance(self._position, Position):
            self._log(self._position)

    def round_facts(self) -> Facts:
        mix, position = self._planner.mix, self._position
        own = position.to_dict() if position else {}
        if mix is not None:
            own["cursors"] = mix.windows.layout(self.number).cursors.tolist()
        return {"request": self._request.to_dict(), "round": own}

    def facts(self) -> dict[str, str]:
        return {
            "the batches": f"{len(self.plan):,} #{self.plan.fingerprint}",
            "position": str(self._position),
        }

    def state(self, is_finished: bool) -> SavedEpoch:
        state: SavedEpoch = {}
        if (top := self._planner.mix) is not None:
            layout = top.windows.layout(self.number)
            at = layout.cursors_after() if is_finished else layout.cursors
            state["corpora"] = Cursors(top, at).state()
        # A mix under a slice or a zip has no named cursors. These lists spare a resumed
        # run from laying out every earlier epoch.
        if inner := [mix for mix in self._token_mixes() if mix is not top]:
            lists = [mix.windows.layout(self.number).cursors.tolist() for mix in inner]
            state["cursors"] = {"epoch": self.number, "mixes": lists}
        if self._position is not None and not is_finished:
            position = self._position.after(self._dealing.ranks, self._steps_done)
            if position.legs:
                state["position"] = position.to_dict()
                state["plan"] = self.plan.fingerprint
                if self._stock_seed is not None:
                    state["stock_seed"] = self._stock_seed
        return state
