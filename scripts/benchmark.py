#!/usr/bin/env python
"""Measure fairseq-ext beside stock fairseq, in one run. See docs/benchmarks.md."""

import argparse
import importlib
import logging
import os
import tempfile
import warnings
from pathlib import Path

PARTS = (
    "feeding",
    "planning",
    "scale",
    "endurance",
    "padding",
    "binarize",
    "subwords",
    "peers",
    "startup",
    "unique",
)
SLOW_PARTS = ("quality", "steering", "tables")
NEED_DATA = ("padding", "quality", "steering", "subwords")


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
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FAIRSEQ_EXT_CACHE"] = os.path.join(folder, "cache")
        print("| Work | Stock | fairseq-ext | Ratio |\n|---|---|---|---|")
        for part in args.parts or PARTS:
            needs_data = part in NEED_DATA
            if needs_data and args.data is None:
                print(f"| {part}: not run, as it needs --data | | | |")
                continue
            options = {"data": args.data.absolute()} if needs_data else {}
            run = importlib.import_module(f"benchmarks.{part}").run
            for row in run(Path(folder), args.scale, **options):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
