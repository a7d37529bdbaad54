"""Reading and checking the keys that change a mix during a run."""

from __future__ import annotations

from typing import Any

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.rules import Adapt, schedule
from fairseq_ext.recipe.nodes.tree import Node, split_kind
from fairseq_ext.recipe.nodes.yaml_reader import Value, suggestion

_ADAPT = {
    "toward": lambda value: value.text("a split, as in valid or valid/news").strip(),
    "every": Value.integer,
    "rate": Value.number,
    "rows": Value.integer,
    "floor": Value.number,
}


def read_schedule(value: Value) -> Any:
    """Return a number, or a dict of them by epoch or update."""
    if not value.is_mapping:
        return value.number()
    numbers = [entry.number() for entry in value.entries().values()]
    steps = dict(zip((key.integer(0) for key in value.keys()), numbers, strict=False))  # noqa: SIM118
    if len(steps) < len(numbers):
        raise value.error("a schedule names each epoch or update once")
    return steps


def read_adapt(value: Value) -> dict[str, Any]:
    """Return the settings of ``adapt``. A split's name alone will do."""
    entries = value.entries(_ADAPT) if value.is_mapping else {"toward": value}
    if "toward" not in entries:
        raise value.error("`adapt` needs `toward`, as in {toward: valid}")
    settings = {key: _ADAPT[key](entry) for key, entry in entries.items()}
    with errors_from(value.where):
        Adapt.of(settings)
    return settings


def check_schedules(splits: dict[str, Node]) -> None:
    for split, root in splits.items():
        for mix in (node for node in root.walk() if node.children):
            is_steered = _check_steps(mix) or "adapt" in mix.options
            if is_steered and split_kind(split) != "train":
                raise ValueError(
                    f"{mix.context} changes by the update, but only a training split "
                    "can: scores must be of the same rows each time"
                )
            if "adapt" in mix.options:
                with errors_from(f"{mix.lines['adapt']}: `adapt`"):
                    _check_target(mix.options["adapt"]["toward"], splits)


def _check_steps(mix: Node) -> bool:
    """Check a mix's schedules, and say whether any goes by the update."""
    by_updates, has_steps = mix.options.get("schedule_by") == "updates", False
    for node, key in (
        (mix, "temperature"),
        *((c, "weight") for c in mix.children.values()),
    ):
        given = node.options.get(key, 1)
        if isinstance(given, dict) and not by_updates and min(given, default=0) != 1:
            raise ValueError(
                f"{node.lines[key]}: a schedule names each epoch once, from 1, as in "
                "{1: 3, 5: 0}. For one by updates, give its mix `schedule_by: updates`"
            )
        with errors_from(node.lines.get(key, node.where)):
            steps = schedule(given, f"`{key}`", by_updates, positive=key != "weight")
        has_steps |= len(steps) > 1
    return by_updates and has_steps


def _check_target(toward: str, splits: dict[str, Node]) -> None:
    """A split that the recipe lacks may yet be in the data folder."""
    split, _, corpus = toward.partition("/")
    if split not in splits and split_kind(split) is None:
        raise ValueError(f"there is no split `{split}`. {suggestion(split, splits)}")
    if split in splits and corpus:
        names = [node.name for node in splits[split].walk()][1:]
        if corpus not in names:
            raise ValueError(
                f"`{split}` has no corpus `{corpus}`. {suggestion(corpus, names)}"
            )
