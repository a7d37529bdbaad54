"""An epoch of a mix whose weights change by the update."""

from __future__ import annotations

import bisect
import dataclasses
import logging
import math

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.plain_text import plural
from fairseq_ext.epochs.epoch import Dealing, Round
from fairseq_ext.epochs.journal import Facts
from fairseq_ext.epochs.steering.account import Account
from fairseq_ext.epochs.steering.adapting import Adapting
from fairseq_ext.epochs.steering.context import SteeringContext
from fairseq_ext.epochs.steering.drawing import Drawing, RoundQuotas
from fairseq_ext.mix.record import Mix
from fairseq_ext.planning.figures import count_rows
from fairseq_ext.planning.plan import Order, Plan, Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.planning.split_batches import without_empty
from fairseq_ext.resume.changes import Carryover, changed, check_plan
from fairseq_ext.resume.cursors import Cursors
from fairseq_ext.resume.position import Position
from fairseq_ext.resume.saved import SavedEpoch, SavedMix, SavedPosition
from fairseq_ext.resume.versions import check_uses

logger = logging.getLogger(__name__)

# A round's length is limited because a checkpoint may have to list its rows.
_MOST_BATCHES, _LEAST_UPDATES = 8192, 100


@dataclasses.dataclass
class _Progress:
    """How far an epoch has got. Its number of batches is fixed when it begins."""

    batches: int
    #: The batches still to come, with all those of the present round.
    left: int
    ranks: int
    update_freq: int
    round: RoundQuotas | None = None
    #: The steps of the present round that have been handed out.
    steps: int = 0


def _start(
    batches: int, key: int, request: Request, dealing: Dealing, shuffle: bool
) -> Position:
    grouped = dealing.grouped or request.one_corpus
    return Position(batches, key % (1 << 32), shuffle, grouped, dealing.ranks, batches)


def planned_round(
    drawing: Drawing, draw: RoundQuotas, dealing: Dealing, shuffle: bool
) -> Round:
    """Plan a whole round, from where the cursors stand."""
    plan, ranks = drawing.plan(draw.quotas, draw.key), dealing.ranks
    steps = draw.batches // ranks
    queue = _start(draw.batches, draw.key, drawing.request, dealing, shuffle).queue()
    if dealing.even:
        spans = plan.spans(np.arange(len(plan)))
        return Round(
            plan, without_empty(spans, plan.owners, ranks, steps)[queue], steps
        )
    plan = plan.split(ranks, draw.batches)
    return Round(plan, plan.spans(queue), steps)


