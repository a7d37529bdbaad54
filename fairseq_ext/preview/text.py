"""The preview as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq

from fairseq_ext.core.errors import printable
from fairseq_ext.core.plain_text import plural
from fairseq_ext.planning.figures import MOST_LISTED, Figures, few, largest, mix_table
from fairseq_ext.preview.figures import EpochFigures

_EXAMPLE_WIDTH = 100


def render(splits: Mapping[str, EpochFigures], *, examples: bool = True) -> str:
    paragraphs = []
    for name, figures in splits.items():
        split, stages = printable(name), figures.get("stages", [figures])
        for stage in stages:
            when = _stage_name(stage, stages) if "stages" in figures else ""
            lines = list(_epoch_lines(split + when, stage))
            if (leaks := figures.get("rows_in_training")) is not None:
                verb = "occurs" if leaks == 1 else "occur"
                lines.append(f"{leaks:,} of its rows also {verb} in training")
            paragraphs.append("\n".join(lines))
        if advice := next(filter(None, (stage["advice"] for stage in stages)), None):
            paragraphs.append("\n".join(advice))
        # A corpus may have no rows until a later stage.
        corpora = {
            n: c for s in stages[::-1] for n, c in s["corpora"].items() if c["rows"]
        }
        listed, _ = largest({n: c["tokens"] for n, c in corpora.items()}, MOST_LISTED)
        if lines := list(_change_lines(corpora, listed, examples)):
            title = f"Rows of {split} that each change touches"
            paragraphs.append("\n".join([title, *lines]))
        if examples and (lines := list(_example_lines(corpora, listed))):
            paragraphs.append("\n".join([f"Rows of {split}, after the maps", *lines]))
    faults = [fault for split in splits.values() for fault in split.get("faults", ())]
    if faults:
        lines = few([printable("  {check}: {text}".format(**f)) for f in faults])
        title = (
            "These would spoil the run. Mend each, or name it in the recipe's `allow`"
        )
        paragraphs.append("\n".join([title, *lines]))
    return "\n\n".join(paragraphs)


def _stage_name(stage: EpochFigures, stages: Sequence[EpochFigures]) -> str:
    """Name a stage by its epoch, its update or both, whichever differ among stages."""
    units = [u for u in ("epoch", "update") if len({s[u] for s in stages}) > 1]
    named = " and ".join(f"{unit} {stage[unit]:,}" for unit in units)
    return f", from {named}" if units else f", epoch {stage['epoch']}"


def _epoch_lines(title: str, figures: EpochFigures) -> Iterator[str]:
    summary = (
        f"{title}: {plural(figures['rows'], 'row')} in "
        f"{plural(figures['batches'], 'batch')}, {figures['padding']:.1%} padding"
    )
    if figures["ranks"] > 1:
        summary += (
            f", {figures['rank_imbalance']:.1%} imbalance on {figures['ranks']} ranks"
        )
    yield summary
    yield mix_table(figures["corpora"])
    warnings = [w for c in figures["corpora"].values() for w in c.get("warnings", ())]
    yield from (f"warning: {text}" for text in few(warnings))


def _change_lines(
    corpora: Figures, names: Sequence[str], examples: bool
) -> Iterator[str]:
    for name in names:
        changes = corpora[name].get("changes", ())
        if changes:
            yield f"  {printable(name)}"
        for change in changes:
            yield f"    {printable(change['name'])}: {change['share']:.1%}"
            for field, after in change["after"].items() if examples else ():
                before, label = change["before"].get(field, ""), printable(field)
                if before != after:
                    # A long row is shown from just before its first difference.
                    same = sum(1 for _ in takewhile(bool, map(eq, before, after)))
                    start = same - 20 if same > _EXAMPLE_WIDTH - 20 else 0
                    yield f"      {label}: {_shortened(before, start)}"
                    yield f"      {'->':>{len(label) + 1}} {_shortened(after, start)}"


def _example_lines(corpora: Figures, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        examples = corpora[name].get("examples", ())
        if any(examples):
            yield f"  {printable(name)}"
        for example in examples:
            for field, text in example.items():
                yield f"    {field}: {_shortened(text)}"


def _shortened(text: str, start: int = 0) -> str:
    stop = start + _EXAMPLE_WIDTH
    lead, trail = "... " if start else "", " ..." if len(text) > stop else ""
    return printable(f"{lead}{text[start:stop]}{trail}")
