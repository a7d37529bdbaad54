"""The epoch iterator that fairseq's trainer runs."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from fairseq.data.iterators import CountingIterator, EpochBatchIterator

from fairseq_ext.epochs.epoch import Dealing
from fairseq_ext.epochs.fixed import FixedEpoch
from fairseq_ext.epochs.ranks import compare_ranks
from fairseq_ext.epochs.rounds import RoundIterator
from fairseq_ext.epochs.steering.context import SteeringContext
from fairseq_ext.epochs.steering.epoch import SteeredEpoch
from fairseq_ext.epochs.turns import Turns
from fairseq_ext.planning.plan import Plan, Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.planning.stock_order import stock_habits
from fairseq_ext.resume.changes import ChangedError, changed, stock_differences
from fairseq_ext.resume.position import Position
from fairseq_ext.resume.saved import SavedHeldOut, SavedPosition
from fairseq_ext.workers import Job, make_batches

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Training:
    """What the iterator needs to know of the run, beyond fairseq's arguments."""

    update_freq: tuple[int, ...]
    restart_epoch: bool
    #: Whether fairseq adds the epoch to the seed: --update-ordered-indices-seed.
    seed_follows_epoch: bool
    #: Returns the settings in the checkpoint being resumed, or None.
    saved_config: Callable[[], Any]
    #: Says whether fairseq loads the data anew for each epoch.
    has_sharded_data: Callable[[], bool]
    #: Raises if a file that the data is read from has changed since it was opened.
    check_files: Callable[[], None]
    steering: SteeringContext
    #: Returns what a resumed run needs, to notice that the held-out rows have changed.
    held_out: Callable[[], SavedHeldOut]
    #: Only the iterator that the trainer takes its updates from has this.
    turns: Turns | None = None


class Steps(CountingIterator):
    """Exhausts its source after the last batch, so that the workers are freed."""

    def __next__(self) -> Any:
        batch = super().__next__()
        if not self.has_next():
            next(self._itr, None)
            self._itr.close()
        return batch


