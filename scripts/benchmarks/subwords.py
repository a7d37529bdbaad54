"""Raw text to ids with SentencePiece, against ``spm_encode.py`` and preprocessing.

The text is every German, English and French file of the real corpora, each read once:
repeating it would flatter a design that cuts each distinct word once. Blank lines are
left out, as fairseq's script drops them, and ``<unk>`` loses its brackets, as ours
keeps it whole. Each timing is the best of several, in a process of its own, from the
end of its imports until its files are written to an empty cache. The ratio of CPU time
is given too, as other work on the machine disturbs it less.
"""

from __future__ import annotations

import filecmp
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sentencepiece

PIECES = 16_000
REPEATS = {"stock": 2, "ours": 5}


def run(folder: Path, scale: float, data: Path) -> Iterator[tuple[str, str, str, str]]:
    """Yield rows of (work, stock, ours, ratio)."""
    files = sorted(f for end in ("de", "en", "fr") for f in data.glob(f"*/*.{end}"))
    text = "".join(file.read_bytes().decode() for file in files).replace("<unk>", "unk")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    lines = lines[:: max(1, min(round(1 / scale), len(lines) // 200))]
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name)
        size = (work / "text").write_bytes("\n".join([*lines, ""]).encode()) / 1e6
        for kind, label in {"bpe": "BPE", "unigram": "unigram"}.items():
            _train(work, lines, kind)
            stock, one = _measure("stock", work, 1), _measure("ours", work, 1)
            title = f"SentencePiece {label}, {size:.1f} MB, one core, same bytes"
            yield _row(
                f"{title} ({stock['cpu'] / one['cpu']:.1f}x by CPU time)", stock, one
            )
            if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1:
                two = _measure("ours", work, 2)
                gain = one["seconds"] / two["seconds"]
                yield _row(f"The same with ours on two cores ({gain:.2f}x)", stock, two)


def _row(title: str, stock: Any, ours: Any) -> tuple[str, str, str, str]:
    for suffix in (".bin", ".idx"):
        if not filecmp.cmp(stock["prefix"] + suffix, ours["prefix"] + suffix, False):
            raise RuntimeError(f"our {suffix} differs from fairseq-preprocess's")
    theirs, mine = stock["seconds"], ours["seconds"]
    return title, f"{theirs:.2f} s", f"{mine:.2f} s", f"{theirs / mine:.1f}x"


def _train(work: Path, lines: list[str], kind: str) -> None:
    """Train on half of the lines, so that the rest have words that it has not seen."""
    sentencepiece.set_random_generator_seed(1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines[::2]),
        model_prefix=str(work / "spm"),
        model_type=kind,
        vocab_size=min(PIECES, 200 + len(lines) // 4),
        hard_vocab_limit=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(work / "spm.model"))
    pieces = model.id_to_piece(list(range(3, len(model))))
    (work / "dict.txt").write_bytes("".join(f"{p} 1\n" for p in pieces).encode())


def _measure(side: str, work: Path, cores: int) -> dict[str, Any]:
    command = [sys.executable, __file__, side, str(work), str(cores)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"tokenising failed ({side}):\n{done.stderr}")
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def _stock(work: Path) -> Callable[[Path], str]:
    from fairseq import options
    from fairseq_cli import preprocess

    parser = options.get_preprocessing_parser()

    def job(dest: Path) -> str:
        # scripts/spm_encode.py is not installed with fairseq. These are its steps.
        model = sentencepiece.SentencePieceProcessor(model_file=str(work / "spm.model"))
        with (
            open(work / "text", encoding="utf-8") as raw,
            open(dest / "pieces", "w", encoding="utf-8") as cut,
        ):
            for line in raw:
                print(" ".join(model.EncodeAsPieces(line.strip())), file=cut)
        flags = [f"--trainpref={dest}/pieces", f"--srcdict={work}/dict.txt"]
        flags += [f"--destdir={dest}", "--only-source"]
        preprocess.main(parser.parse_args(flags))
        return str(dest / "train")

    return job


def _ours(work: Path) -> Callable[[Path], str]:
    import pyarrow

    from fairseq_ext import TextDataset

    # Arrow imports pandas, if it is installed, at its first array. That is start-up.
    pyarrow.array([0])

    def job(dest: Path) -> str:
        os.environ["FAIRSEQ_EXT_CACHE"] = str(dest)
        rows = TextDataset(
            work / "text", work / "dict.txt", tokenizer=work / "spm.model"
        )
        return str(rows.prefix)

    return job


def _one_side(side: str, work: Path, cores: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
    job, times, cpu = {"stock": _stock, "ours": _ours}[side](work), [], []
    for _ in range(REPEATS[side]):
        dest = Path(tempfile.mkdtemp(dir=work))
        start, used = time.perf_counter(), time.process_time()
        prefix = job(dest)
        times.append(time.perf_counter() - start)
        cpu.append(time.process_time() - used)
    print(json.dumps({"prefix": prefix, "seconds": min(times), "cpu": min(cpu)}))


if __name__ == "__main__":
    _one_side(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
