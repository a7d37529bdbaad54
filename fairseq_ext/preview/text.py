"""The preview as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fairseq_ext.epochs.report import MOST_LISTED, few, largest, mix_table, printable

_EXAMPLE_WIDTH = 100


def _epoch(title: str, figures: dict[str, Any]) -> Iterator[str]:
    summary = (
        f"{title}: {figures['rows']:,} rows in {figures['batches']:,} batches, "
        f"{figures['padding']:.1%} padding"
    )
    if figures["ranks"] > 1:
        summary += (
            f", {figures['rank_imbalance']:.1%} imbalance on {figures['ranks']} ranks"
        )
    yield summary
    yield mix_table(figures["corpora"])
    warnings = [w for c in figures["corpora"].values() for w in c.get("warnings", ())]
    yield from (f"warning: {text}" for text in few(warnings))


def _examples(corpora: dict[str, Any]) -> Iterator[str]:
    sizes = {name: corpus["tokens"] for name, corpus in corpora.items()}
    for name in largest(sizes, MOST_LISTED)[0]:
        corpus = corpora[name]
        if any(corpus.get("examples", ())):
            yield f"  {printable(name)}"
        for example in corpus.get("examples", ()):
            for field, text in example.items():
                cut = (
                    text
                    if len(text) <= _EXAMPLE_WIDTH
                    else text[:_EXAMPLE_WIDTH] + " ..."
                )
                yield f"    {field}: {printable(cut)}"


def _moment(stage: dict[str, Any], stages: list[dict[str, Any]]) -> str:
    """Name a stage by what tells it from the others."""
    units = [u for u in ("epoch", "update") if len({s[u] for s in stages}) > 1]
    named = " and ".join(f"{unit} {stage[unit]:,}" for unit in units)
    return f", from {named}" if units else f", epoch {stage['epoch']}"


def render(splits: dict[str, dict[str, Any]], *, examples: bool = True) -> str:
    paragraphs = []
    for split, figures in splits.items():
        stages = figures.get("stages", [figures])
        for stage in stages:
            title = split + _moment(stage, stages) if "stages" in figures else split
            lines = list(_epoch(title, stage))
            if figures.get("rows_in_training") is not None:
                lines.append(
                    f"{figures['rows_in_training']:,} of its rows also occur in "
                    "training"
                )
            paragraphs.append("\n".join(lines))
        # A corpus may have no rows until a later stage.
        corpora = {
            n: c for s in stages[::-1] for n, c in s["corpora"].items() if c["rows"]
        }
        if examples and (shown := list(_examples(corpora))):
            paragraphs.append("\n".join([f"Rows of {split}, after the maps", *shown]))
    return "\n\n".join(paragraphs)
