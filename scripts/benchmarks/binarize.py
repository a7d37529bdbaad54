"""White-space binarizing on one core, against ``fairseq-preprocess``.

Each side runs in a process of its own, with the same dictionary, and is timed from
the end of its imports until its files are written.
"""

from __future__ import annotations

import filecmp
import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LINES = 200_000
WORDS = 32_000


def run(folder: Path, scale: float = 1.0) -> list[tuple[str, str, str, str]]:
    """Return rows of (work, stock, ours, ratio)."""
    lines = max(100, int(LINES * scale))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name)
        _generate(work, lines)
        megabytes = (work / "small").stat().st_size / 1e6
        stock = _measure("stock", work / "small")
        ours = _measure("ours", work / "small")
        large = _measure("ours", work / "large")
        for suffix in (".bin", ".idx"):
            if not filecmp.cmp(
                stock["prefix"] + suffix, ours["prefix"] + suffix, False
            ):
                raise RuntimeError(f"our {suffix} differs from fairseq-preprocess's")
    return [
        (
            f"Binarize {lines:,} lines ({megabytes:.0f} MB), one core, same bytes",
            f"{stock['seconds']:.2f} s",
            f"{ours['seconds']:.2f} s",
            f"{stock['seconds'] / ours['seconds']:.1f}x",
        ),
        (
            "Peak memory of that process, imports included",
            f"{stock['peak']:.0f} MB",
            f"{ours['peak']:.0f} MB",
            f"{stock['peak'] / ours['peak']:.2f}x",
        ),
        (
            f"Peak memory at ten times the input ({large['seconds']:.1f} s)",
            "not run",
            f"{large['peak']:.0f} MB",
            f"{large['peak'] / ours['peak']:.2f} of our peak above",
        ),
    ]


def _generate(folder: Path, lines: int) -> None:
    """Write Zipf-distributed text of about 25 words a line, some of them unknown."""
    rng = np.random.default_rng(1)
    letters = list("abcdefghijklmnopqrstuvwxyzäé")
    sizes = np.sort(rng.integers(2, 12, 2 * WORDS))
    words = list(dict.fromkeys("".join(rng.choice(letters, size)) for size in sizes))
    entries = "".join(f"{word} 1\n" for word in words[:WORDS])
    (folder / "dict.txt").write_text(entries, encoding="utf-8")
    weights = 1 / np.arange(1, len(words) + 1)
    ends = np.cumsum(rng.integers(1, 50, lines))
    picks = rng.choice(len(words), ends[-1], p=weights / weights.sum())
    rows = np.split(np.array(words, object)[picks], ends[:-1])
    text = "".join(" ".join(row) + "\n" for row in rows).encode()
    (folder / "small").write_bytes(text)
    with open(folder / "large", "wb") as file:
        file.writelines([text] * 10)


def _measure(side: str, text: Path) -> dict[str, Any]:
    cache = {"FAIRSEQ_EXT_CACHE": str(text.with_name("cache")), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, __file__, side, str(text)],
        env={**os.environ, **cache},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"binarizing failed ({side}):\n{done.stderr}")
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def _stock(text: Path) -> Callable[[], str]:
    from fairseq import options
    from fairseq_cli import preprocess

    dest, dictionary = text.with_name("stock"), text.with_name("dict.txt")
    flags = [f"--trainpref={text}", f"--srcdict={dictionary}", f"--destdir={dest}"]
    args = options.get_preprocessing_parser().parse_args(["--only-source", *flags])

    def work() -> str:
        preprocess.main(args)
        return str(dest / "train")

    return work


def _ours(text: Path) -> Callable[[], str]:
    import pyarrow

    from fairseq_ext.corpus.sources.text import TextDataset

    # Arrow imports pandas, if it is installed, at its first array. That is start-up.
    pyarrow.array([0])
    return lambda: str(TextDataset(text, text.with_name("dict.txt"), workers=1).prefix)


def _peak_megabytes() -> float:
    # On Linux, ru_maxrss starts from the peak of the process that started this one.
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _one_side(side: str, text: Path) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    work = {"stock": _stock, "ours": _ours}[side](text)
    gc.collect()  # The collection that the imports have made due is start-up too.
    start = time.perf_counter()
    prefix = work()
    seconds = time.perf_counter() - start
    print(json.dumps({"prefix": prefix, "seconds": seconds, "peak": _peak_megabytes()}))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        _one_side(sys.argv[1], Path(sys.argv[2]))
    else:
        for row in run(Path(tempfile.gettempdir())):
            print(*row, sep=" | ")
