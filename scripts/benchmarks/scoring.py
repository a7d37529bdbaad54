"""The memory of ``fairseq-ext score``, on a corpus and on one of ten times the rows."""

from __future__ import annotations

import contextlib
import io
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fairseq_ext.cli import score

from . import commands, pairs, setups
from .isolated import measure

ROWS = 100_000
MODEL = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 "
    "--decoder-embed-dim 16 --encoder-ffn-embed-dim 16 --decoder-ffn-embed-dim 16 "
    "--encoder-attention-heads 1 --decoder-attention-heads 1 --optimizer adam "
    "--max-tokens 4096 --max-update 1 --disable-validation --cpu --num-workers 0"
)


def _scored_lines(recipe: Path) -> int:
    folder, dest = recipe.parent, recipe.with_suffix(".tsv")
    line = [folder, "--recipe", recipe, "--path", folder / "checkpoint_last.pt"]
    with contextlib.redirect_stdout(io.StringIO()):
        score.main([*map(str, line), "--dest", str(dest), "--cpu", "--no-progress-bar"])
    with open(dest, "rb") as lines:
        return sum(line != b"\t\n" for line in lines) - 1


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folder, least = folder / "scoring", max(100, int(ROWS * scale))
    words, recipes = pairs.write_dictionary(folder, 100), {}
    for rows in (least, 10 * least):
        for seed, language in enumerate(("de", "en")):
            text = pairs.as_lines(pairs.sentences(words, rows, seed, longest=12))
            (folder / f"{rows}.{language}").write_bytes(text)
        recipes[rows] = pairs.write_recipe(folder, {"text": str(rows)}, str(rows))
    commands.output_of(
        *(
            "fairseq-train",
            folder,
            "--user-dir",
            commands.USER_DIR,
            "-s",
            "de",
            "-t",
            "en",
        ),
        *(
            "--task",
            "ext_translation",
            "--recipe",
            recipes[least],
            "--save-dir",
            folder,
        ),
        *shlex.split(MODEL),
    )
    for rows, recipe in recipes.items():
        measure(partial(pairs.rows_of, recipe), folder / "cache")  # It is tokenised.
        found = measure(partial(_scored_lines, recipe), folder / "cache")
        if found.result != rows:
            raise RuntimeError(f"{found.result} of {rows} lines were scored")
        yield (
            f"`score` on {rows:,} pairs, with a tiny model: peak private memory",
            "",
            f"{found.peak / 1e6:,.0f} MB, {found.before / 1e6:,.0f} of it imports",
            "",
        )
