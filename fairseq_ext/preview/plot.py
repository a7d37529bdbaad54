"""The preview as a picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.core.files import atomic_write
from fairseq_ext.epochs.report import Figures, printable

MOST_NAMED = 10


def require_matplotlib() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from None
    return Figure


def draw(
    path: Path, shares: dict[int, Figures], last: int, stages: list[Any], unit: str
) -> None:
    """Draw token shares over the epochs or updates, and each corpus's lengths."""
    figure = require_matplotlib()(figsize=(10, 3.4), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = sorted(shares)
    names = list(shares[epochs[0]])
    values = np.array(
        [[shares[e][name]["token_share"] for e in epochs] for name in names]
    )
    edges = np.array([*epochs, last + 1]) - 0.5 * (unit == "epoch")
    top, handles = np.zeros(len(epochs)), []
    for number, (name, share) in enumerate(zip(names, 100 * values, strict=True)):
        colour = f"C{number % 10}"
        handles.append(
            left.stairs(top + share, edges, baseline=top, fill=True, color=colour)
        )
        top = top + share
        drawn = [
            stage["corpora"][name] for stage in stages if stage["corpora"][name]["rows"]
        ]
        if drawn:
            rows, bins = (
                np.array(drawn[0]["lengths"][key]) for key in ("rows", "edges")
            )
            right.stairs(
                100 * rows / rows.sum() / np.diff(bins),
                bins,
                color=colour,
                linewidth=1.5,
            )
    left.set(title="Share of tokens", xlabel=unit, ylabel="%", ylim=(0, 100))
    left.set_xlim(edges[0], edges[-1])
    left.xaxis.get_major_locator().set_params(integer=True)
    right.set(
        title="Row lengths",
        xlabel="tokens in the longer side",
        ylabel="% of rows",
        xscale="log",
    )
    right.xaxis.set_major_formatter("{x:g}")
    finish(figure, dict(zip(names[:MOST_NAMED], handles, strict=False)), path)


def finish(figure: Any, handles: dict[str, Any], path: Path) -> None:
    """Add a legend of the corpora's names, and write the file."""
    legend = figure.legend(
        list(handles.values()),
        ["x"] * len(handles),
        loc="outside right upper",
        frameon=False,
    )
    # Set afterwards: matplotlib hides a name that starts with _, and reads $ as maths.
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set(text=printable(name), parse_math=False)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix.lstrip(".") or "png")
