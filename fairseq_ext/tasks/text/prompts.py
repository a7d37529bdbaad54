"""A language model's rows that are trained on their responses alone.

Such a row's ``target`` is padding over the prompt, which every criterion ignores. Its
lengths give the whole row as ``source``, and only the targets that count as ``target``.
So batches are sized by the whole row, and token shares count the response.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

import numpy as np

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.collators.columns import has_field
from fairseq_ext.core.lengths import Lengths, blocks, counted, longest
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.corpus.record import record_of
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.nodes.table_keys import MESSAGES
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column

logger = logging.getLogger(__name__)

PROMPT_FIELDS = ("prompt", "response")
_SCANNED_ROWS = 1024


class _Finish(Transform):
    """Makes a language model's samples, ``source`` and ``target``.

    Args:
        bos: A token to put before the input, for ``--add-bos-token``.
    """

    def __init__(self, *, pad: int, eos: int, bos: int | None) -> None:
        self._pad, self._eos, self._bos = pad, eos, bos

    def _sample(self, tokens: Ragged, target: Ragged) -> Rows:
        source = tokens.shifted(self._eos)
        if self._bos is not None:
            source, target = source.insert(0, self._bos), target.insert(0, self._pad)
        return Rows({"source": source, "target": target})


class JoinPrompt(_Finish):
    """Makes a sample of the prompt, the response and one ``</s>``."""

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
        target = Ragged(padding, prompt.lengths).join(response)
        return self._sample(prompt.join(response), target)

    def max_lengths(self, lengths: Lengths) -> Lengths:
        prompt, response = (lengths[name] for name in PROMPT_FIELDS)
        whole = prompt - 1 + response + int(self._bos is not None)
        return {"source": whole, "target": response}


class FinishChat(_Finish):
    """Makes ``source`` of a chat's ``messages``. Its ``target`` is ready."""

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        fields = as_rows(samples)
        return self._sample(*(token_column(fields, f) for f in (MESSAGES, "target")))

    def max_lengths(self, lengths: Lengths) -> Lengths:
        whole = lengths[MESSAGES] + int(self._bos is not None)
        return {"source": whole, "target": lengths["target"]}


def rows_where(
    rows: DatasetView, test: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the indices that pass a test, which is given a block of them at a time."""
    parts = (part[test(part)] for part in blocks(0, len(rows)))
    return np.concatenate([np.empty(0, np.int64), *parts])


def long_rows(rows: DatasetView, limit: int) -> np.ndarray:
    return rows_where(rows, lambda part: longest(rows.max_lengths(part)) > limit)


def without_long_rows(
    rows: DatasetView, limit: int, name: str, *, may_drop: bool
) -> DatasetView:
    """Drop the rows of more than ``limit`` tokens, and log how many there were."""
    too_long = long_rows(rows, limit)
    if not len(too_long):
        return rows
    fault = (
        f"{len(too_long):,} of {len(rows):,} prompts with their responses are longer "
        f"than {limit:,} tokens; the first is {rows.locate(int(too_long[0]), 1)}"
    )
    if len(too_long) == len(rows):
        raise ValueError(f"{fault}. Raise --tokens-per-sample, or `truncate` them")
    if not may_drop:
        raise ValueError(
            f"{fault}. Raise --tokens-per-sample, `truncate` them, or leave them out "
            "of the score with --skip-invalid-size-inputs-valid-test"
        )
    logger.warning("corpus %r: %s. They are dropped", name, fault)
    return record_of(rows).without(too_long, f"longer than {limit} tokens")


def without_unanswered(rows: DatasetView) -> DatasetView:
    """Drop the chats of which ``truncate`` has left no token of a response."""
    unanswered = rows_where(rows, lambda part: counted(rows.lengths(part, 1)) == 0)
    if not len(unanswered):
        return rows
    if len(unanswered) == len(rows):
        raise ValueError(
            "`truncate` leaves no response in any chat. Raise its `max_length`, or "
            "give it `keep: end`"
        )
    return record_of(rows).without(unanswered, "no response left by truncate")


class PaddedTargets(SameRows):
    """Finished rows, with lengths that leave out the padding in targets."""

    own_traits = Traits(omits_padding=True)

    def __init__(self, inner: DatasetView, pad: int) -> None:
        super().__init__(inner)
        self._pad = pad
        # Rows that are the same in every epoch are read once.
        self._known: StoredArray | None = None
        if not inner.varies_by_epoch:
            self._known = StoredArray(self._counted(np.arange(len(inner)), Uses(1)))

    def _counted(self, indices: np.ndarray, uses: Uses) -> np.ndarray:
        """Return how many of each row's targets are not padding."""
        counts = counted(self.inner.lengths_of_uses(indices, uses)).astype(np.int32)
        for part in blocks(0, len(indices), _SCANNED_ROWS):
            rows = as_rows(self.inner.fetch_uses(indices[part], uses.take(part)))
            if has_field(rows, "target"):
                target = token_column(rows, "target")
                running_total = offsets_of(target.flat() != self._pad)
                counts[part] = np.diff(running_total[offsets_of(target.lengths)])
        return counts

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        lengths = self.inner.lengths_of_uses(indices, uses)
        known = self._known
        counts = known.array[indices] if known else self._counted(indices, uses)
        if np.array_equal(counts, counted(lengths)):
            return lengths
        return {"source": longest(lengths), "target": counts}
