"""A language model's rows that are trained on their response alone.

Such a row's ``target`` is padding over the prompt, which every criterion ignores. Its
lengths give the whole row as ``source``, and only the targets that count as ``target``.
So batches are sized by the whole row, and token shares count the response.
"""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import torch

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.collators.columns import has_field
from fairseq_ext.core.lengths import Lengths, blocks, counted, longest
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.datasets.combine.transformed import Transform
from fairseq_ext.datasets.contract import Collator
from fairseq_ext.datasets.select.selection import Selection
from fairseq_ext.datasets.traits import Traits
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import RowWise
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column

logger = logging.getLogger(__name__)

PROMPT_FIELDS = ("prompt", "response")
_SCANNED_ROWS = 1024


class JoinPrompt(Transform):
    """Makes ``source`` and ``target`` of the prompt, the response and one ``</s>``.

    Args:
        bos: A token to put before the input, for ``--add-bos-token``.
    """

    def __init__(self, *, pad: int, eos: int, bos: int | None) -> None:
        self._pad, self._eos, self._bos = pad, eos, bos

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        fields = as_rows(samples)
        prompt, response = (token_column(fields, name) for name in PROMPT_FIELDS)
        if not prompt.ends_with(self._eos).all():
            raise ValueError(
                "a map has left a prompt that does not end in </s>, which is where "
                "the response is joined on. Put tags before </s>, without `after_eos`"
            )
        prompt = Ragged(prompt.data, prompt.lengths - 1, prompt.starts)
        padding = np.full(prompt.lengths.sum(), self._pad, response.data.dtype)
        source = prompt.join(response).shifted(self._eos)
        target = Ragged(padding, prompt.lengths).join(response)
        if self._bos is not None:
            source, target = source.insert(0, self._bos), target.insert(0, self._pad)
        return Rows({"source": source, "target": target})

    def max_lengths(self, lengths: Lengths) -> Lengths:
        prompt, response = (lengths[name] for name in PROMPT_FIELDS)
        whole = prompt - 1 + response + int(self._bos is not None)
        return {"source": whole, "target": response}


def without_long_rows(rows: DatasetView, limit: int, name: str) -> DatasetView:
    """Drop the rows of more than ``limit`` tokens, and log how many there were."""
    parts = (p[longest(rows.max_lengths(p)) > limit] for p in blocks(0, len(rows)))
    too_long = np.concatenate([np.empty(0, np.int64), *parts])
    if not len(too_long):
        return rows
    fault = (
        f"{len(too_long):,} of {len(rows):,} prompts with their responses are longer "
        f"than {limit:,} tokens; the first is {rows.locate(int(too_long[0]), 1)}"
    )
    if len(too_long) == len(rows):
        raise ValueError(f"{fault}. Raise --tokens-per-sample")
    logger.warning("corpus %r: %s. They are dropped", name, fault)
    return Selection(rows, too_long, f"longer than {limit} tokens")


class PaddedTargets(RowWise):
    """A user's finished rows, with lengths that leave out the padding in targets."""

    own_traits = Traits(omits_padding=True)

    def __init__(self, inner: DatasetView, pad: int) -> None:
        super().__init__(inner)
        self._pad = pad
        # Rows that are the same in every epoch are read once.
        self._known: StoredArray | None = None
        if not inner.varies_by_epoch:
            self._known = StoredArray(self._padding(np.arange(len(inner)), 1))

    def _padding(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        """Return how many of each row's targets are padding."""
        counts = np.zeros(len(indices), np.int32)
        for part in blocks(0, len(indices), _SCANNED_ROWS):
            rows = as_rows(self.inner.fetch(indices[part], epoch))
            if has_field(rows, "target"):
                target = token_column(rows, "target")
                running_total = offsets_of(target.flat() == self._pad)
                counts[part] = np.diff(running_total[offsets_of(target.lengths)])
        return counts

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        lengths = self.inner.lengths(indices, epoch)
        known = self._known
        padding = known.array[indices] if known else self._padding(indices, epoch)
        if not padding.any():
            return lengths
        return {"source": longest(lengths), "target": counted(lengths) - padding}


class ScoringCollator:
    """Tells ``fairseq-eval-lm`` where each row's response starts.

    Its ``SequenceScorer`` takes a row's scores from ``start_indices`` on. Without
    them, it would give the prompt's scores to the response's tokens.

    Args:
        bos: The token that the command strips from each target, if it strips one.
    """

    def __init__(
        self, collator: Collator, *, pad: int, bos: int | None, context_window: int
    ) -> None:
        self._collator, self._pad, self._bos = collator, pad, bos
        self._context_window = context_window

    def __call__(self, samples: Samples) -> dict[str, Any]:
        batch: dict[str, Any] = self._collator(samples)
        counts = batch["target"] != self._pad
        # A target that counts after one that does not begins a response.
        begins = counts[:, 1:] & ~counts[:, :-1]
        if not begins.any():
            return batch
        if (counts[:, 0] + begins.sum(1) > 1).any():
            raise ValueError(
                "fairseq-eval-lm scores one stretch of each row, but a row's target "
                "has padding between two. Use fairseq-validate"
            )
        if self._context_window:
            raise ValueError(
                "--context-window would put other rows before a prompt. Remove the "
                "flag, or score the prompts in a split of their own"
            )
        starts = counts.int().argmax(1)
        if self._bos is not None:
            prompted = torch.nonzero(starts).ravel()
            starts[prompted] -= 1
            batch["target"][prompted, starts[prompted]] = self._bos
        return {**batch, "start_indices": starts}