class SteeredEpoch:
    """Implements :class:`~..epoch.Epoch`, with a round for each set of weights.

    A round is planned when the trainer asks for its first batch, and no earlier. The
    trainer's count of updates is then up to date, even if it skipped some for an
    overflow. The epoch has as many batches as it would if its first weights stayed.
    """

    def __init__(
        self,
        planner: Planner,
        mix: Mix,
        request: Request,
        dealing: Dealing,
        number: int,
        context: SteeringContext,
    ) -> None:
        if request.order is Order.STOCK:
            raise ValueError(
                "--batch-order stock cannot be honoured, because stock fairseq has no "
                "mix that changes by the update. Remove it"
            )
        self._request, self._dealing, self._context = request, dealing, context
        self._planner, self._stages = planner, mix.quota_tree.updates
        self.number = number
        self.steps: range | None = None
        self._update_freq = dealing.update_freq(number)
        start = context.starts.get(number, {"corpora": {}})
        if "corpora" in start:
            cursors = Cursors(mix)
            self.carryover = cursors.restore(start["corpora"])
        else:  # It goes on from where unsteered epochs would have got to.
            cursors = Cursors(mix, mix.windows.layout(number).cursors.copy())
            self.carryover = Carryover()
        self._drawing = Drawing(mix, planner.view, request, number, cursors)
        self._adapting = Adapting(
            self._drawing, context.target_of, start.get("adapt", {}), self.carryover
        )
        self._account = Account(self._drawing, planner.log)
        #: Stands in for the trainer's count of updates, where there is no trainer.
        self._counted: int = start.get("updates", 0)
        self._shuffle = self._evens_out = True
        self._progress: _Progress | None = None
        self._round: Round | None = None
        self._shown: Plan | None = None

    @property
    def _updates(self) -> int:
        trainer = self._context.trainer()
        if trainer is None:
            return self._counted
        return int(trainer.get_num_updates()) + self._context.skipped_updates()

    def _whole_updates(self, batches: int) -> int:
        return batches + -batches % (self._dealing.ranks * self._update_freq)

    def show_stage(self, update: int) -> Plan:
        """Make ``plan`` that of an epoch which begins after so many updates."""
        plan = self._drawing.plan(
            *self._drawing.whole_epoch(self._adapting.when(update))
        )
        self._shown = plan if plan.owners is None else plan.split(self._dealing.ranks)
        return self._shown

    @property
    def plan(self) -> Plan:
        return self.show_stage(self._updates) if self._shown is None else self._shown

    def sample_plan(self) -> Plan:
        quotas = self._drawing.epoch_quotas(self._adapting.when(self._updates))
        plan = self._drawing.plan(quotas.clip(max=1).tolist(), self._request.seed)
        return plan if len(plan) else self.plan  # Those few rows were too long.

    def _count_batches(self) -> int:
        quotas, key = self._drawing.whole_epoch(self._adapting.when(self._updates))
        batches = self._drawing.count_batches(quotas, key, self._dealing.ranks)
        return self._whole_updates(batches)

    def __len__(self) -> int:
        batches = self._progress.batches if self._progress else self._count_batches()
        return batches // self._dealing.ranks

    def start(self, shuffle: bool, ranks: int | None = None) -> Position:
        request = self._request
        dealing = dataclasses.replace(self._dealing, ranks=ranks or self._dealing.ranks)
        return _start(len(self.plan), request.seed, request, dealing, shuffle)

    def begin(self, shuffle: bool, part: float = 1) -> None:
        """Start the epoch, or only the last ``part`` of it."""
        self._shuffle, batches = shuffle, self._count_batches()
        left = self._whole_updates(math.ceil(batches * part))
        self._go_on(_Progress(batches, left, self._dealing.ranks, self._update_freq))

    def resume(self, saved: SavedPosition, shuffle: bool) -> None:
        if "steering" not in saved:
            raise changed(self.number, ["the mix: it was not steered before"])
        self._shuffle, progress = shuffle, _Progress(**saved["position"])
        self._evens_out = saved.get("evens_out", False)
        if saved.get("is_before_version_4"):
            drawing = self._drawing
            each = [drawing.epoch_quotas(self._adapting.when(u)) for u in self._stages]
            quotas = np.max(each, axis=0) * progress.left // progress.batches
            check_uses(drawing.mix, self.number, drawing.cursors.positions, quotas)
        if draw := saved["position"]["round"]:
            progress.round = RoundQuotas(**draw)
            self._round = self._planned(progress.round, progress.ranks)
            check_plan(self.number, saved, self._round.plan)
        self._account.restore(saved.get("account"), self._updates)
        before = progress.ranks, progress.update_freq, saved["steering"]["updates"]
        now = self._dealing.ranks, self._update_freq, self._updates
        # fairseq always begins a new update when it resumes.
        is_aligned = self._dealing.even or progress.steps % progress.update_freq == 0
        if before != now or not is_aligned:
            # The rest of the round would not end at its update. Its rows go back.
            used = progress.steps * progress.ranks
            if progress.round:
                self._drawing.cursors, trained = self._cut_short(progress)
                counts = count_rows(self._drawing.view, trained, self.number)
                self._account.add(trained, counts, used)
            left = self._whole_updates(max(progress.left - used, self._least_left()))
            batches = max(self._whole_updates(progress.batches), left)
            progress, self._round = _Progress(batches, left, *now[:2]), None
        self._go_on(progress)

    def _least_left(self) -> int:
        """Return batches for the overdue rows, with room for other rounds' padding."""
        drawing = self._drawing
        overdue = [drawing.cursors.overdue(n) for n in range(len(drawing.sizes))]
        if not (self._evens_out and any(overdue)):
            return 0
        batches = drawing.count_batches(overdue, 0, self._dealing.ranks)
        return batches + batches // 8 + self._dealing.ranks * self._update_freq

    def _cut_short(self, progress: _Progress) -> tuple[Cursors, np.ndarray]:
        """Return the cursors if the round ended here, and the rows it has given."""
        if progress.round is None or self._round is None:
            return self._drawing.cursors, np.empty(0, np.int64)
        plan, spans, _ = self._round
        trained = plan.rows(spans[: progress.steps * progress.ranks])
        return self._drawing.cursors_after(progress.round, trained), trained

    def _go_on(self, progress: _Progress) -> None:
        self._check_intervals()
        if self._adapting.intervals and self._context.trainer() is None:
            logger.warning("adapt needs fairseq's trainer; the weights will not change")
        done = progress.batches - progress.left + progress.steps * progress.ranks
        self.steps = range(done // progress.ranks, progress.batches // progress.ranks)
        self._progress = progress
        self._log_stage(self._updates)

    def _check_intervals(self) -> None:
        """Refuse rounds too short to give each corpus a step of its own."""
        if not (self._request.one_corpus and self._adapting.intervals):
            return
        quotas = self._drawing.epoch_quotas(self._adapting.when(self._updates))
        every, corpora = min(self._adapting.intervals), np.count_nonzero(quotas)
        if every * self._update_freq < corpora:
            raise ValueError(
                f"adapt's `every` of {every} is too small for batches of one corpus: "
                f"between two decisions each of the {corpora} corpora needs a step, or "
                f"batches are nearly empty. Set `every` to {corpora} at the least, and "
                f"better to {10 * corpora}"
            )

    def _log_stage(self, update: int) -> None:
        since = self._stages[bisect.bisect(self._stages, update) - 1]
        stage = self._planner.stage_of(self.number), since
        batches = len(self) * self._dealing.ranks
        self._account.log_expected(self._adapting.when(update), stage, batches)

    def _planned(self, draw: RoundQuotas, ranks: int) -> Round:
        dealing = dataclasses.replace(self._dealing, ranks=ranks)
        return planned_round(self._drawing, draw, dealing, self._shuffle)

    def _next_draw(self, progress: _Progress) -> RoundQuotas:
        """Decide what is due, and fit a round that ends where the next change comes."""
        update, trainer = self._updates, self._context.trainer()
        if trainer is not None:
            self._adapting.decide(trainer, update, progress.ranks)
        stage = bisect.bisect(self._stages, update)
        update_batches = progress.ranks * progress.update_freq
        ends = [
            *self._stages[stage : stage + 1],
            *(update - update % every + every for every in self._adapting.intervals),
            update + max(_MOST_BATCHES // update_batches, _LEAST_UPDATES),
        ]
        batches = min((min(ends) - update) * update_batches, progress.left)
        if update == self._stages[stage - 1]:
            self._log_stage(update)
        return self._drawing.fitted(
            self._adapting.when(update),
            batches,
            progress.batches,
            progress.ranks,
            key_of(self._request.seed, self.number, progress.left),
            least_rows=batches if self._dealing.even else 1,
            due=self._due(progress, update, batches),
        )

    def _due(self, progress: _Progress, update: int, batches: int) -> np.ndarray:
        """Return the rows that each member must give now, for the epoch to end even.

        Those are its overdue rows, less what the later rounds will draw in any case. A
        member that is switched off gives none even so.
        """
        drawing, update_batches = self._drawing, progress.ranks * progress.update_freq
        due = np.zeros_like(drawing.sizes)
        if not (self._evens_out and any(map(len, drawing.cursors.owed))):
            return due
        end = update + progress.left // update_batches
        stages = [update, *(stage for stage in self._stages if update < stage < end)]
        quotas = [drawing.epoch_quotas(self._adapting.when(at)) for at in stages]
        for member in np.flatnonzero(quotas[0]).tolist():
            due[member] = drawing.cursors.overdue(member)
        later = np.min(quotas, axis=0) * (progress.left - batches) // progress.batches
        return np.maximum(due - later // 2, 0)  # A short round may hold fewer rows.

    def next_round(self) -> Round | None:
        progress = self._progress
        if progress is None or not progress.left:
            return None
        if self._round is None:
            progress.round = self._next_draw(progress)
            self._round = self._planned(progress.round, progress.ranks)
        plan, spans, steps = self._round
        return Round(
            plan, spans[progress.steps * progress.ranks :], steps - progress.steps
        )

    def count_step(self) -> None:
        progress, round_ = self._progress, self._round
        if progress is None or progress.round is None or round_ is None:
            return
        progress.steps += 1
        if progress.steps % progress.update_freq == 0:
            self._counted += 1
            self._adapting.log_metrics()
        if progress.steps < round_.steps:
            return
        self._drawing.cursors = self._drawing.cursors_after(progress.round)
        self._account.add(
            round_.plan.indices, round_.plan.counts, progress.round.batches
        )
        progress.left -= progress.round.batches
        progress.round, progress.steps, self._round = None, 0, None
        if not progress.left:
            self._drawing.cursors = self._drawing.cursors.for_next_epoch()
            self._context.starts = {self.number + 1: self.next_start()}
            self._account.log_counted()
            self._account.log_overdue()

    def count_skipped(self, rows: np.ndarray) -> None:
        self._account.add_skipped(rows)

    def round_facts(self) -> Facts:
        progress, cursors = self._progress, self._drawing.cursors
        if progress is None or progress.round is None:
            return {}
        own = {
            "quotas": progress.round.quotas,
            "batches": progress.round.batches,
            "key": progress.round.key,
            "steps_done": progress.steps,
            "shuffle": self._shuffle,
            "grouped": self._dealing.grouped,
            "cursors": cursors.positions.tolist(),
            "firsts": cursors.firsts.tolist(),
            "owed": [rows.tolist() for rows in cursors.owed],
        }
        return {"request": self._request.to_dict(), "round": own}

    def _steering(self, cursors: Cursors) -> SavedMix:
        adapt = self._adapting.state()
        return {"corpora": cursors.state(), "adapt": adapt, "updates": self._updates}

    def next_start(self) -> SavedMix:
        """Return what the next epoch would begin with, if this one ended here."""
        if self._progress is None:
            return self._steering(self._drawing.cursors)
        return self._steering(self._cut_short(self._progress)[0].for_next_epoch())

    def rest(self) -> tuple[SavedMix, float]:
        """Return where the mix stands, and the part of the epoch that is left."""
        progress = self._progress
        if progress is None or not progress.left:
            return self.next_start(), 1
        left = progress.left - progress.steps * progress.ranks
        return self._steering(self._cut_short(progress)[0]), left / progress.batches

    def facts(self) -> dict[str, str]:
        tokens = self._account.expected(self._adapting.when(self._updates))[:, 1]
        return {
            "the batches": f"{plural(len(self), 'step')} #{key_of(*tokens):x}",
            "rounds": str(self._progress),
        }

    def state(self, is_finished: bool) -> SavedEpoch:
        state: SavedEpoch = {"steering": self._steering(self._drawing.cursors)}
        if (progress := self._progress) is not None and progress.left:
            draw = progress.round and progress.round._asdict()
            state["position"] = {**vars(progress), "round": draw}
            state["plan"] = self._round.plan.fingerprint if self._round else None
            state["account"] = self._account.state()
            state["evens_out"] = self._evens_out
        return state
