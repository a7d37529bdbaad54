"""What a run's JSON log says of each corpus."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import yaml

from fairseq_ext.epochs.report import aligned

KINDS = ("share", "weight", "nll_loss", "bleu")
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
                # A log from --log-file has no logger's name, so the keys must tell.
                stats = json.JSONDecoder().raw_decode(line, line.index("{"))[0]
                key = next(key for key in stats if key.endswith("num_updates"))
                prefix, update = key.removesuffix("num_updates"), int(float(stats[key]))
                if not prefix and update <= reached:
                    history._forget_from(update)  # The run was resumed from before.
                reached = reached if prefix else update
                history._add(prefix, update, stats)
        epochs = history.splits.pop("train", {})
        if epochs and not history.splits.get(TRAINING):  # It has no line in between.
            history.splits = {TRAINING: epochs, **history.splits}
        return history

    def _add(self, prefix: str, update: int, stats: dict[str, Any]) -> None:
        for key, value in stats.items():
            kind, _, name = key.removeprefix(prefix).partition("/")
            if kind in KINDS and name and value not in (None, "None"):
                split = self.splits.setdefault(prefix[:-1] or TRAINING, {})
                split.setdefault(kind, {}).setdefault(name, {})[update] = float(value)

    def _forget_from(self, update: int) -> None:
        for kinds in self.splits.values():
            for values in (v for series in kinds.values() for v in series.values()):
                for later in [at for at in values if at >= update]:
                    del values[later]

    def tables(self) -> list[str]:
        """Return a table of each series, at a few updates from first to last."""
        found = []
        for split, kinds in self.splits.items():
            names = dict.fromkeys(name for kind in kinds.values() for name in kind)
            for kind in (k for k in KINDS if k in kinds):
                if kind == "share" and split != TRAINING:
                    continue  # They are the same each time.
                updates = sorted({at for own in kinds[kind].values() for at in own})
                last = len(updates) - 1
                steps = range(_MOST_COLUMNS) if updates else ()
                shown = sorted(
                    {updates[n * last // (_MOST_COLUMNS - 1)] for n in steps}
                )
                form = {"nll_loss": "{:.3f}", "bleu": "{:.2f}"}.get(kind, "{:.1%}")
                rows = [
                    [
                        name,
                        *(form.format(own[at]) if at in own else "-" for at in shown),
                    ]
                    for name in names
                    if (own := kinds[kind].get(name)) is not None
                ]
                table = aligned([["update", *(f"{at:,}" for at in shown)], *rows])
                found.append(
                    f"{kind}, {'in' if split == TRAINING else 'on'} {split}\n{table}"
                )
        return found

    def last_weights(self) -> str | None:
        """Return the weights that ``adapt`` set last, nested as a recipe has them."""
        top: dict[str, Any] = {}
        for name, values in self.splits.get(TRAINING, {}).get("weight", {}).items():
            node = top
            for part in name.split("/"):
                node = node.setdefault("corpora", {}).setdefault(part, {})
            node["weight"] = float(f"{values[max(values)]:.3g}") if values else 0
        if not top:
            return None
        return yaml.safe_dump(
            top, default_flow_style=None, sort_keys=False, allow_unicode=True
        )
