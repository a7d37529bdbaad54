"""``--shard I/N``, for the commands whose work several processes can share."""

from __future__ import annotations

import argparse
import os
import re


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not found or not int(found[2]) or int(found[1]) > int(found[2]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no shard. Write 3/8 for shard 3 of 8, counting from 0 or 1"
        )
    # Job arrays count from 0 or from 1, so shard N is shard 0.
    return int(found[1]) % int(found[2]), int(found[2])


def add_shard_flag(parser: argparse.ArgumentParser, work: str) -> None:
    parser.add_argument(
        "--shard",
        type=_shard,
        metavar="I/N",
        default=f"{os.environ.get('RANK', 0)}/{os.environ.get('WORLD_SIZE', 1)}",
        help=f"do the Ith of N shares of the {work}; by default as torchrun says, or "
        "all",
    )
