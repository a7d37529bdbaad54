"""What an epoch holds of each corpus, as figures and as a table."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.errors import printable
from fairseq_ext.core.lengths import BLOCK_ROWS, counted, counted_field
from fairseq_ext.core.plain_text import aligned, plural
from fairseq_ext.corpus.length_limit import LENGTH_LIMIT
from fairseq_ext.corpus.traits import MixKind
from fairseq_ext.corpus.view import DatasetView, Drop
from fairseq_ext.planning.plan import tally

Figures = dict[str, dict[str, Any]]
#: A mix may have a thousand corpora, and a table is to fit on a screen.
MOST_LISTED = 30
_MOST_WARNINGS = 10


def count_rows(dataset: DatasetView, rows: np.ndarray, epoch: int) -> np.ndarray:
    """Return, for each corpus, how many of ``rows`` it has and their tokens."""
    counts = np.zeros((len(dataset.corpora), 2), np.int64)
    for start in range(0, len(rows), BLOCK_ROWS):
        part = rows[start : start + BLOCK_ROWS]
        tokens = counted(dataset.lengths(part, epoch))
        tally(counts, dataset.corpus_of(part, epoch), tokens)
    return with_all_tokens(counts, dataset, rows, epoch)


def with_all_tokens(
    counts: np.ndarray, dataset: DatasetView, rows: np.ndarray, epoch: int
) -> np.ndarray:
    """Count a corpus's tokens by themselves if it lacks the others' counted field."""
    counts = counts.copy()
    for number in np.flatnonzero((counts[:, 0] > 0) & (counts[:, 1] == 0)):
        own = rows[dataset.corpus_of(rows, epoch) == number]
        counts[number, 1] = counted(dataset.lengths(own, epoch)).sum()
    return counts


def is_text(corpus: DatasetView, epoch: int) -> bool:
    """Say whether a speech task's corpus counts tokens, and not samples or frames."""
    first = np.arange(min(len(corpus), 1))
    return counted_field(corpus.lengths(first, epoch)) in corpus.padding


def corpus_figures(
    dataset: DatasetView,
    counts: np.ndarray,
    epoch: int,
    units_per_second: float | None,
    *,
    skipped: Mapping[str, np.ndarray] | None = None,
    unread: np.ndarray | None = None,
) -> Figures:
    """Return each corpus's figures, from the ``counts`` of a plan or of several.

    Args:
        skipped: By flag, the rows and tokens that it takes from each corpus.
        unread: The rows and tokens of each stream's window that are never drawn. By
            default they follow from the counts.
    """
    skipped = skipped or {}
    if unread is None:
        unread = _unread(dataset, counts, epoch)
    planned = counts[:, :2] - sum(skipped.values())
    totals = np.maximum(planned.sum(axis=0), 1)
    figures, is_whole = {}, dataset.mix_kind == MixKind.PASSES
    earlier: list[list[Drop]] = [[] for _ in counts]
    for number, drop in dataset.corpus_drops(epoch):
        earlier[number].append(drop)
    for number, (name, corpus) in enumerate(dataset.corpora.items()):
        rows, tokens = planned[number].tolist()
        used, _, *long = counts[number].tolist()
        passes = (used + long[0]) / max(len(corpus), 1)
        if is_whole and passes > 1:  # Count a long row once, not each use.
            long = [round(amount / passes) for amount in long]
        drops: dict[str, dict[str, int]] = {}
        for drop in (
            *earlier[number],
            Drop(LENGTH_LIMIT, *long),
            Drop("rest of the window", *unread[number].tolist()),
            *(Drop(flag, *own[number].tolist()) for flag, own in skipped.items()),
        ):
            if drop.rows:
                entry = drops.setdefault(drop.reason, {"rows": 0, "tokens": 0})
                entry["rows"] += drop.rows
                entry["tokens"] += drop.tokens
        figures[name] = {
            "rows": rows,
            "tokens": tokens,
            "row_share": rows / int(totals[0]),
            "token_share": tokens / int(totals[1]),
            "passes": passes if rows else 0.0,
            "drops": drops,
        }
        if units_per_second:
            units = 0 if tokens and is_text(corpus, epoch) else tokens
            figures[name]["hours"] = units / units_per_second / 3600
    return figures


