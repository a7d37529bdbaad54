"""The epoch iterator that fairseq's trainer runs."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from fairseq.data.iterators import CountingIterator, EpochBatchIterator

from fairseq_ext.epochs import resuming
from fairseq_ext.epochs.plan import Plan, Request
from fairseq_ext.epochs.planner import Planner
from fairseq_ext.epochs.position import POSITION_VERSION, Position, without_remainder
from fairseq_ext.epochs.ranks import compare_ranks
from fairseq_ext.epochs.stock import stock_habits
from fairseq_ext.workers import Job, jobs_of, make_batches

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Training:
    """What the iterator needs to know of the run, beyond fairseq's arguments."""

    batch_order: str = "compact"
    update_freq: tuple[int, ...] = (1,)
    restart_epoch: bool = False
    #: Returns the settings in the checkpoint being resumed, if they can be found.
    saved_config: Callable[[], Any] = lambda: None
    #: Whether fairseq adds the epoch to the seed: --update-ordered-indices-seed.
    seed_follows_epoch: bool = False
    #: Raises if a file that the data is read from has changed since it was opened.
    check_files: Callable[[], None] = lambda: None


class _Steps(CountingIterator):
    """Tells its source when it is done, so that the workers are kept or ended."""

    def __next__(self) -> Any:
        batch = super().__next__()
        if not self.has_next():
            next(self._itr, None)
            self._itr.close()
        return batch


