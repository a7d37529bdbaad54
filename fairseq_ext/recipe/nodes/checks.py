"""The checks that concern more than one key: of a mix, and of the whole recipe."""

from __future__ import annotations

import graphlib

from fairseq_ext.augment import CHANGES
from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.rules import schedule
from fairseq_ext.recipe.nodes.kinds import (
    FilesNode,
    MixNode,
    Node,
    RecordsNode,
    StoredNode,
)
from fairseq_ext.recipe.nodes.maps import swaps_sides
from fairseq_ext.recipe.nodes.tree import split_kind
from fairseq_ext.recipe.nodes.yaml_reader import suggestion


def check_splits(splits: dict[str, Node]) -> None:
    for split, root in splits.items():
        if root.has("weight"):
            raise ValueError(f"{root.context} has no siblings, so it takes no `weight`")
        for node in root.walk():
            if isinstance(node, MixNode):
                _check_shares(node)
                _check_steering(node, split, splits)
        for _, corpus, steps in root.mapped_corpora():
            _check_augment(corpus, swaps_sides(steps))
            _check_where(corpus)
    _check_held_out(splits)


def _check_shares(mix: MixNode) -> None:
    """A mix has ratios, or a weight for every corpus, or a temperature."""
    children = list(mix.children.values())
    if not children:
        raise ValueError(f"{mix.context}: `corpora` is empty")
    weighted = [child for child in children if child.has("weight")]
    for child in children:
        if child.has("ratio") and mix.is_weighted:
            if mix.weighting_keys:
                cause = f"`{mix.weighting_keys[0]}`"
            else:
                cause = f"the `weight` of {weighted[0].name!r}"
            raise ValueError(
                f"{child.context} has a `ratio`, but {cause} makes its mix a "
                "weighted one. A mix uses ratios or weights, never both: put the "
                "corpora with ratios in a `corpora` of their own"
            )
        if weighted and not child.has("weight"):
            raise ValueError(
                f"{child.context} has no `weight`, but {weighted[0].name!r} has. Give "
                "every corpus of the mix a weight"
            )
    if weighted and mix.has("temperature"):
        raise ValueError(
            f"{weighted[0].context} has a `weight`, but its mix makes the weights "
            "from `temperature`. Remove one of the two"
        )


def _check_steering(mix: MixNode, split: str, splits: dict[str, Node]) -> None:
    is_steered = _check_schedules(mix) or mix.adapt is not None
    if is_steered and split_kind(split) != "train":
        raise ValueError(
            f"{mix.context} changes by the update, but only a training split "
            "can: scores must be of the same rows each time"
        )
    if mix.adapt is not None:
        with errors_from(f"{mix.line_of('adapt')}: `adapt`"):
            _check_adapt_target(mix.adapt["toward"], splits)


def _check_schedules(mix: MixNode) -> bool:
    """Check a mix's schedules, and say whether any changes at an update."""
    by_updates, has_steps = mix.schedule_by == "updates", False
    schedules = [("temperature", mix.temperature, mix.line_of("temperature"))]
    for child in mix.children.values():
        schedules.append(("weight", child.weight, child.line_of("weight")))
    for name, given, line in schedules:
        if given is None:
            continue
        if isinstance(given, dict) and not by_updates and min(given, default=0) != 1:
            raise ValueError(
                f"{line}: a schedule names each epoch once, from 1, as in "
                "{1: 3, 5: 0}. For one by updates, give its mix `schedule_by: updates`"
            )
        with errors_from(line):
            steps = schedule(given, f"`{name}`", by_updates, positive=name != "weight")
        has_steps |= len(steps) > 1
    return by_updates and has_steps


def _check_adapt_target(toward: str, splits: dict[str, Node]) -> None:
    split, _, corpus = toward.partition("/")
    # A split that the recipe lacks may yet be in the data folder.
    if split not in splits and split_kind(split) is None:
        raise ValueError(f"there is no split `{split}`. {suggestion(split, splits)}")
    if split in splits and corpus:
        names = [node.name for node in splits[split].walk()][1:]
        if corpus not in names:
            raise ValueError(
                f"`{split}` has no corpus `{corpus}`. {suggestion(corpus, names)}"
            )


def _check_augment(node: Node, is_swapped: bool) -> None:
    if not node.augment:
        return
    if not isinstance(node, FilesNode):
        raise ValueError(
            f"{node.line_of('augment')}: `augment` changes the raw text of `text` and "
            f"`records`, but corpus {node.name!r} is `{node.kind}`. Give its text "
            "instead, or exempt it from its mix's changes with `augment: []`"
        )
    for change in node.augment if is_swapped else ():
        if not change.field and not CHANGES[change.name].changes_all_fields:
            raise ValueError(
                f"{change.where}: `{change.name}` changes the source of {node.name!r}, "
                "which `swap` then makes the target, so the model would learn to write "
                "that noise. Read the corpus the other way round with `pair`, or give "
                "the change a `field`"
            )


def _check_where(node: Node) -> None:
    if isinstance(node, RecordsNode) or not isinstance(node, StoredNode):
        return
    if node.conditions and node.columns is None:
        raise ValueError(
            f"{node.line_of('where')}: `where` goes with `records`, or with `columns`, "
            f"a table that has a row for each line. Corpus {node.name!r} has neither"
        )


def _check_held_out(splits: dict[str, Node]) -> None:
    """No split's ``not_in`` may lead back to that split."""
    needs = {
        split: [name for node in root.walk() for name in node.held_out]
        for split, root in splits.items()
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        raise ValueError(
            f"{splits[circle[0]].where}: `not_in` goes in a circle: "
            f"{', '.join(circle)}. Keep it on the split that should lose the rows"
        ) from None
