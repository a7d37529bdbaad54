"""Deciding whether a saved position still holds."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from fairseq_ext.epochs.plan import Plan
from fairseq_ext.epochs.position import POSITION_VERSION, Position, differences

logger = logging.getLogger(__name__)

_LABELS = ("in the checkpoint", "now")
_STOCK_FLAGS = {
    "--max-tokens": ("dataset", "max_tokens"),
    "--batch-size": ("dataset", "batch_size"),
    "--required-batch-size-multiple": ("dataset", "required_batch_size_multiple"),
    "--grouped-shuffling": ("dataset", "grouped_shuffling"),
}


class ChangedError(ValueError):
    """The rest of an epoch cannot be found, because its plan would be another."""

    def __init__(self, changes: str) -> None:
        super().__init__(
            f"{changes}\nTo go on, put back what changed and finish the epoch (at an "
            "epoch's end any change is accepted); or add --restart-epoch, to begin "
            "this epoch again as things are now; or --reset-dataloader, to go back "
            "to epoch 1"
        )
        self.changes = changes


def changed(epoch: int, changes: list[str]) -> ChangedError:
    return ChangedError(
        f"cannot resume in the middle of epoch {epoch} without repeating or skipping "
        "rows, because of what has changed:\n  " + "\n  ".join(changes)
    )


@contextlib.contextmanager
def restartable(epoch: int, is_allowed: bool) -> Iterator[None]:
    """Let ``--restart-epoch`` turn a change into a warning."""
    try:
        yield
    except ChangedError as error:
        if not is_allowed:
            raise
        logger.warning("%s\nStarting epoch %d again", error.changes, epoch)


def check_settings(
    iterator: Any, saved: dict[str, Any], seed_follows_epoch: bool
) -> bool:
    """Say whether all is as it was. In the middle of an epoch, it has to be."""
    if saved["version"] > POSITION_VERSION:
        raise ValueError(
            f"the checkpoint's data position has version {saved['version']}, and this "
            f"release reads up to {POSITION_VERSION}. Upgrade fairseq-ext, or pass "
            "--reset-dataloader"
        )
    before = dict(saved["settings"])
    if seed_follows_epoch:  # At an epoch's end, the saved seed is the last epoch's.
        epochs_on = iterator.epoch - saved["streams"]["epoch"]
        before["--seed"] = str(int(before["--seed"]) + epochs_on)
    changes = differences(before, iterator.settings(), _LABELS)
    if changes and "position" in saved:
        raise changed(iterator.epoch, changes)
    if changes:
        logger.warning(
            "from epoch %d on, the data has changed:\n  %s",
            *(iterator.epoch, "\n  ".join(changes)),
        )
        return False
    streams = saved["streams"]
    now = iterator.replays(streams["epoch"]) if streams["rows"] else {}
    for name, rows in streams["rows"].items():
        if now.get(name) != rows:
            raise ChangedError(
                f"the stream of corpus {name!r} gives other rows for epoch "
                f"{streams['epoch']} than it did before the restart. A stream must "
                "replay the same rows each time that it starts: seed it"
            )
    return True


def check_plan(epoch: int, saved: dict[str, Any], plan: Plan) -> None:
    if saved["plan"] != plan.fingerprint:
        cause = "the lengths or order of the rows, as by a `python` map or a task flag"
        raise changed(epoch, [cause])


def stock_position(iterator: Any, steps: int, config: Any) -> Position:
    """Return where a stock task stopped. Its epoch is finished in stock's order."""
    ranks, now = iterator.num_shards, iterator.settings()
    changes = []
    if not getattr(iterator.dataset, "is_as_stock", True):
        changes.append("the data: a stock task's in the checkpoint, a recipe's now")
    if config is None:
        logger.warning(
            "the checkpoint does not say how it made its batches; assuming the same "
            "batch size, seed and number of ranks as now"
        )
    else:
        ranks = config.distributed_training.distributed_world_size
        flags = dict(_STOCK_FLAGS)
        if not config.dataset.get("update_ordered_indices_seed"):
            flags["--seed"] = ("common", "seed")
        before = {
            flag: str(config[group][key])
            for flag, (group, key) in flags.items()
            if key in config[group]
        }
        changes += differences(before, {flag: now[flag] for flag in before}, _LABELS)
    position = iterator.start(iterator.shuffle, ranks)
    if not changes and (steps - 1) * ranks >= position.batches:
        changes.append(
            f"the data: it has {position.batches} batches, too few for step {steps}"
        )
    if changes:
        raise changed(iterator.epoch, changes)
    logger.info("finishing epoch %d in the stock task's order", iterator.epoch)
    return position.after(ranks, steps)
