"""Batches in which ``fairseq-eval-lm`` scores responses, and not their prompts.

Its ``SequenceScorer`` scores one stretch of each row, from ``start_indices`` on. So a
batch is given to it once for each response of its longest chat.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from fairseq import utils

from fairseq_ext.corpus.contract import Collator
from fairseq_ext.samples.rows import Samples


def _has_prompts(batch: dict[str, Any], pad: int) -> bool:
    """Say whether any target that counts comes after one that does not."""
    counts = batch["target"] != pad
    return bool((counts[:, 1:] & ~counts[:, :-1]).any())


class Stretches:
    """Yields batches whose rows each have one stretch of targets that count.

    Args:
        bos: The token that the command strips from each target, if it strips one.
    """

    def __init__(self, batches: Any, *, pad: int, bos: int | None) -> None:
        self._batches, self._pad, self._bos = batches, pad, bos

    def __len__(self) -> int:
        """For the progress bar. With chats, more batches than this will come."""
        return len(self._batches)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._batches:
            if not batch or not _has_prompts(batch, self._pad):
                yield batch
                continue
            counts = batch["target"] != self._pad
            begins = counts.clone()
            begins[:, 1:] &= ~counts[:, :-1]
            numbers = begins.cumsum(1) * counts
            for number in range(1, int(numbers.max()) + 1):
                yield self._only(batch, numbers == number)

    def _only(self, batch: dict[str, Any], scored: torch.Tensor) -> dict[str, Any]:
        """Return the rows that have ``scored`` targets, with no other targets."""
        rows = torch.nonzero(scored.any(1)).ravel()
        target = batch["target"].masked_fill(~scored, self._pad)[rows]
        starts = scored[rows].int().argmax(1)
        if self._bos is not None:
            prompted = torch.nonzero(starts).ravel()
            starts[prompted] -= 1
            target[prompted, starts[prompted]] = self._bos
        return {
            "id": batch["id"][rows],
            "nsentences": len(rows),
            "ntokens": int(scored.sum()),
            "net_input": utils.apply_to_sample(lambda t: t[rows], batch["net_input"]),
            "target": target,
            "start_indices": starts,
        }


def collate_without_prompts(
    collator: Collator, pad: int, samples: Samples
) -> dict[str, Any]:
    """Collate rows for ``--context-window``, which only plain text can have."""
    batch: dict[str, Any] = collator(samples)
    if batch and _has_prompts(batch, pad):
        raise ValueError(
            "--context-window would put other rows before a prompt. Remove the "
            "flag, or score the prompts in a split of their own"
        )
    return batch
