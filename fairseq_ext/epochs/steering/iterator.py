"""The epoch iterator of a mix whose weights change by the update."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fairseq.data.iterators import CountingIterator

from fairseq_ext.core.hashing import key_of
from fairseq_ext.datasets.mixing.windows import Windows
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import RowWise
from fairseq_ext.epochs import resuming
from fairseq_ext.epochs.iterator import RecipeIterator, Steps, Training
from fairseq_ext.epochs.plan import Plan, Request, top_mix
from fairseq_ext.epochs.planner import Planner
from fairseq_ext.epochs.position import POSITION_VERSION, Position
from fairseq_ext.epochs.ranks import compare_ranks
from fairseq_ext.epochs.steering.adapting import Adapting, Target
from fairseq_ext.epochs.steering.rounds import Round, Rounds

logger = logging.getLogger(__name__)

# A round's length is limited because a checkpoint may have to list its rows.
_MOST_BATCHES, _LEAST_UPDATES = 8192, 100


@dataclass
class Helm:
    """What steering needs of the task. It outlives an epoch, and even the dataset."""

    target_of: Callable[[str], Target]
    trainer: Callable[[], Any]
    #: The cursors and weights with which an epoch begins, by its number.
    starts: dict[int, dict[str, Any]] = field(default_factory=dict)


class SteeredPlanner(Planner):
    """Serves rows by their place in the corpora, so workers need not know the round."""

    _whole: tuple[Any, DatasetView] | None = None

    @property
    def view(self) -> DatasetView:
        mix = top_mix(self.dataset)
        for part in [self.dataset] if mix is None else mix.children:
            part.refuse_if_steered("a slice, a zip or a wrapper")
        if self._whole is None or self._whole[0] is not mix:
            self._whole = mix, _around_whole(self.dataset)
        return self._whole[1]


def _around_whole(view: Any) -> Any:
    if isinstance(view, RowWise):
        return view.with_children([_around_whole(view.inner)])
    return view.whole()


@dataclass
class _Progress:
    """How far an epoch has got. Its number of batches is fixed when it begins."""

    batches: int
    #: The batches still to come, and those of the round in hand.
    left: int
    ranks: int
    update_freq: int
    round: Round | None = None
    #: The steps of that round that have been handed out.
    steps: int = 0


class SteeredIterator(RecipeIterator):
    """Plans a round when the trainer asks for its first batch, and no earlier.

    The trainer's own count of updates is then up to date, though it has skipped some
    for an overflow. ``plan`` is an epoch under the weights of the moment; the real
    epoch has as many batches.
    """

    def __init__(
        self,
        planner: Planner,
        request: Request,
        training: Training,
        helm: Helm,
        **options: Any,
    ) -> None:
        if training.batch_order == "stock":
            raise ValueError(
                "--batch-order stock cannot be honoured, because stock fairseq has no "
                "mix that changes by the update. Remove it"
            )
        self._helm = helm
        self._progress: _Progress | None = None
        self._fingerprint: str | None = None
        super().__init__(planner, request, training, **options)

    def _replan(self, epoch: int, *_: Any, **__: Any) -> None:
        self._planned_epoch, self._planned_with = epoch, self.request
        self._stock_seed, self._plan = None, None
        self.planner.prepare(self.request, epoch)
        saved = self._helm.starts.get(epoch, {})
        view = self.planner.view
        mix: Any = top_mix(self.dataset)
        cursors = saved.get("corpora", None if epoch in self._helm.starts else {})
        self._rounds = Rounds(mix, view, self.request, epoch, cursors)
        self._adapting = Adapting(
            self._rounds, self._helm.target_of, saved.get("adapt", {})
        )
        #: Stands in for the trainer's count, where there is no trainer.
        self._counted: int = saved.get("updates", 0)

    @property
    def _measured(self) -> list[Windows]:
        return []  # The rounds have cursors of their own.

    @property
    def updates(self) -> int:
        trainer = self._helm.trainer()
        return self._counted if trainer is None else int(trainer.get_num_updates())

    @property
    def update_stages(self) -> list[int]:
        """The updates after which a schedule changes the mix, and 0."""
        return self._rounds.mix.quota_tree.updates

    def show_stage(self, update: int) -> None:
        """Make ``plan`` that of an epoch which begins after so many updates."""
        plan = self._rounds.whole_epoch(self._adapting.when(update))
        self._plan = plan.split(self.num_shards) if self.request.one_corpus else plan

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self.show_stage(self.updates)
        return super().plan

    @property
    def _update_batches(self) -> int:
        return int(self.num_shards * self._update_freq)

    def _whole_updates(self, batches: int) -> int:
        return batches + -batches % self._update_batches

    def __len__(self) -> int:
        batches = self._progress.batches if self._progress else len(self.plan)
        return int(self._whole_updates(batches) // self.num_shards)

    def start(self, shuffle: bool = True, ranks: int | None = None) -> Position:
        return self._queue(len(self.plan), self.seed, ranks or self.num_shards, shuffle)

    def _queue(self, batches: int, key: int, ranks: int, shuffle: bool) -> Position:
        grouped = self.grouped_shuffling or self.request.one_corpus
        return Position(batches, key % (1 << 32), shuffle, grouped, ranks, batches)

    def next_epoch_itr(
        self,
        shuffle: bool = True,
        fix_batches_to_gpus: bool = False,
        set_dataset_epoch: bool = True,
    ) -> CountingIterator:
        if fix_batches_to_gpus or not set_dataset_epoch:  # A refusal, or validation.
            return super().next_epoch_itr(shuffle, fix_batches_to_gpus, False)
        self._training.check_files()
        self.epoch = self.next_epoch_idx
        if self._next_epoch_itr is None:
            if self.epoch != self._planned_epoch or self._progress:
                self._replan(self.epoch)
            self.shuffle = shuffle and not self.disable_shuffling
            batches = self._whole_updates(len(self.plan))
            self._go_on(_Progress(batches, batches, self.num_shards, self._update_freq))
        self._cur_epoch_itr, self._next_epoch_itr = self._next_epoch_itr, None
        self.planner.log(self.plan, np.empty(0, np.int64), self._stage())
        facts = {
            **self.settings(),
            **self._fingerprints(),
            "rounds": str(self._progress),
        }
        compare_ranks(facts, self.num_shards, self.epoch)
        if self._adapting.state() and self._helm.trainer() is None:
            logger.warning("adapt needs fairseq's trainer; the weights will not change")
        return self._cur_epoch_itr

    def _stage(self) -> int:
        return max(update for update in self.update_stages if update <= self.updates)

    def _go_on(self, progress: _Progress) -> None:
        self._progress = progress
        done = progress.batches - progress.left + progress.steps * progress.ranks
        first, last = done // progress.ranks, progress.batches // progress.ranks
        self._next_epoch_itr = Steps(self._batches(progress), first, last)

    def _next_round(self, progress: _Progress) -> Round:
        """Decide what is due, and fit a round that ends where the next change comes."""
        update, trainer = self.updates, self._helm.trainer()
        if trainer is not None:
            self._adapting.decide(trainer, update, self.shard_id, self.num_shards)
        ends = [
            *(stage for stage in self.update_stages if stage > update),
            *self._adapting.next_decisions(update),
            update + max(_MOST_BATCHES // self._update_batches, _LEAST_UPDATES),
        ]
        batches = min((min(ends) - update) * self._update_batches, progress.left)
        when = self._adapting.when(update)
        if update and update in self.update_stages and progress.left < progress.batches:
            self.show_stage(update)
            self.planner.log(self.plan, np.empty(0, np.int64), update)
        key = key_of(self.seed, self.epoch, progress.left)
        return self._rounds.fitted(when, batches, progress.batches, progress.ranks, key)

    def _spans(self, plan: Plan, round_: Round, ranks: int) -> np.ndarray:
        position = self._queue(round_.batches, round_.key, ranks, self.shuffle)
        return plan.spans(position.queue())

    def _batches(self, progress: _Progress) -> Generator[Any, None, None]:
        while progress.left:
            round_ = progress.round = progress.round or self._next_round(progress)
            plan = self._rounds.plan(round_, progress.ranks)
            self._fingerprint = plan.fingerprint
            spans = self._spans(plan, round_, progress.ranks)
            spans = spans[progress.steps * progress.ranks :]
            for batch in self._run(plan, spans, len(spans) // progress.ranks):
                progress.steps += 1
                if progress.steps % progress.update_freq == 0:
                    self._counted += 1
                    self._adapting.log_metrics()
                if progress.steps * progress.ranks == round_.batches:
                    self._rounds.finish(round_)
                    progress.left -= round_.batches
                    progress.round, progress.steps = None, 0
                yield batch
        self._helm.starts = {self.epoch + 1: self._steering()}

    def _steering(self) -> dict[str, Any]:
        return {
            "corpora": self._rounds.state(),
            "adapt": self._adapting.state(),
            "updates": self.updates,
        }

    def state_dict(self) -> dict[str, Any]:
        state, progress = super().state_dict(), self._progress
        own = state["fairseq_ext"]
        own.update(version=POSITION_VERSION, steering=self._steering())
        if progress is not None and progress.left:
            round_ = progress.round and progress.round._asdict()
            own["position"] = {**vars(progress), "round": round_}
            own["plan"] = self._fingerprint
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own, self._progress = state_dict.get("fairseq_ext") or {}, None
        self._helm.starts = {state_dict["epoch"]: own.get("steering", {})}
        super().load_state_dict(state_dict)

    def _resume(self, own: dict[str, Any], steps: int) -> None:
        if "steering" in own and "position" in own:
            self._replan(self.epoch)
            self._go_on(self._resumed(own))
        elif "position" in own or (steps and not own):
            raise resuming.changed(self.epoch, ["the mix: it was not steered before"])

    def _resumed(self, own: dict[str, Any]) -> _Progress:
        saved = own["position"]
        round_ = saved["round"] and Round(**saved["round"])
        progress = _Progress(**{**saved, "round": round_})
        if round_:
            plan = self._rounds.plan(round_, progress.ranks)
            resuming.check_plan(self.epoch, own, plan)
            self._fingerprint = plan.fingerprint
        before = progress.ranks, progress.update_freq, own["steering"]["updates"]
        is_between_updates = progress.steps % progress.update_freq == 0
        if is_between_updates and before == (
            self.num_shards,
            self._update_freq,
            self.updates,
        ):
            return progress
        # The rest of the round would not end at its update. Its rows go back instead.
        used = progress.steps * progress.ranks
        if round_:
            trained = plan.rows(self._spans(plan, round_, progress.ranks)[:used])
            self._rounds.finish(round_, np.sort(trained))
        left = self._whole_updates(progress.left - used)
        batches = max(self._whole_updates(progress.batches), left)
        return _Progress(batches, left, self.num_shards, self._update_freq)