def _unread(dataset: DatasetView, counts: np.ndarray, epoch: int) -> np.ndarray:
    """Count the unread rows of streams, which the next epoch's rows replace."""
    unread = np.zeros((len(counts), 2), np.int64)
    for number, corpus in enumerate(dataset.corpora.values()):
        rows, tokens = counts[number, :2] + counts[number, 2:]
        if corpus.traits.rows_vary and rows < len(corpus):
            unread[number] = len(corpus) - rows, corpus.token_moments(epoch)[0] - tokens
    return unread


_COLUMNS = {
    "rows": ("rows", "{:,}"),
    "row_share": ("share", "{:.1%}"),
    "tokens": ("tokens", "{:,}"),
    "token_share": ("share", "{:.1%}"),
    "hours": ("hours", "{:,.3f}"),
    "passes": ("passes", "{:.2f}"),
    "unknown_rate": ("unknown", "{:.2%}"),
}


def largest(sizes: Mapping[str, float], most: int) -> tuple[list[str], list[str]]:
    """Split names into those to list and those to sum up, for ``most`` lines in all."""
    if len(sizes) <= most:
        return list(sizes), []
    names = sorted(sizes, key=lambda name: -sizes[name])
    return names[: most - 1], names[most - 1 :]


def others(names: Sequence[str]) -> str:
    return f"({len(names):,} others)"


def few(warnings: Sequence[str]) -> list[str]:
    """Return the first warnings: one cause may give every corpus the same."""
    if (more := len(warnings) - _MOST_WARNINGS) < 2:
        return list(warnings)
    last = f"{more:,} more such warnings; `fairseq-ext preview --json` has them all"
    return [*warnings[:_MOST_WARNINGS], last]


def _together(corpora: Sequence[dict[str, Any]]) -> dict[str, Any]:
    added = ("rows", "row_share", "tokens", "token_share", "hours")
    total = {key: sum(c[key] for c in corpora) for key in added if key in corpora[0]}
    rated = [c for c in corpora if c.get("unknown_rate") is not None]
    if tokens := sum(c["tokens"] for c in rated):
        unknown = sum(c["unknown_rate"] * c["tokens"] for c in rated)
        total["unknown_rate"] = unknown / tokens
    drops: dict[str, Counter[str]] = defaultdict(Counter)
    for corpus in corpora:
        for reason, drop in corpus["drops"].items():
            drops[reason].update(drop)
    return {**total, "drops": drops}


def mix_table(figures: Figures) -> str:
    """Return a line for each corpus or, of many, for the largest and for the rest."""
    named, rest = largest({n: f["tokens"] for n, f in figures.items()}, MOST_LISTED)
    if not rest:
        return _table(figures)
    listed = {name: figures[name] for name in named}
    listed[others(rest)] = _together([figures[name] for name in rest])
    # Small corpora are the ones that a mix repeats too often.
    busiest = max(rest, key=lambda name: figures[name]["passes"])
    return (
        f"{_table(listed)}\nOf the others, {printable(busiest)} has the most passes: "
        f"{figures[busiest]['passes']:.2f}. `fairseq-ext preview --json` lists them all"
    )


def _table(figures: Figures) -> str:
    keys = [k for k in _COLUMNS if any(f.get(k) is not None for f in figures.values())]
    rows = [["corpus", *(_COLUMNS[key][0] for key in keys), "dropped"]]
    for name, corpus in figures.items():
        cells = [
            "-" if corpus.get(key) is None else _COLUMNS[key][1].format(corpus[key])
            for key in keys
        ]
        drops = "; ".join(
            f"{reason}: {plural(drop['rows'], 'row')}"
            # Rows that are dropped from a table are never tokenised.
            + (f", {plural(drop['tokens'], 'token')}" if drop["tokens"] else "")
            for reason, drop in corpus["drops"].items()
        )
        rows.append([name, *cells, drops or "-"])
    return aligned(rows, left=(0, len(keys) + 1))
