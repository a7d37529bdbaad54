"""Text, tokenised once into fairseq's ``.bin``/``.idx`` format: an entry for each file.

An entry holds ``tokens0.bin`` and ``tokens0.idx`` (one pair for each sampled
variant), ``overlong`` (int64 numbers of the rows beyond the length limit) and
``rows`` (the int64 number of all rows).
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fairseq_ext.cache.entries import cached_entry, progress_bar
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.cache.sharing import shared_map
from fairseq_ext.core.errors import printable_errors
from fairseq_ext.core.indexed import IndexedWriter
from fairseq_ext.core.parallel import ordered_map
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.formats.texts import Text
from fairseq_ext.tokenizers.encoder import Encoded, Encoder

# Raise this whenever the same input would give other bytes.
TOKENS_VERSION = 1
_BLOCK_ROWS = 1 << 16


class TokenEntry(NamedTuple):
    """A finished entry of the cache."""

    folder: Path

    def prefix(self, variant: int = 0) -> str:
        return f"{self.folder}/tokens{variant}"

    def overlong_rows(self) -> np.ndarray:
        return self._integers("overlong")

    def rows(self) -> int:
        return int(self._integers("rows")[0])

    def _integers(self, name: str) -> np.ndarray:
        with open(f"{self.folder}/{name}", "rb") as file:
            return np.frombuffer(file.read(), "<i8")


class _Block(NamedTuple):
    lines: pa.Array
    first_row: int


class _RowError(Exception):
    """A user's function failed on a row. Arguments: the row, and what it raised."""


@printable_errors()
def tokenize(
    texts: Sequence[Text],
    encoder: Encoder,
    split_lines: bool = False,
    workers: int | None = None,
) -> list[TokenEntry]:
    """Return entries that hold the rows of the texts in order, building each once."""

    def entry(text: Text, first_row: int = 0) -> TokenEntry:
        return _entry(text, encoder.for_text(text, split_lines), first_row, workers)

    shared_map(lambda text: text.content, texts)  # Share the hashing of the files.
    if not encoder.samples:
        return shared_map(entry, texts)
    # A row's samples depend on its number, and so on the files before it.
    entries, first_row = [], 0
    for text in texts:
        entries.append(entry(text, first_row))
        first_row += entries[-1].rows()
    return entries


def overlong_rows(entries: Sequence[TokenEntry]) -> np.ndarray:
    """Return the numbers, among all the entries' rows, of those beyond the limit."""
    starts = offsets_of([entry.rows() for entry in entries])
    return np.concatenate(
        [e.overlong_rows() + n for e, n in zip(entries, starts, strict=False)]
    )


def _entry(
    text: Text, encoder: Encoder, first_row: int, workers: int | None
) -> TokenEntry:
    def build(folder: Path) -> None:
        with progress_bar("tokenising", text.file, text.size) as bar:
            blocks = _numbered(text.blocks(bar.update), first_row)
            _write(folder, blocks, encoder, first_row, text.locate, workers)

    key = encoder.key and digest(TOKENS_VERSION, text.content, first_row, encoder.key)
    return TokenEntry(cached_entry("tokens", key, build, [text.file]))


def _write(
    folder: Path,
    blocks: Iterator[_Block],
    encoder: Encoder,
    first_row: int,
    locate: Callable[[int], str],
    workers: int | None,
) -> None:
    results = ordered_map(
        functools.partial(_encode, encoder),
        blocks,
        holds_gil=encoder.holds_gil,
        workers=workers,
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(results))
        overlong = stack.enter_context(open(folder / "overlong", "wb"))
        prefixes = map(TokenEntry(folder).prefix, range(encoder.variants))
        writers = [
            stack.enter_context(IndexedWriter(prefix, encoder.vocabulary_size))
            for prefix in prefixes
        ]
        try:
            for encoded in results:
                overlong.write((encoded.overlong - first_row).astype("<i8").tobytes())
                for writer, rows in zip(writers, encoded.variants, strict=True):
                    writer.write(rows.flat(), rows.lengths)
        except _RowError as error:
            row, cause = error.args
            raise ValueError(
                f"{locate(row - first_row)}: the tokenizer or a transform failed "
                f"({cause})"
            ) from error.__cause__
    (folder / "rows").write_bytes(np.array([writers[0].rows], "<i8").tobytes())


def _numbered(arrays: Iterator[pa.Array], row: int) -> Iterator[_Block]:
    for lines in arrays:
        # Bound the rows too: padding can make a megabyte of short lines huge.
        for start in range(0, len(lines), _BLOCK_ROWS):
            yield _Block(lines.slice(start, _BLOCK_ROWS), row + start)
        row += len(lines)


def _encode(encoder: Encoder, block: _Block) -> Encoded:
    try:
        return encoder.encode(*block)
    except MemoryError:
        raise
    except Exception:
        # Encode the rows one by one, to name the one that fails.
        for at in range(len(block.lines)):
            row = block.first_row + at
            try:
                encoder.encode(block.lines.slice(at, 1), row)
            except Exception as error:
                raise _RowError(row, f"{type(error).__name__}: {error}") from error
        raise
