"""Text, tokenised once into fairseq's ``.bin``/``.idx`` format.

An entry holds ``tokens0.bin`` and ``tokens0.idx`` (one pair for each sampled
variant), ``overlong`` (int64 numbers of the rows beyond the length limit) and
``rows`` (int64 count of the rows of each input file).
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from fairseq_ext.core.files import map_file
from fairseq_ext.core.indexed import IndexedWriter
from fairseq_ext.readers.encoder import Encoded, Encoder
from fairseq_ext.readers.entries import cached_entry, unchanged_check
from fairseq_ext.readers.fingerprint import digest, file_digest
from fairseq_ext.readers.lines import lines_array, read_blocks
from fairseq_ext.readers.origin import Origin
from fairseq_ext.readers.parallel import ordered_map
from fairseq_ext.readers.streams import BLOCK_BYTES, Progress

# Raise this whenever the same input would give other bytes.
TOKENS_VERSION = 1
_BLOCK_ROWS = 1 << 16


class TokenEntry(NamedTuple):
    """A finished entry of the cache."""

    folder: Path

    def prefix(self, variant: int = 0) -> str:
        return str(self.folder / f"tokens{variant}")

    def overlong_rows(self) -> np.ndarray:
        return map_file(self.folder / "overlong").view("<i8")

    def rows_by_file(self) -> np.ndarray:
        return map_file(self.folder / "rows").view("<i8")


class _Block(NamedTuple):
    lines: pa.Array
    first_row: int


class _RowError(Exception):
    """A user's function failed on a row. Arguments: the row, and what it raised."""


def tokenize_files(
    files: Sequence[Path],
    encoder: Encoder,
    *,
    encoding: str | None = None,
    workers: int | None = None,
) -> TokenEntry:
    """Return the entry with a row for every line of the files, building it once."""
    check_unchanged = unchanged_check(files)
    counts = np.zeros(len(files), "<i8")

    def read(progress: Progress) -> Iterator[pa.Array]:
        for number, file in enumerate(files):
            for text in read_blocks(file, encoding=encoding, progress=progress):
                lines = lines_array(text)
                counts[number] += len(lines)
                yield lines

    def locate(row: int) -> str:
        return Origin(files, counts.tolist())(row)

    def build(folder: Path) -> None:
        size = sum(file.stat().st_size for file in files)
        with _progress_bar(files[0].name, size) as bar:
            _write(folder, read(bar.update), encoder, locate, workers)
        (folder / "rows").write_bytes(counts.tobytes())
        check_unchanged()

    return _entry([[file_digest(file) for file in files], encoding], encoder, build)


def tokenize_column(
    column: pa.ChunkedArray,
    encoder: Encoder,
    *,
    name: str,
    locate: Callable[[int], str],
    workers: int | None = None,
) -> TokenEntry:
    """Return the entry with a row for every cell, line breaks or not."""
    lengths, content = hashlib.sha256(), hashlib.sha256()
    for cells in _column_blocks(column):
        offsets = np.frombuffer(cells.buffers()[1], np.int64)[cells.offset :]
        lengths.update(np.diff(offsets[: len(cells) + 1]).data)
        content.update(memoryview(cells.buffers()[2])[offsets[0] : offsets[len(cells)]])

    def read(progress: Progress) -> Iterator[pa.Array]:
        for cells in _column_blocks(column):
            progress(cells.nbytes)
            # A slice would take the whole column with it to a worker.
            yield pa.concat_arrays([cells])

    def build(folder: Path) -> None:
        with _progress_bar(name, column.nbytes) as bar:
            _write(folder, read(bar.update), encoder, locate, workers)
        (folder / "rows").write_bytes(np.array([len(column)], "<i8").tobytes())

    return _entry(["column", lengths.hexdigest(), content.hexdigest()], encoder, build)


def _column_blocks(column: pa.ChunkedArray) -> Iterator[pa.Array]:
    for chunk in column.cast(pa.large_string()).chunks:
        step = max(1, len(chunk) * BLOCK_BYTES // max(chunk.nbytes, 1))
        for start in range(0, len(chunk), step):
            yield chunk.slice(start, step)


def _entry(
    content: object, encoder: Encoder, build: Callable[[Path], None]
) -> TokenEntry:
    key = encoder.key()
    key = key and digest(TOKENS_VERSION, content, key)
    return TokenEntry(cached_entry("tokens", key, build))


def _progress_bar(name: str, size: int) -> tqdm:
    return tqdm(
        desc=f"tokenising {name}", total=size, unit="B", unit_scale=True, delay=1
    )


def _write(
    folder: Path,
    arrays: Iterator[pa.Array],
    encoder: Encoder,
    locate: Callable[[int], str],
    workers: int | None,
) -> None:
    results = ordered_map(
        functools.partial(_encode, encoder),
        _numbered(arrays),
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
                overlong.write(encoded.overlong.astype("<i8").tobytes())
                for writer, rows in zip(writers, encoded.variants, strict=True):
                    writer.write(rows.flat(), rows.lengths)
        except _RowError as error:
            row, cause = error.args
            raise ValueError(
                f"{locate(row)}: the tokenizer or a transform failed ({cause})"
            ) from error.__cause__


def _numbered(arrays: Iterator[pa.Array]) -> Iterator[_Block]:
    row = 0
    for lines in arrays:
        # Many short lines can grow a great deal when they are padded.
        for start in range(0, len(lines), _BLOCK_ROWS):
            yield _Block(lines.slice(start, _BLOCK_ROWS), row + start)
        row += len(lines)


def _encode(encoder: Encoder, block: _Block) -> Encoded:
    try:
        return encoder.encode(*block)
    except MemoryError:
        raise
    except Exception:
        for at in range(len(block.lines)):
            row = block.first_row + at
            try:
                encoder.encode(block.lines.slice(at, 1), row)
            except Exception as error:
                raise _RowError(row, f"{type(error).__name__}: {error}") from error
        raise
