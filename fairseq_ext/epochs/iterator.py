"""The epoch iterator that fairseq's trainer runs."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from fairseq.data.iterators import CountingIterator, EpochBatchIterator

from fairseq_ext.datasets.mixing.mix import Mix
from fairseq_ext.datasets.mixing.windows import Windows
from fairseq_ext.epochs import resuming
from fairseq_ext.epochs.plan import Plan, Request
from fairseq_ext.epochs.planner import Planner
from fairseq_ext.epochs.position import POSITION_VERSION, Position, without_remainder
from fairseq_ext.epochs.ranks import compare_ranks
from fairseq_ext.epochs.spans import dealt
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


class Steps(CountingIterator):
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

    def _replan(
        self, epoch: int, stock_seed: int | None = None, ranks: int = 0
    ) -> None:
        """Plan an epoch; one that a stock task, or other ranks, began as they did."""
        request = self.request
        if stock_seed is not None:
            request = dataclasses.replace(
                request, stock_seed=stock_seed, width_multiple=1
            )
        elif self._training.batch_order == "stock":
            seed = request.seed + stock_habits().seed_offset + epoch - 1
            request = dataclasses.replace(request, stock_seed=seed)
        self._stock_seed, self._planned_with = stock_seed, request
        self._plan: Plan | None = None
        self._planned_epoch, self._planned_ranks = epoch, ranks or self.num_shards
        self.planner.prepare(request, epoch)
        if not self._awaits_cursors:
            _ = self.plan

    @property
    def _measured(self) -> list[Windows]:
        """The windows whose place can only be found by going through every epoch."""
        parts = () if self.planner.is_foreign else self.dataset.descendants()
        return [
            p.windows for p in parts if isinstance(p, Mix) and p.quota_tree.by_tokens
        ]

    @property
    def _awaits_cursors(self) -> bool:
        """Whether planning is put off, since a checkpoint may be about to help it."""
        return any(windows.is_far(self._planned_epoch) for windows in self._measured)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            plan = self.planner.plan(self._planned_with, self._planned_epoch)
            self._plan = (
                plan if plan.owners is None else plan.split(self._planned_ranks)
            )
        return self._plan

    @property
    def frozen_batches(self) -> tuple[np.ndarray, ...]:
        return tuple(map(self.plan.batch, range(len(self.plan))))

    def __len__(self) -> int:
        return -(-len(self.plan) // self.num_shards)

    @property
    def first_batch(self) -> Any:
        # The trainer asks before it loads the position, and any batch will serve it.
        is_early = self._plan is None and self._awaits_cursors
        plan = self.planner.plan(self._planned_with, 1) if is_early else self.plan
        view = self.planner.view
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
            and plan.owners is None
            and stock_habits().drops_odd_batch
            and len(plan) > 0
            and len(plan.batch(len(plan) - 1)) % request.row_multiple > 0
        )
        seed = self.seed + self.epoch
        grouped = self.grouped_shuffling or plan.owners is not None
        return Position(len(plan), seed, shuffle, grouped, ranks, used, int(is_odd))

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
        plan, ranks = self.plan, self.num_shards
        self.planner.log(plan, position.queue()[position.used :])
        queue = position.remaining_spans(plan, ranks)
        steps = -(-len(queue) // ranks)
        if self.skip_remainder_batch:
            # The remainder was set aside when the epoch began. If the ranks have
            # changed since, empty batches keep fairseq from skipping a second one.
            steps += -steps % self._update_freq
        # fairseq's grouping by --update-freq loses a step if it starts within a group.
        taken = position.steps_taken(ranks)
        self._position = position
        self._first_step = 0 if taken % self._update_freq else taken
        source = self._run(plan, queue, steps)
        self._next_epoch_itr = Steps(source, self._first_step, self._first_step + steps)

    def _run(
        self, plan: Plan, queue: np.ndarray, steps: int
    ) -> Generator[Any, None, None]:
        """Return this rank's batches, from a queue of spans."""
        view = self.planner.view
        mine = dealt(queue, steps, self.shard_id, self.num_shards, self._update_freq)
        if view.supports_prefetch and len(rows := plan.rows(mine)):
            view.prefetch_rows(rows, plan.epoch)
        batches = (plan.indices[a:b].astype(np.int64) for a, b in mine)
        workers = self.planner.workers(self.num_workers, self.buffer_size)
        return workers.run(jobs_of(view, batches, plan.epoch, self.seed))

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
            **({"--one-corpus-batches": True} if request.one_corpus else {}),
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
            "version": POSITION_VERSION
            if self._measured or self.request.one_corpus
            else 1,
            "settings": self.settings(),
            "streams": {
                "epoch": self._planned_epoch,
                "rows": self.replays(self._planned_epoch),
            },
        }
        if self._measured:
            epoch = self._planned_epoch
            mixes = [mix.layout(epoch).cursors.tolist() for mix in self._measured]
            own["cursors"] = {"epoch": epoch, "mixes": mixes}
        if self._position is not None and not self.end_of_epoch():
            steps = self.iterations_in_epoch - self._first_step
            position = self._position.after(self.num_shards, steps)
            if position.legs:
                own.update(position=position.to_dict(), plan=self.plan.fingerprint)
                if self._stock_seed is not None:
                    own["stock_seed"] = self._stock_seed
        return {**super().state_dict(), "fairseq_ext": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self.shuffle = state_dict["epoch"], state_dict.get("shuffle", True)
        self._cur_epoch_itr = self._next_epoch_itr = self._position = None
        own = state_dict.get("fairseq_ext") or {}
        with resuming.restartable(self.epoch, self._training.restart_epoch):
            self.planner.prepare(self.request, self.epoch)
            follows = self._training.seed_follows_epoch
            if own and resuming.check_settings(self, own, follows) and "cursors" in own:
                self._take_cursors(**own["cursors"])
            self._resume(own, state_dict.get("iterations_in_epoch", 0))
        if self._next_epoch_itr is None:
            self._replan(self.epoch)

    def _take_cursors(self, epoch: int, mixes: list[Any]) -> None:
        for windows, cursors in zip(self._measured, mixes, strict=False):
            windows.start_at(epoch, np.array(cursors))

    def _resume(self, own: dict[str, Any], steps: int) -> None:
        """Begin the rest of the saved epoch, if it has one."""
        if "steering" in own and "position" in own:
            raise resuming.changed(self.epoch, ["the mix: it is no longer steered"])
        if "position" in own:
            position = Position.from_dict(own["position"])
            self._replan(self.epoch, own.get("stock_seed"), position.ranks)
            resuming.check_plan(self.epoch, own, self.plan)
        elif steps and not own:
            self._replan(self.epoch, self.seed + stock_habits().seed_offset)
            saved = self._training.saved_config()
            position = resuming.stock_position(self, steps, saved)
        else:
            return
        if len(position.remaining_spans(self.plan, self.num_shards)):
            self._begin(position)
        else:
            self.epoch += 1
