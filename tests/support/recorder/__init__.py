"""A --user-dir that loads fairseq_ext and writes down what the trainer receives."""

import json
import os
import signal

import torch
from fairseq.trainer import Trainer

import fairseq_ext  # noqa: F401
from fairseq_ext.samples.trees import digest

_train_step, _begin_epoch = Trainer.train_step, Trainer.begin_epoch


def _row(batch, at):
    inputs = batch["net_input"]
    source = inputs["src_tokens" if "src_tokens" in inputs else "source"][at]
    target = batch.get("target")
    is_text = not source.is_floating_point()
    length = inputs["src_lengths"][at] if "src_lengths" in inputs else len(source)
    return {
        "id": int(batch["id"][at]),
        "corpus": int(batch["corpus"][at]) if "corpus" in batch else None,
        "source": source[source != 1].tolist() if is_text else digest([source]),
        "length": int(length),
        "target": None if target is None else target[at][target[at] != 1].tolist(),
    }


def begin_epoch(self, epoch):
    self.recorded_epoch = epoch
    _begin_epoch(self, epoch)


def train_step(self, samples, **options):
    update = self.get_num_updates() + 1
    if update > int(os.environ.get("KILL_AFTER", update)):
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # Until rank 0 has written its checkpoint.
        os.kill(os.getpid(), signal.SIGKILL)
    rank = self.data_parallel_rank
    with open(f"{os.environ['RECORD']}.{rank}.jsonl", "a") as file:
        for batch in filter(None, samples):
            rows = [_row(batch, at) for at in range(len(batch["id"]))]
            step = {"epoch": self.recorded_epoch, "update": update, "rank": rank}
            print(json.dumps({**step, "rows": rows}), file=file)
    return _train_step(self, samples, **options)


# `rows` loads a run's --user-dir too, and does so in the tests' own process.
if "RECORD" in os.environ:
    Trainer.begin_epoch, Trainer.train_step = begin_epoch, train_step
