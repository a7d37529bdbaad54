"""The hashes by which ``slice: {by}`` divides a corpus.

Users' splits into training and validation follow from them, so they must not change.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fairseq_ext.core.draws import NOISE_RANGE, row_noise, threshold_of
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import blocks
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.corpus.rows import Listed
from fairseq_ext.formats.row_hashes import TextHashes, hash_numbers
from fairseq_ext.recipe.building.columns import column_text, is_in_columns
from fairseq_ext.recipe.building.file_lines import FileLines
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import FilesNode, RecordsNode, Slice, StoredNode
from fairseq_ext.samples.rows import as_rows, token_column

CONTENT = "content"


def row_hashes(
    reader: TextReader, corpus: RecipeCorpus, by: str
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from some indices of the corpus to an integer for each."""
    node, original = corpus.node, corpus.original
    if (
        isinstance(node, StoredNode)
        and node.columns
        and by != CONTENT
        and is_in_columns(node, by)
    ):
        lines = FileLines(reader, corpus)
        cells = TextHashes(column_text(node.columns, by, lines.count))
        return lambda indices: _summed([cells.take(lines.of(indices))])
    if by == CONTENT and (clips := corpus.clips) is not None:
        source_rows = corpus.rows.source_rows
        return lambda indices: _summed([clips.written_hashes(source_rows(indices))])
    stored: list[TextHashes] = []
    if isinstance(node, RecordsNode) or (isinstance(node, FilesNode) and by == CONTENT):
        stored = _text_hashes(reader, node, by)
    elif by != CONTENT or original is None:
        kinds = (
            "`text`, `records` or `binarized`"
            if by == CONTENT
            else "`records` or `columns`"
        )
        raise ValueError(
            f"`by: {by}` needs {kinds}, but corpus {node.name!r} is `{node.kind}`"
        )

    def hashes(indices: np.ndarray) -> np.ndarray:
        rows = corpus.rows.source_rows(indices)
        if stored or original is None:
            return _summed([column.take(rows) for column in stored])
        table = as_rows(original.rows.fetch(rows, 1))  # It is binarized.
        sides = (token_column(table, field) for field in table.columns)
        return _summed([hash_numbers(side.flat(), side.lengths) for side in sides])

    return hashes


def by_hash(
    hashes: Callable[[np.ndarray], np.ndarray], size: int, part: Slice
) -> Listed:
    """Choose the rows whose hash falls in the slice's fraction of all hashes."""
    start = threshold_of(part.start or 0, "start")
    stop = NOISE_RANGE if part.stop is None else threshold_of(part.stop, "stop")
    kept = [NO_ROWS]
    for rows in blocks(0, size):
        places = row_noise(key_of("slice", part.seed), hashes(rows))
        kept.append(rows[(start <= places) & (places < stop)])
    return Listed(np.concatenate(kept))


def _text_hashes(reader: TextReader, node: FilesNode, by: str) -> list[TextHashes]:
    if isinstance(node, RecordsNode) and by != CONTENT:
        return [TextHashes(reader.column(node, by))]
    return list(map(TextHashes, reader.read(node).fields.values()))


def _summed(fields: list[np.ndarray]) -> np.ndarray:
    """A sum has no order, so a pair is on one side in both of its directions."""
    total: np.ndarray = np.sum(fields, axis=0)[:, 0]
    return total