class RecipeIterator(EpochBatchIterator):
    """fairseq's interface to a :class:`~.rounds.RoundIterator`."""

    _cur_epoch_itr: Steps | None
    _next_epoch_itr: Steps | None

    def __init__(
        self, planner: Planner, request: Request, training: Training, **options: Any
    ) -> None:
        dataset = planner.shown
        super().__init__(dataset, dataset.collater, lambda *_: (), **options)
        if not 0 <= self.shard_id < self.num_shards:
            raise ValueError(f"there is no shard {self.shard_id} of {self.num_shards}")
        self.planner, self.request, self._training = planner, request, training
        dealing = Dealing(
            self.shard_id,
            self.num_shards,
            training.update_freq,
            self.grouped_shuffling,
            self.skip_remainder_batch,
        )
        self._dealing = dealing
        self._settings = settings = plan_settings(planner.dataset, request, dealing)
        self._rounds = RoundIterator(
            planner, request, dealing, training.steering, settings.copy, self.epoch
        )
        self._plan_early()

    def _plan_early(self) -> None:
        """Plan an unsteered epoch now, as fairseq does, so that errors come at once."""
        self.dataset, epoch = self.planner.shown, self._rounds.epoch
        if isinstance(epoch, FixedEpoch) and not epoch.awaits_cursors:
            _ = epoch.plan

    @property
    def plan(self) -> Plan:
        """The epoch's plan; for a steered mix, as it would be if the weights stayed."""
        return self._rounds.epoch.plan

    @property
    def update_stages(self) -> list[int]:
        """0, and the updates after which a schedule changes the mix."""
        mix = self.planner.mix
        return [0] if mix is None else mix.quota_tree.updates

    def show_stage(self, update: int) -> None:
        """Make ``plan`` that of an epoch which begins after so many updates."""
        if isinstance(self._rounds.epoch, SteeredEpoch):
            self._rounds.epoch.show_stage(update)

    def start(self, shuffle: bool = True) -> Position:
        """Return the position at the start of ``plan``."""
        return self._rounds.epoch.start(shuffle)

    @property
    def frozen_batches(self) -> tuple[np.ndarray, ...]:
        return tuple(map(self.plan.batch, range(len(self.plan))))

    def __len__(self) -> int:
        return len(self._rounds.epoch)

    @property
    def first_batch(self) -> Any:
        plan, view = self._rounds.epoch.sample_plan(), self.planner.view
        if not len(plan):
            raise ValueError(
                f"{getattr(self.dataset, 'name', 'the dataset')} has no rows in epoch "
                f"{self.epoch}; {plan.counts[:, 2].sum():,} were over the length "
                "limit. Check the ratios, --max-tokens and the model's max positions"
            )
        if not view.supports_fetch_outside_dataloader:
            return "DUMMY"
        return make_batches(view, Job(plan.epoch, self.seed, [plan.batch(0)]))[0]

    def next_epoch_itr(
        self,
        shuffle: bool = True,
        fix_batches_to_gpus: bool = False,
        set_dataset_epoch: bool = True,
    ) -> CountingIterator:
        if fix_batches_to_gpus:
            raise ValueError(
                "--fix-batches-to-gpus cannot be honoured, because batches are formed "
                "anew in each epoch. Remove it"
            )
        self._training.check_files()
        self.epoch = self.next_epoch_idx
        steps = self._next_epoch_itr
        if steps is None:
            self.shuffle = shuffle and not self.disable_shuffling
            if set_dataset_epoch:
                self._rounds.begin(self.epoch, self.shuffle)
            else:
                self._rounds.repeat(self.shuffle)
            steps = self._steps()
        self._cur_epoch_itr, self._next_epoch_itr = steps, None
        compare_ranks(self._rounds.facts(), self.num_shards, self.epoch)
        return steps

    def _steps(self) -> Steps:
        steps, turns = self._rounds.epoch.steps or range(0), self._training.turns
        workers = self.planner.workers(self.num_workers, self.buffer_size)
        stop = steps.stop - self._count_skipped_steps()
        return Steps(self._rounds.batches(workers, turns), steps.start, stop)

    def _count_skipped_steps(self) -> int:
        """Return how many of the epoch's remaining steps --skip-updates takes."""
        steps, turns = self._rounds.epoch.steps or (), self._training.turns
        update_freq = self._dealing.update_freq(self.epoch)
        return int(turns.skipped_steps(len(steps), update_freq).sum()) if turns else 0

    @property
    def next_epoch_idx(self) -> int:
        # fairseq compares this with --max-epoch, and fails on an epoch with no update.
        if self._cur_epoch_itr is None:
            self._pass_skipped_epochs()
        return int(super().next_epoch_idx)

    def _pass_skipped_epochs(self) -> None:
        """Move on, for as long as --skip-updates leaves nothing of the epoch."""
        training, rounds = self._training, self._rounds
        while training.turns and training.turns.next_skip is not None:
            if self._next_epoch_itr is None:
                rounds.begin(self.epoch, shuffle=True)
            if self._count_skipped_steps() < len(rounds.epoch.steps or ()):
                return
            if training.seed_follows_epoch or training.has_sharded_data():
                raise ValueError(
                    f"--skip-updates leaves no update of epoch {self.epoch} to train, "
                    "but fairseq sets up each epoch of this run anew. Skip fewer "
                    "updates, or resume from an earlier checkpoint"
                )
            list(rounds.batches(self.planner.workers(0, 0), training.turns))
            self.epoch, self._next_epoch_itr = self.epoch + 1, None
            rounds.enter(self.epoch)

    def end_of_epoch(self) -> bool:
        return self._cur_epoch_itr is not None and not self._cur_epoch_itr.has_next()

    def state_dict(self) -> dict[str, Any]:
        """Return stock's keys, which a stock task can resume from, and our own."""
        self._training.check_files()  # Before a good checkpoint is written over.
        own = self._rounds.state(self.end_of_epoch())
        own["held_out"] = self._training.held_out()
        return {**super().state_dict(), "fairseq_ext": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self.shuffle = state_dict["epoch"], state_dict.get("shuffle", True)
        self._cur_epoch_itr = self._next_epoch_itr = None
        restarts = self._training.restart_epoch
        if own := state_dict.get("fairseq_ext"):
            saved = self._for_this_epoch(own)
            self._rounds.load(self.epoch, saved, self.shuffle, restarts=restarts)
        else:
            self._load_stock(state_dict.get("iterations_in_epoch", 0))
        if self._rounds.epoch.steps:
            self._next_epoch_itr = self._steps()
        elif self._rounds.epoch.steps is not None:  # No batch of that epoch is left.
            self.epoch += 1
            self._rounds.enter(self.epoch)
        self._plan_early()

    def _for_this_epoch(self, saved: SavedPosition) -> SavedPosition:
        """Return a position without the differences that every new epoch brings."""
        saved = saved.copy()
        if self._training.seed_follows_epoch:
            # At an epoch's end, the saved seed is that of the epoch which has ended.
            epochs_on = self.epoch - saved["streams"]["epoch"]
            seed = int(saved["settings"]["--seed"]) + epochs_on
            saved["settings"] = {**saved["settings"], "--seed": str(seed)}
        if "corpora" in saved and self._training.has_sharded_data():
            del saved["corpora"]  # An unbroken run gets new corpora for each epoch too.
        return saved

    def _load_stock(self, steps: int) -> None:
        """Go on where a stock task stopped, and finish its epoch in stock's order."""
        self._rounds.enter(self.epoch, start={})
        if not steps:
            return
        try:
            self._resume_stock(steps)
        except ChangedError as error:
            if not self._training.restart_epoch:
                raise
            logger.warning(
                "%s\nStarting epoch %d again. The rows of its %d steps so far will be "
                "trained on once more",
                *(error.changes, self.epoch, steps),
            )
            self._rounds.enter(self.epoch)

    def _resume_stock(self, steps: int) -> None:
        epoch, ranks, changes = self._rounds.epoch, self.num_shards, []
        if not isinstance(epoch, FixedEpoch):
            raise changed(self.epoch, ["the mix: it was not steered before"])
        if not getattr(self.dataset, "is_as_stock", True):
            changes.append("the data: a stock task's in the checkpoint, a recipe's now")
        if (config := self._training.saved_config()) is None:
            logger.warning(
                "the checkpoint does not say how it made its batches; assuming the "
                "same batch size, seed and number of ranks as now"
            )
        else:
            ranks = config.distributed_training.distributed_world_size
            changes += stock_differences(config, self._settings)
        epoch.order_as_stock(self.seed + stock_habits().seed_offset)
        position = epoch.start(self.shuffle, ranks)
        if not changes and (steps - 1) * ranks >= position.batches:
            changes.append(
                f"the data: it has {position.batches} batches, too few for step {steps}"
            )
        if changes:
            raise changed(self.epoch, changes)
        logger.info("finishing epoch %d in the stock task's order", self.epoch)
        epoch.go_on(position.after(ranks, steps))


def plan_settings(dataset: Any, request: Request, dealing: Dealing) -> dict[str, str]:
    """Return what the plans follow from, under the names that a user knows."""
    flags = {
        "--max-tokens": request.max_tokens,
        "--batch-size": request.max_rows,
        "--required-batch-size-multiple": request.row_multiple,
        "--required-seq-len-multiple": request.width_multiple,
        "--seed": request.seed,
        "--batch-order": request.order.value,
        "--grouped-shuffling": dealing.grouped,
        "--skip-remainder-batch": dealing.skips_remainder,
        "the length limit": request.max_positions,
        **({"--one-corpus-batches": True} if request.one_corpus else {}),
    }
    of_data = getattr(dataset, "split_settings", None) or {}
    return {**{flag: str(value) for flag, value in flags.items()}, **of_data}
