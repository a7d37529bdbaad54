"""Saving the weights that ``adapt`` has set, each under its member's name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fairseq_ext.core.rules import Weights
from fairseq_ext.epochs.steering.rule import Adapted
from fairseq_ext.resume.saved import SavedAdapt


def _basis(rule: Weights) -> str:
    """Say how the recipe arrives at the weights that ``adapt`` starts from."""
    unit = "tokens" if rule.by_tokens else "rows"
    if rule.schedules is not None:
        return f"weights by {unit}"
    return f"temperature {rule.temperature[0][1]} by {unit}"


def saved_form(rule: Weights, state: Adapted) -> SavedAdapt:
    rows = zip(rule.names, state.start, state.weights, strict=True)
    return {
        "members": {name: {"start": start, "weight": now} for name, start, now in rows},
        "basis": _basis(rule),
        "variance": state.variance,
        "decided": state.decided,
    }


def restored(
    rule: Weights, start: list[float], saved: SavedAdapt
) -> tuple[Adapted, list[str]]:
    """Return the state to go on from, and the members that keep their weights.

    A member that is new, or whose weight the user has changed, starts from its share in
    the recipe. The others divide the rest in the proportions that they had reached.

    Args:
        start: The members' shares in today's recipe.
    """
    members = saved["members"]
    now = dict(zip(rule.names, start, strict=True))
    kept = [name for name in rule.names if name in members]
    before = [members[name]["start"] for name in kept]
    after = [now[name] for name in kept]
    if len(kept) < len(now) or not np.allclose(before, after):
        if saved["basis"] not in (None, _basis(rule)):
            kept = []
        elif rule.schedules is not None:  # Shares that follow the sizes are no edit.
            kept = [kept[at] for at in _in_proportion(before, after)]
    reached = sum(members[name]["weight"] for name in kept)
    if not reached:
        return Adapted(start, start, decided=saved["decided"]), []
    is_whole = len(kept) == len(now) == len(members)
    scale = 1 if is_whole else sum(now[name] for name in kept) / reached
    weights = {**now, **{name: members[name]["weight"] * scale for name in kept}}
    state = Adapted(start, list(weights.values()), saved["variance"], saved["decided"])
    return state, kept


def _in_proportion(before: Sequence[float], after: Sequence[float]) -> list[int]:
    """Return the members whose weights have not changed relative to one another.

    Adding or reweighing one member changes every share, but the others' all by the
    same factor. If no two share a factor, none can be told from an edit.
    """
    factors = {
        at: float(f"{new / old:.9g}")
        for at, (old, new) in enumerate(zip(before, after, strict=True))
        if old and new
    }
    groups: dict[float, list[int]] = {}
    for at, factor in factors.items():
        groups.setdefault(factor, []).append(at)
    largest = max(groups.values(), key=len, default=[])
    return largest if len(largest) > 1 or len(factors) == 1 else []
