"""Deciding whether a saved position still holds, and saying what has changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fairseq_ext.core.errors import printable
from fairseq_ext.planning.plan import Plan
from fairseq_ext.resume.saved import SavedPosition

THEN_AND_NOW = ("in the checkpoint", "now")
_MOST_DIFFERENCES = 10
_STOCK_FLAGS = {
    "--max-tokens": ("dataset", "max_tokens"),
    "--batch-size": ("dataset", "batch_size"),
    "--required-batch-size-multiple": ("dataset", "required_batch_size_multiple"),
    "--grouped-shuffling": ("dataset", "grouped_shuffling"),
}


class ChangedError(ValueError):
    """A saved position does not hold for the data and the settings as they are now."""

    def __init__(self, changes: str) -> None:
        super().__init__(
            f"{changes}\nTo go on, put back what changed and finish the epoch (at an "
            "epoch's end any change is accepted); or add --restart-epoch, to begin "
            "this epoch again as things are now; or --reset-dataloader, to go back "
            "to epoch 1"
        )
        #: The message without the advice, which names flags of fairseq-train.
        self.changes = changes


@dataclass
class Carryover:
    """What each corpus keeps of a saved position, by name and in words for the log."""

    #: For each corpus that keeps its cursor, what is left of its pass.
    kept: dict[str, str] = field(default_factory=dict)
    #: For each of the others, why it does not.
    lost: dict[str, str] = field(default_factory=dict)
    #: What became of each weight that ``adapt`` had set, and whether any was lost.
    weights: dict[str, str] = field(default_factory=dict)
    is_reweighed: bool = False

    def lines(self, kept_as: str = "keeps its place") -> dict[str, str]:
        notes = {name: f"{kept_as}: {left}" for name, left in self.kept.items()}
        notes |= self.lost
        for name, weight in self.weights.items():
            notes[name] = f"{notes[name]}; {weight}" if name in notes else weight
        return {name: f"corpus {name!r} {note}" for name, note in notes.items()}


def listed(lines: list[str]) -> str:
    """Return indented lines, each after a newline. Names in them stay text."""
    return "".join(f"\n  {printable(line)}" for line in lines)


def changed(epoch: int, changes: list[str]) -> ChangedError:
    return ChangedError(
        f"cannot resume in the middle of epoch {epoch} without repeating or skipping "
        f"rows, because of what has changed:{listed(changes)}"
    )


def differences(
    before: dict[str, str], now: dict[str, str], labels: tuple[str, str] = THEN_AND_NOW
) -> list[str]:
    """Return a line for each setting that differs, or for the first few of many."""
    found = [
        f"{key}: {before.get(key, 'none')} {labels[0]}, {now.get(key, 'none')} "
        f"{labels[1]}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
        and not _only_says_header(key, before.get(key), now.get(key))
    ]
    if (more := len(found) - _MOST_DIFFERENCES) > 2:
        return [*found[:_MOST_DIFFERENCES], f"{more} more"]
    return found


def _only_says_header(key: str, before: str | None, now: str | None) -> bool:
    """Say whether a table has gained ``header: true``, which 0.3.0 assumed."""
    return key.startswith("`header` of ") and (before, now) == (None, "True")


def check_plan(epoch: int, saved: SavedPosition, plan: Plan) -> None:
    if saved["plan"] != plan.fingerprint:
        cause = "the lengths or order of the rows, as by a `python` map or a task flag"
        raise changed(epoch, [cause, *saved.get("notes", ())])


def check_streams(saved: SavedPosition, replays: dict[str, str]) -> None:
    """Raise unless each stream gave the rows that it gave before the restart."""
    streams = saved["streams"]
    for name, rows in streams["rows"].items():
        if replays.get(name) != rows:
            raise ChangedError(
                f"the stream of corpus {name!r} gives other rows for epoch "
                f"{streams['epoch']} than it did before the restart. A stream must "
                "replay the same rows each time that it starts: seed it"
            )


def stock_differences(config: Any, now: dict[str, str]) -> list[str]:
    """Compare the batch flags in a stock task's checkpoint with today's settings."""
    flags = dict(_STOCK_FLAGS)
    if not config.dataset.get("update_ordered_indices_seed"):
        flags["--seed"] = ("common", "seed")
    before = {
        flag: str(config[group][key])
        for flag, (group, key) in flags.items()
        if key in config[group]
    }
    return differences(before, {flag: now[flag] for flag in before})
