"""The preview as a picture."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_ext.core.files import atomic_write
from fairseq_ext.epochs.report import Figures, largest, others, printable

# As many as matplotlib has colours.
MOST_NAMED = 10


def require_matplotlib() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from None
    return Figure


def groups(sizes: Mapping[str, float]) -> list[tuple[str, str, list[str]]]:
    """Return a label, a colour and the corpora for each thing to draw."""
    named, rest = largest(sizes, MOST_NAMED)
    found = [(name, f"C{number}", [name]) for number, name in enumerate(named)]
    return [*found, (others(rest), "0.8", rest)] if rest else found


def draw(
    path: Path, shares: dict[int, Figures], last: int, stages: list[Any], unit: str
) -> None:
    """Draw token shares over the epochs or updates, and each corpus's lengths."""
    figure = require_matplotlib()(figsize=(10, 3.4), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = sorted(shares)
    values = {
        name: np.array([100 * shares[e][name]["token_share"] for e in epochs])
        for name in shares[epochs[0]]
    }
    edges = np.array([*epochs, last + 1]) - 0.5 * (unit == "epoch")
    top, handles = np.zeros(len(epochs)), {}
    for label, colour, names in groups({n: v.max() for n, v in values.items()}):
        share = sum(values[name] for name in names)
        handles[label] = left.stairs(
            top + share, edges, baseline=top, fill=True, color=colour
        )
        top = top + share
        for stage in stages:
            corpora = [stage["corpora"][name] for name in names]
            if lengths := [corpus["lengths"] for corpus in corpora if corpus["rows"]]:
                rows, bins = (
                    np.sum([x["rows"] for x in lengths], 0),
                    lengths[0]["edges"],
                )
                density = 100 * rows / rows.sum() / np.diff(bins)
                right.stairs(density, bins, color=colour, linewidth=1.5)
                break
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
    finish(figure, handles, path)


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
