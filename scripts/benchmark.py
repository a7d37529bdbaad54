#!/usr/bin/env python
"""Measure fairseq-ext beside stock fairseq, in one run. See docs/benchmarks.md."""

import argparse
import importlib
import logging
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

PARTS = (
    "feeding",
    "pretraining",
    "functions",
    "planning",
    "scale",
    "endurance",
    "padding",
    "binarize",
    "subwords",
    "peers",
    "startup",
    "resuming",
    "metrics",
    "unique",
    "waiting",
    "tracing",
)
SLOW_PARTS = (
    "audio",
    "augment",
    "interfaces",
    "pretraining_loss",
    "quality",
    "robustness",
    "scoring",
    "self_cleaning",
    "steering",
    "tables",
    "word_errors",
)
NEED_DATA = (
    "augment",
    "padding",
    "pretraining_loss",
    "quality",
    "robustness",
    "self_cleaning",
    "steering",
    "subwords",
    "word_errors",
)


def rows_of(
    part: str, folder: Path, scale: float, data: Path | None
) -> Iterable[tuple[str, ...]]:
    run = importlib.import_module(f"benchmarks.{part}").run
    if part not in NEED_DATA:
        return run(folder, scale)
    if data is None:
        return [(f"{part}: not run, as it needs --data", "", "", "")]
    return run(folder, scale, data.absolute())


def _print_part(part: str, folder: Path, scale: float, data: Path | None) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for row in rows_of(part, folder, scale, data):
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        help=f"default: {' '.join(PARTS)}; also {' '.join(SLOW_PARTS)}",
    )
    parser.add_argument("--scale", type=float, default=1, help="of the data's size")
    parser.add_argument(
        "--data",
        type=Path,
        help=f"the folder of real corpora, for {' '.join(NEED_DATA)}",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - {*PARTS, *SLOW_PARTS}:
        parser.error(f"there is no part called {unknown.pop()}")

    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FAIRSEQ_EXT_CACHE"] = os.path.join(folder, "cache")
        print("| Work | Stock | fairseq-ext | Ratio |\n|---|---|---|---|", flush=True)
        for part in args.parts or PARTS:
            # Each in a new process, so that none inherits another's memory or workers.
            process = multiprocessing.get_context("fork").Process(
                target=_print_part, args=(part, Path(folder), args.scale, args.data)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"the part {part} failed")


if __name__ == "__main__":
    main()
