"""The plots of ``preview`` and ``report``."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fairseq_ext.core.errors import printable
from fairseq_ext.core.files import atomic_write
from fairseq_ext.planning.figures import Figures, largest, others
from fairseq_ext.preview.history import TRAINING, History

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

#: The corpora that get a colour and a name: as many as matplotlib has colours.
_MOST_NAMED = 10
_GREY = "0.8"
#: For the figures of a log that are drawn: the title, the unit, and a factor.
_PANELS = {
    "share": ("Share of tokens", "%", 100),
    "weight": ("Weights", "%", 100),
    "nll_loss": ("Loss", "bits a token", 1),
    "accuracy": ("Accuracy", "%", 1),
    "wer": ("Word error rate", "%", 1),
}


def require_matplotlib() -> type[Figure]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from None
    return Figure


def _groups(sizes: Mapping[str, float]) -> list[tuple[str, str, list[str]]]:
    """Return a label, a colour and the corpora for each entry of the legend."""
    named, rest = largest(sizes, _MOST_NAMED)
    found = [(name, f"C{number}", [name]) for number, name in enumerate(named)]
    return [*found, (others(rest), _GREY, rest)] if rest else found


def draw_preview(
    path: Path, shares: dict[int, Figures], last: int, stages: list[Figures], unit: str
) -> None:
    """Draw token shares over the epochs or updates, and each corpus's lengths.

    Args:
        shares: The corpora's figures from each epoch or update at which they change.
        last: The last epoch or update to draw.
        stages: Figures with lengths. A corpus's come from the first that has its rows.
        unit: ``epoch`` or ``update``.
    """
    figure = require_matplotlib()(figsize=(10, 3.4), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = sorted(shares)
    values = {
        name: np.array([100 * shares[e][name]["token_share"] for e in epochs])
        for name in shares[epochs[0]]
    }
    edges = np.array([*epochs, last + 1]) - 0.5 * (unit == "epoch")
    top = np.zeros(len(epochs))
    handles: dict[str, Artist] = {}
    for label, colour, names in _groups({n: v.max() for n, v in values.items()}):
        share = sum(values[name] for name in names)
        handles[label] = left.stairs(
            top + share, edges, baseline=top, fill=True, color=colour
        )
        top = top + share
        for stage in stages:
            corpora = [stage[name] for name in names]
            if lengths := [corpus["lengths"] for corpus in corpora if corpus["rows"]]:
                rows = np.sum([histogram["rows"] for histogram in lengths], axis=0)
                bins = lengths[0]["edges"]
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
    _save(figure, handles, path)


def draw_history(path: Path, history: History) -> None:
    """Draw the shares in training, and the scores in training and in validation."""
    panels = [
        (split, kind, series)
        for split, kinds in history.splits.items()
        for kind, series in kinds.items()
        if series and kind in _PANELS and (kind != "share" or split == TRAINING)
    ]
    rows = max(-(-len(panels) // 2), 1)
    size = 10, 3.2 * rows
    figure = require_matplotlib()(figsize=size, dpi=110, layout="constrained")
    styles = _line_styles(history)
    handles: dict[str, Artist] = {}
    unnamed: dict[str, Artist] = {}
    for number, (split, kind, series) in enumerate(panels):
        axes = figure.add_subplot(rows, 2, number + 1)
        title, unit, factor = _PANELS[kind]
        for name, values in series.items():
            [line] = axes.plot(
                list(values),
                factor * np.array(list(values.values())),
                styles.get(name, _GREY),
                zorder=2 if name in styles else 1,
                marker="." if len(values) < 20 else None,
            )
            (handles if name in styles else unnamed)[name] = line
        axes.set_title(f"{title}, {printable(split)}", parse_math=False)
        axes.set(xlabel="update", ylabel=unit)
        axes.set_ylim(bottom=0 if unit == "%" else None)
    if unnamed:
        handles[others(list(unnamed))] = next(iter(unnamed.values()))
    _save(figure, handles, path)


def _line_styles(history: History) -> dict[str, str]:
    """Return a style for the largest corpora of training, and for those of validation.

    Colours are used a second time with dashes, so both kinds have room in the legend.
    """
    shares = history.splits.get(TRAINING, {}).get("share", {})
    trained = sorted(shares, key=lambda name: -sum(shares[name].values()))
    validated: list[str] = []
    for split, kinds in history.splits.items():
        names = trained if split == TRAINING else validated
        names += [name for series in kinds.values() for name in series]
    first = list(dict.fromkeys(trained))[:_MOST_NAMED]
    named = list(dict.fromkeys([*first, *validated]))[: 2 * _MOST_NAMED]
    return {
        name: f"C{number % _MOST_NAMED}" + ("-" if number < _MOST_NAMED else "--")
        for number, name in enumerate(named)
    }


def _save(figure: Figure, handles: Mapping[str, Artist], path: Path) -> None:
    """Add a legend of the corpora's names, and write the file."""
    legend = figure.legend(
        list(handles.values()),
        ["x"] * len(handles),
        loc="outside right upper",
        frameon=False,
    )
    # The names are set now, as `legend` hides one that starts with _. $ is not maths.
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set(text=printable(name), parse_math=False)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix.lstrip(".") or "png")
