"""Tables of 300 MB and 3 GB, from a cold cache to a loaded split.

Every format holds the same text, and its size is that of the two plain files.
"""

from __future__ import annotations

import contextlib
import io
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from fairseq_ext.cli import vocab

from . import pairs, setups
from .isolated import Measured, measure

SMALL_BYTES = 300_000_000
FORMATS = {"JSON Lines": "jsonl", "TSV": "tsv", "Parquet": "parquet"}
# The files repeat a block of this many bytes, which is also a row group.
_BLOCK_BYTES = 100_000_000
_PAIR_BYTES = 300


def _write(folder: Path, kind: str, de: pa.Array, en: pa.Array, blocks: int) -> Path:
    """Write the files of one format, and return a recipe for them."""
    path = folder / f"train.{kind}"
    node = {"records": path.name, "fields": {"source": "de", "target": "en"}}
    if kind == "parquet":
        table = pa.table({"de": de, "en": en})
        with parquet.ParquetWriter(path, table.schema) as writer:
            for _ in range(blocks):
                writer.write_table(table)
        return pairs.write_recipe(folder, node)
    contents = {
        "text": {"de": [de], "en": [en]},
        "tsv": {"tsv": [de, "\t", en]},
        "jsonl": {"jsonl": ['{"de": "', de, '", "en": "', en, '"}']},
    }
    for suffix, parts in contents[kind].items():
        with open(folder / f"train.{suffix}", "wb") as file:
            file.write(b"de\ten\n" * (kind == "tsv"))
            file.writelines([pairs.as_lines(*parts)] * blocks)
    return pairs.write_recipe(folder, {"text": "train"} if kind == "text" else node)


def _vocab(recipe: Path) -> None:
    flags = f"--recipe={recipe}", f"--dest={recipe.parent / 'vocab'}"
    with contextlib.redirect_stdout(io.StringIO()):
        vocab.main([*flags, "--source-lang=de", "--target-lang=en"])


def _memory(work: str, sizes: str, small: Measured, large: Measured) -> setups.Row:
    return (
        f"{work}: peak private memory at {sizes}",
        "",
        f"{small.peak / 1e6:.0f} and {large.peak / 1e6:.0f} MB, "
        f"{small.before / 1e6:.0f} of it imports",
        f"{large.peak / small.peak:.2f} of the first",
    )


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folder, blocks = folder / "tables", SMALL_BYTES // _BLOCK_BYTES
    words = pairs.write_dictionary(folder, setups.WORDS)
    rows = max(100, int(_BLOCK_BYTES * scale) // _PAIR_BYTES)
    de, en = (pairs.sentences(words, rows, seed) for seed in (1, 2))
    size = blocks * len(pairs.as_lines(de, "\t", en)) / 1e6
    sizes = f"{size:,.0f} and {10 * size:,.0f} MB"

    def costs(kind: str, work: Callable[[Path], Any] = pairs.rows_of) -> list[Measured]:
        found = []
        for count in (blocks, 10 * blocks):
            place = folder / kind
            pairs.write_dictionary(place, setups.WORDS)
            recipe = _write(place, kind, de, en, count)
            found.append(measure(partial(work, recipe), place / "cache"))
            shutil.rmtree(place)
            if found[-1].result not in (None, rows * count):
                raise RuntimeError(f"{kind} gave {found[-1].result} rows")
        return found

    plain = costs("text")
    yield _memory("Plain text", sizes, *plain)
    for name, kind in FORMATS.items():
        found = costs(kind)
        yield _memory(name, sizes, *found)
        ours, theirs = found[-1], plain[-1]
        yield (
            f"{name}: time at the larger size, beside our plain text's",
            f"{theirs.seconds:.1f} s ({theirs.cpu_seconds:.1f} s of CPU)",
            f"{ours.seconds:.1f} s ({ours.cpu_seconds:.1f} s of CPU)",
            f"{ours.seconds / theirs.seconds:.2f} times as long "
            f"({ours.cpu_seconds / theirs.cpu_seconds:.2f} in CPU time)",
        )
    yield _memory("`vocab` on TSV", sizes, *costs("tsv", _vocab))
