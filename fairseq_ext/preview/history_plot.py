"""A run's history as a picture."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fairseq_ext.preview.history import TRAINING, History
from fairseq_ext.preview.plot import MOST_NAMED, finish, require_matplotlib


def draw(path: Path, history: History) -> None:
    """Draw the shares in training, and the losses in training and in validation."""
    panels = [
        (split, kind, series)
        for split, kinds in history.splits.items()
        for kind, series in kinds.items()
        if kind != "bleu" and (kind != "share" or split == TRAINING)
    ]
    rows = -(-len(panels) // 2)
    figure = require_matplotlib()(
        figsize=(10, 3.2 * rows), dpi=110, layout="constrained"
    )
    # The largest corpora get a colour and a name. The others are grey.
    shares = history.splits.get(TRAINING, {}).get("share", {})
    names = sorted(shares, key=lambda name: -sum(shares[name].values()))
    names = list(dict.fromkeys([*names, *(n for *_, series in panels for n in series)]))
    colours = {name: f"C{number}" for number, name in enumerate(names[:MOST_NAMED])}
    handles = {}
    for number, (split, kind, series) in enumerate(panels):
        axes = figure.add_subplot(rows, 2, number + 1)
        is_loss = kind == "nll_loss"
        for name, values in series.items():
            [line] = axes.plot(
                list(values),
                np.array(list(values.values())) * (1 if is_loss else 100),
                color=colours.get(name, "0.8"),
                zorder=2 if name in colours else 1,
                marker="." if len(values) < 20 else None,
            )
            if name in colours:
                handles[name] = line
        title = {"share": "Share of tokens", "weight": "Weights"}.get(kind, "Loss")
        axes.set_title(f"{title}, {split}", parse_math=False)
        axes.set(xlabel="update", ylabel="bits a token" if is_loss else "%")
        axes.set_ylim(bottom=None if is_loss else 0)
    finish(figure, handles, path)
