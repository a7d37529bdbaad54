"""``fairseq-ext demo``: train a tiny model on a generated mix."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fairseq_ext.cli import preview, vocab
from fairseq_ext.cli.demo_corpora import write_corpora
from fairseq_ext.cli.demo_languages import write_languages
from fairseq_ext.cli.user_dir import PACKAGE

_MODEL = shlex.split(
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 64 "
    "--decoder-embed-dim 64 --encoder-ffn-embed-dim 128 --decoder-ffn-embed-dim 128 "
    "--encoder-attention-heads 4 --decoder-attention-heads 4 --dropout 0 "
    "--optimizer adam --lr 5e-3 --lr-scheduler inverse_sqrt --warmup-updates 200"
)
_SHOWN = 6


def _run(command: str, arguments: list[str]) -> Iterator[str]:
    """Run one of fairseq's commands, and yield its output line by line."""
    # Use this environment's command, even if another comes first on the PATH.
    program = shutil.which(command, path=sysconfig.get_path("scripts")) or command
    print(f"$ {shlex.join([command, *arguments])}\n", flush=True)
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    environment.setdefault("OMP_NUM_THREADS", "1")  # More threads slow a tiny model.
    lines = []
    with subprocess.Popen(
        [program, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        env=environment,
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            yield line.rstrip("\n")
    if process.returncode:
        raise ChildProcessError(f"{command} failed:\n{''.join(lines[-30:])}")


def _demo(folder: Path, epochs: int) -> int:
    data, recipe, model = (str(folder / name) for name in ("data", "mix.yaml", "model"))
    languages = ["--source-lang", "de", "--target-lang", "en"]
    task = [data, "--task", "ext_translation", "--recipe", recipe, *languages]
    task += ["--max-tokens", "500"]
    common = [
        *task,
        "--user-dir",
        str(PACKAGE),
        "--cpu",
        "--num-workers",
        "0",
    ]

    write_corpora(folder)
    print(f"1. Three generated corpora, and a recipe\n\n{Path(recipe).read_text()}")
    vocab.main(["--recipe", recipe, "--dest", data, *languages])
    print("\n2. The mix\n")
    preview.main([*task, "--no-examples"])

    print("\n3. Training\n")
    run = ["--max-epoch", str(epochs), "--save-dir", model, "--no-epoch-checkpoints"]
    run += ["--distributed-world-size", "1", "--log-format", "json"]
    for line in _run("fairseq-train", [*common, *_MODEL, *run]):
        if "| valid | {" in line:
            stats = json.loads(line[line.index("{") :])
            print(
                f"epoch {stats['epoch']:2}: validation loss {stats['valid_loss']}",
                flush=True,
            )

    print("\n4. Translating sentences that training never saw\n")
    found: dict[str, dict[int, str]] = {"S": {}, "T": {}, "H": {}}
    run = [
        "--path",
        f"{model}/checkpoint_last.pt",
        "--gen-subset",
        "valid",
        "--beam",
        "1",
    ]
    for line in _run("fairseq-generate", [*common, *run]):
        if line[:2] in ("S-", "T-", "H-"):
            cells = line.split("\t")
            found[line[0]][int(cells[0][2:])] = cells[-1]
    rows = sorted(found["H"])
    for row in rows[:: len(rows) // _SHOWN]:
        verdict = "correct" if found["H"][row] == found["T"][row] else "wrong"
        print(f"{found['S'][row]}\n  -> {found['H'][row]}  ({verdict})")
    correct = sum(found["H"][row] == found["T"][row] for row in rows)
    print(f"\n{correct} of {len(rows)} translations are exactly correct.")
    return 0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext demo", description="Train a tiny model on a generated mix."
    )
    parser.add_argument(
        "--dir", type=Path, help="a new folder in which to keep the files"
    )
    parser.add_argument("--epochs", type=int, default=4, help="default: %(default)s")
    parser.add_argument(
        "--files-only",
        action="store_true",
        help="write the corpora into --dir, and stop",
    )
    args = parser.parse_args(argv)
    if args.files_only and args.dir is None:
        parser.error("--files-only needs --dir")
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if args.dir is not None and args.dir.exists() and any(args.dir.iterdir()):
        raise FileExistsError(f"{args.dir} is not empty. Name a new folder")
    if args.files_only:
        write_corpora(args.dir)
        write_languages(args.dir)
        print(f"Wrote toy corpora, and the recipe {args.dir / 'mix.yaml'}")
        return 0
    with contextlib.ExitStack() as stack:
        folder = args.dir or stack.enter_context(tempfile.TemporaryDirectory())
        return _demo(Path(folder).absolute(), args.epochs)