class RecipeIterator(EpochBatchIterator):
    """Plans every epoch anew, and resumes one on any number of ranks."""

    _cur_epoch_itr: Any
    _next_epoch_itr: Any

    def __init__(
        self, planner: Planner, request: Request, training: Training, **options: Any
    ) -> None:
        dataset = planner.dataset
        super().__init__(dataset, dataset.collater, lambda *_: (), **options)
        if not 0 <= self.shard_id < self.num_shards:
            raise ValueError(f"there is no shard {self.shard_id} of {self.num_shards}")
        self.planner, self.request, self._training = planner, request, training
        self._position: Position | None = None
        self._first_step = 0
        self._replan(self.epoch)

    def _replan(self, epoch: int, stock_request: Request | None = None) -> None:
        request = stock_request or self.request
        if stock_request is None and self._training.batch_order == "stock":
            seed = request.seed + stock_habits().seed_offset + epoch - 1
            request = dataclasses.replace(request, stock_seed=seed)
        self._stock_request, self._planned_with = stock_request, request
        self._plan: Plan | None = None
        self._planned_epoch = epoch
        _ = self.plan

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = self.planner.plan(self._planned_with, self._planned_epoch)
        return self._plan

    @property
    def frozen_batches(self) -> tuple[np.ndarray, ...]:
        return tuple(map(self.plan.batch, range(len(self.plan))))

    def __len__(self) -> int:
        return -(-len(self.plan) // self.num_shards)

    @property
    def first_batch(self) -> Any:
        plan, view = self.plan, self.planner.view
        if not len(plan):
            raise ValueError(
                f"{getattr(self.dataset, 'name', 'the dataset')} has no rows in epoch "
                f"{self.epoch}; {plan.counts[:, 2].sum():,} were over the length "
                "limit. Check the ratios, --max-tokens and the model's max positions"
            )
        if not view.supports_fetch_outside_dataloader:
            return "DUMMY"
        return make_batches(view, Job(plan.epoch, self.seed, [plan.batch(0)]))[0]

    @property
    def _update_freq(self) -> int:
        freqs = self._training.update_freq
        return freqs[min(self.epoch, len(freqs)) - 1]

    def start(self, shuffle: bool = True, ranks: int | None = None) -> Position:
        """Return the position at the start of the planned epoch."""
        plan, request, ranks = self.plan, self._planned_with, ranks or self.num_shards
        used = len(plan)
        if self.skip_remainder_batch:
            used = without_remainder(len(plan), ranks, self._update_freq)
            if not used:
                raise ValueError(
                    f"--skip-remainder-batch would skip all {len(plan)} batches of the "
                    "epoch. Remove it, or use smaller batches or fewer ranks"
                )
        is_odd = (
            request.stock_seed is not None
            and stock_habits().drops_odd_batch
            and len(plan) > 0
            and len(plan.batch(len(plan) - 1)) % request.row_multiple > 0
        )
        seed = self.seed + self.epoch
        return Position(
            len(plan), seed, shuffle, self.grouped_shuffling, ranks, used, int(is_odd)
        )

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
        if self._next_epoch_itr is None:
            if set_dataset_epoch and self.epoch != self._planned_epoch:
                self._replan(self.epoch)
            self.shuffle = shuffle and not self.disable_shuffling
            self._begin(self.start(self.shuffle))
        self._cur_epoch_itr, self._next_epoch_itr = self._next_epoch_itr, None
        facts = {
            **self.settings(),
            **self._fingerprints(),
            "position": str(self._position),
        }
        compare_ranks(facts, self.num_shards, self.epoch)
        return self._cur_epoch_itr

    def _begin(self, position: Position) -> None:
        plan, ranks, view = self.plan, self.num_shards, self.planner.view
        self.planner.log(plan, position.queue()[position.used :])
        queue = position.remaining(ranks)
        steps = -(-len(queue) // ranks)
        if self.skip_remainder_batch:
            # The remainder was set aside when the epoch began. If the ranks have
            # changed since, empty batches keep fairseq from skipping a second one.
            steps += -steps % self._update_freq
        mine = queue[self.shard_id :: ranks].tolist()
        if view.supports_prefetch and mine:
            view.prefetch_rows(np.concatenate(list(map(plan.batch, mine))), plan.epoch)
        # If a rank's update ends on an empty batch, the trainer keeps its gradients but
        # not its count of tokens. So the last update has its empty batches first.
        last_update = max(steps - 1, 0) // self._update_freq * self._update_freq
        batches = itertools.chain(
            map(plan.batch, mine[:last_update]),
            itertools.repeat(np.empty(0, np.int64), steps - len(mine)),
            map(plan.batch, mine[last_update:]),
        )
        workers = self.planner.workers(self.num_workers, self.buffer_size)
        source: Generator[Any, None, None] = workers.run(
            jobs_of(view, batches, plan.epoch, self.seed)
        )
        # fairseq's grouping by --update-freq loses a step if it starts within a group.
        taken = position.steps_taken(ranks)
        self._position = position
        self._first_step = 0 if taken % self._update_freq else taken
        self._next_epoch_itr = _Steps(
            source, self._first_step, self._first_step + steps
        )

    def settings(self) -> dict[str, str]:
        """Return what the plan follows from, by the names that a user knows."""
        request = self.request
        flags = {
            "--max-tokens": request.max_tokens,
            "--batch-size": request.max_rows,
            "--required-batch-size-multiple": request.row_multiple,
            "--required-seq-len-multiple": request.width_multiple,
            "--seed": request.seed,
            "--batch-order": self._training.batch_order,
            "--grouped-shuffling": self.grouped_shuffling,
            "--skip-remainder-batch": self.skip_remainder_batch,
            "the length limit": request.max_positions,
        }
        return {
            **{flag: str(value) for flag, value in flags.items()},
            **(
                {} if self.planner.is_foreign else getattr(self.dataset, "settings", {})
            ),
        }

    def replays(self, epoch: int) -> dict[str, str]:
        corpora = self.planner.view.corpora.items()
        found = {name: ",".join(corpus.replays(epoch)) for name, corpus in corpora}
        return {name: digests for name, digests in found.items() if digests}

    def _fingerprints(self) -> dict[str, str]:
        replays = self.replays(self._planned_epoch).items()
        return {
            **{f"the rows of stream {name}": f"#{digest}" for name, digest in replays},
            "the batches": f"{len(self.plan):,} #{self.plan.fingerprint}",
        }

    def end_of_epoch(self) -> bool:
        return self._cur_epoch_itr is not None and not self._cur_epoch_itr.has_next()

    def state_dict(self) -> dict[str, Any]:
        """Return stock's keys, which a stock task can resume from, and our own."""
        self._training.check_files()  # Before a good checkpoint is written over.
        own: dict[str, Any] = {
            "version": POSITION_VERSION,
            "settings": self.settings(),
            "streams": {
                "epoch": self._planned_epoch,
                "rows": self.replays(self._planned_epoch),
            },
        }
        if self._position is not None and not self.end_of_epoch():
            steps = self.iterations_in_epoch - self._first_step
            position = self._position.after(self.num_shards, steps)
            if position.legs:
                own.update(position=position.to_dict(), plan=self.plan.fingerprint)
                if self._stock_request is not None:
                    own["stock_seed"] = self._stock_request.stock_seed
        return {**super().state_dict(), "fairseq_ext": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch = state_dict["epoch"]
        self._cur_epoch_itr = self._next_epoch_itr = self._position = None
        own = state_dict.get("fairseq_ext")
        steps = state_dict.get("iterations_in_epoch", 0)
        stock_seed = own.get("stock_seed") if own else None
        if own is None and steps:
            stock_seed = self.seed + stock_habits().seed_offset
        stock = dataclasses.replace(
            self.request, stock_seed=stock_seed, width_multiple=1
        )
        self._replan(self.epoch, None if stock_seed is None else stock)
        self.shuffle = state_dict.get("shuffle", True)
        try:
            if own is not None:
                position = resuming.saved_position(
                    self, own, self._training.seed_follows_epoch
                )
            else:
                saved = self._training.saved_config() if steps else None
                position = resuming.stock_position(self, steps, saved)
        except resuming.ChangedError as error:
            if not self._training.restart_epoch:
                raise
            logger.warning("%s\nStarting epoch %d again", error.changes, self.epoch)
            self._replan(self.epoch)
            return
        if position is not None and len(position.remaining(self.num_shards)):
            self._begin(position)
        elif position is not None:
            self.epoch += 1
            self._replan(self.epoch)
