"""Each corpus's share, weight and scores over a run, read from its JSON log."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import yaml

from fairseq_ext.core.errors import printable
from fairseq_ext.core.lengths import evenly
from fairseq_ext.core.plain_text import aligned

#: The figures that are logged by corpus, and how each is printed.
KINDS = {
    "share": "{:.1%}",
    "weight": "{:.1%}",
    "nll_loss": "{:.3f}",
    "bleu": "{:.2f}",
    "accuracy": "{:.2f}",
    "wer": "{:.2f}",
}
TRAINING = "training"
_MOST_COLUMNS = 6

#: Values by corpus, and then by update.
Series = dict[str, dict[int, float]]


@dataclass
class History:
    """For training and each validation split, a series of each of the ``KINDS``."""

    splits: dict[str, dict[str, Series]] = field(default_factory=dict)

    @classmethod
    def of(cls, lines: Iterable[str]) -> History:
        history, reached = cls(), 0
        for line in lines:
            if "num_updates" not in line or "{" not in line:
                continue
            with contextlib.suppress(ValueError, StopIteration, TypeError):
                # --log-file omits the logger's name, so a key's prefix gives the split.
                stats = json.JSONDecoder().raw_decode(line, line.index("{"))[0]
                key = next(key for key in stats if key.endswith("num_updates"))
                prefix, update = key.removesuffix("num_updates"), int(float(stats[key]))
                if not prefix and update <= reached:
                    # The run was resumed from an earlier checkpoint.
                    history._forget_from(update)
                reached = reached if prefix else update
                history._add(prefix, update, stats)
        epochs = history.splits.pop("train", {})
        if epochs and not history.splits.get(TRAINING):
            # Epochs shorter than --log-interval log only at their ends.
            history.splits = {TRAINING: epochs, **history.splits}
        return history

    def _add(self, prefix: str, update: int, stats: dict[str, Any]) -> None:
        for key, value in stats.items():
            kind, _, name = key.removeprefix(prefix).partition("/")
            if kind in KINDS and name and value not in (None, "None"):
                split = self.splits.setdefault(prefix[:-1] or TRAINING, {})
                split.setdefault(kind, {}).setdefault(name, {})[update] = float(value)

    def _forget_from(self, update: int) -> None:
        for series in (s for kinds in self.splits.values() for s in kinds.values()):
            for name, values in list(series.items()):
                series[name] = {at: v for at, v in values.items() if at < update}
                if not series[name]:
                    del series[name]

    def tables(self) -> list[str]:
        """Return a table of each series, at a few updates from first to last."""
        found = []
        for split, kinds in self.splits.items():
            names = dict.fromkeys(name for kind in kinds.values() for name in kind)
            where = "in training" if split == TRAINING else f"on {printable(split)}"
            for kind, form in KINDS.items():
                series = kinds.get(kind)
                # A validation split has the same shares each time.
                if series and (kind != "share" or split == TRAINING):
                    ordered = {name: series[name] for name in names if name in series}
                    found.append(f"{kind}, {where}\n{_table(ordered, form)}")
        return found

    def last_weights(self) -> str | None:
        """Return the weights that ``adapt`` set last, nested as a recipe has them."""
        weights = self.splits.get(TRAINING, {}).get("weight")
        if not weights:
            return None
        last = max(max(values) for values in weights.values())
        top: dict[str, Any] = {}
        for name, values in weights.items():
            if last not in values:  # The corpus was removed from the recipe.
                continue
            node = top
            for part in name.split("/"):
                node = node.setdefault("corpora", {}).setdefault(part, {})
            node["weight"] = float(f"{values[last]:.3g}")
        return yaml.safe_dump(
            top, default_flow_style=None, sort_keys=False, allow_unicode=True
        )


def _table(series: Series, form: str) -> str:
    updates = sorted({update for values in series.values() for update in values})
    shown = [updates[at] for at in evenly(len(updates), _MOST_COLUMNS)]
    rows = [
        [name, *(form.format(values[at]) if at in values else "-" for at in shown)]
        for name, values in series.items()
    ]
    return aligned([["update", *(f"{at:,}" for at in shown)], *rows])
