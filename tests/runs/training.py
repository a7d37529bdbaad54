"""The loop of fairseq-train over all ranks, in one process and with no model."""

import functools
import io
from dataclasses import dataclass

import torch
from fairseq import tasks
from fairseq.data.iterators import GroupedIterator

from support.corpora import config, iterator


@dataclass(frozen=True)
class Cluster:
    """The flags that may change at any resume."""

    ranks: int
    update_freq: int
    workers: int


@functools.cache
def _config(data, recipe):
    """Parsing flags takes longer than a whole run, so all launches share one result."""
    return config(f"{data} --task ext_translation -s de -t en --recipe {recipe}")


class Training:
    """One launch of fairseq-train. It stands in for the trainer too."""

    def __init__(
        self, data, recipe, cluster, max_tokens, one_corpus, checkpoint, save_dir, skips
    ):
        self.cluster, self.max_tokens = cluster, max_tokens
        cfg = _config(data, recipe)
        cfg.optimization.update_freq = [cluster.update_freq]
        cfg.task.one_corpus_batches = one_corpus
        cfg.checkpoint.save_dir = str(save_dir)
        cfg.task.skip_updates = ",".join(map(str, skips))
        self._tasks = [tasks.setup_task(cfg.task) for _ in range(cluster.ranks)]
        self.updates = checkpoint["updates"] if checkpoint else 0
        for task in self._tasks if checkpoint else ():
            task.ext_iterators.tracing.start_from(checkpoint)
        self._open_epoch(checkpoint["iterator"]["epoch"] if checkpoint else 1)
        for own in self._iterators if checkpoint else ():
            own.load_state_dict(checkpoint["iterator"])
        self._start_epoch()

    def get_num_updates(self):
        return self.updates

    def _each_ranks_iterator(self, split, is_training=False, **arguments):
        found = []
        for rank, task in enumerate(self._tasks):
            if is_training:
                task.ext_meet_trainer(self)
            ranks = {"num_shards": len(self._tasks), "shard_id": rank}
            found.append(iterator(task, split, **ranks, **arguments))
        assert all(own.first_batch for own in found)  # The trainer's dummy batch.
        return found

    def _open_epoch(self, epoch):
        self._iterators = self._each_ranks_iterator(
            "train",
            is_training=True,
            max_tokens=self.max_tokens,
            epoch=epoch,
            num_workers=self.cluster.workers,
        )

    def _start_epoch(self):
        self._updates = [
            GroupedIterator(own.next_epoch_itr(), self.cluster.update_freq)
            for own in self._iterators
        ]
        self.epoch = self._iterators[0].epoch

    @property
    def corpus_names(self):
        return self._tasks[0].dataset("train").corpus_names

    @property
    def is_at_epoch_end(self):
        [has_next] = {own.has_next() for own in self._updates}
        return not has_next

    def next_epoch(self):
        self._open_epoch(self._iterators[0].next_epoch_idx)
        self._start_epoch()

    def update(self, overflows=False):
        """Return the steps of the next update, each with a batch for each rank."""
        steps = list(zip(*(next(own) for own in self._updates), strict=True))
        self.updates += not overflows
        return steps

    def validate(self, split, max_tokens, max_positions):
        """Return all batches, as with --skip-invalid-size-inputs-valid-test."""
        iterators = self._each_ranks_iterator(
            split,
            max_tokens=max_tokens,
            max_positions=(max_positions, max_positions),
            ignore_invalid_inputs=True,
            epoch=1,
        )
        return [
            batch
            for own in iterators
            for batch in own.next_epoch_itr(shuffle=False, set_dataset_epoch=False)
        ]

    def locate(self, index):
        return self._iterators[0].planner.view.locate(index, self.epoch)

    def position(self):
        return self._iterators[0].state_dict()

    def checkpoint(self):
        file = io.BytesIO()
        state = {
            "updates": self.updates,
            "iterator": self.position(),
            "extra_state": {},
        }
        self._tasks[0].ext_iterators.tracing.write(state)
        torch.save(state, file)
        file.seek(0)
        return torch.load(file, weights_only=True)
