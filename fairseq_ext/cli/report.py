"""``fairseq-ext report``: shares and losses by corpus, from a run's JSON log."""

from __future__ import annotations

import argparse
from pathlib import Path

from fairseq_ext.formats.lines import read_lines
from fairseq_ext.preview import plot
from fairseq_ext.preview.history import History


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext report",
        description="Show each corpus's share and loss over the updates of a run, and "
        "the last weights of a mix that adapts.",
    )
    parser.add_argument(
        "log", type=Path, help="what fairseq-train printed, or wrote to --log-file"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them too")
    args = parser.parse_args(argv)
    if args.plot:
        plot.require_matplotlib()
    history = History.of(read_lines(args.log))
    if not history.splits:
        raise ValueError(
            f"{args.log} has no figures by corpus. Train with --corpus-metrics and "
            "--log-format json, and give the log here"
        )
    print("\n\n".join(history.tables()))
    if weights := history.last_weights():
        print("\n# The last weights. They replace `adapt` and any `temperature`.")
        print(weights, end="")
    if args.plot:
        plot.draw_history(args.plot, history)
    return 0
