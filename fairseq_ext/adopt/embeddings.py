"""Adding rows to a model's embeddings, and removing rows, with their symbols."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from fairseq.data import Dictionary

_CHUNK_BYTES = 1 << 22


@dataclass
class Vocabulary:
    """A dictionary being edited, and where each symbol's embedding comes from.

    Attributes:
        rows: Each symbol's row in the checkpoint. A new symbol's is past the last.
        starts: For each new symbol, the checkpoint's rows whose mean initialises it.
    """

    dictionary: Dictionary
    rows: np.ndarray
    starts: list[np.ndarray] = field(default_factory=list)

    def add(self, symbol: str, like: np.ndarray) -> None:
        """Add a symbol whose embedding starts as the mean of the rows ``like``."""
        self.rows = np.append(self.rows, self.dictionary.add_symbol(symbol, 0))
        self.starts.append(like)

    def keep(self, is_used: np.ndarray) -> None:
        """Remove the unused symbols. The special ones stay, and the order is kept."""
        old, new = self.dictionary, Dictionary()
        kept = np.flatnonzero(is_used[old.nspecial :]) + old.nspecial
        for index in kept.tolist():
            new.add_symbol(old[index], old.count[index], overwrite=True)
        self.dictionary = new
        self.rows = np.concatenate([self.rows[: old.nspecial], self.rows[kept]])


def rewrite_rows(
    weights: dict[str, Any], names: list[str], vocabulary: Vocabulary, scratch: Path
) -> None:
    """Give the named tensors the vocabulary's rows. Tied tensors stay tied.

    An embedding can be most of a checkpoint, so the new one goes through a file and is
    never in memory beside the old one.
    """
    tied: dict[int, list[str]] = {}
    for name in names:
        tied.setdefault(weights[name].data_ptr(), []).append(name)
    for group in tied.values():
        old = weights[group[0]].detach()
        if np.array_equal(vocabulary.rows, np.arange(len(old))):
            continue
        shape, dtype = (len(vocabulary.rows), *old.shape[1:]), old.dtype
        with tempfile.TemporaryFile(dir=scratch) as file:
            _write_rows(old, vocabulary, file)
            del old
            weights.update(dict.fromkeys(group))
            new = torch.empty(shape, dtype=dtype)
            file.seek(0)
            file.readinto(new.view(torch.uint8).numpy().data)
        weights.update(dict.fromkeys(group, new))


def _write_rows(old: torch.Tensor, vocabulary: Vocabulary, file: IO[bytes]) -> None:
    step = max(_CHUNK_BYTES // (old[0].numel() * 4), 1)

    def chunks(rows: np.ndarray) -> Iterator[torch.Tensor]:
        return (old[part] for part in torch.from_numpy(rows).split(step))

    rows = vocabulary.rows
    for chunk in chunks(rows[rows < len(old)]):
        file.write(chunk.view(torch.uint8).numpy().data)
    for row in rows[rows >= len(old)]:
        like = vocabulary.starts[row - len(old)]
        total = sum(chunk.float().sum(0, keepdim=True) for chunk in chunks(like))
        new = torch.div(total, len(like)).to(old.dtype)
        file.write(new.view(torch.uint8).numpy().data)
