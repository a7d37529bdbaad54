"""The ``loss`` and the ``gain`` of each row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.models import FairseqEncoderDecoderModel, FairseqLanguageModel

from fairseq_ext.by_line.model import LoadedModels
from fairseq_ext.by_line.output import Progress
from fairseq_ext.core.lengths import longest
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.formats.row_hashes import hash_numbers
from fairseq_ext.metrics.criteria import Recorder
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.samples.rows import as_rows, token_column


class Scorer:
    """Gives a line of TSV for each row. Losses are in bits a token, as fairseq logs."""

    def __init__(self, loaded: LoadedModels, split: str) -> None:
        self._loaded, self._split = loaded, split
        self._criterion = _criterion(loaded)
        self._has_gain = loaded.schema.pair is not None
        self.columns = ["loss", "gain"] if self._has_gain else ["loss"]

    def __call__(self, corpus: RecipeCorpus, progress: Progress) -> list[str | None]:
        loaded = self._loaded
        pieces, owners = loaded.schema.finish_by_row(corpus, self._split)
        dataset = loaded.collated(pieces, corpus, self._split)
        lengths = dataset.lengths(np.arange(len(dataset)), 1)
        rows, costs = loaded.fitting(lengths), longest(lengths)
        # By piece: its loss and tokens, after its own source and after another.
        own, other = np.zeros((2, len(dataset), 2))
        sources, others = None, np.full(len(dataset), -1)
        if self._has_gain and len(rows):
            if "target" not in lengths:
                raise ValueError("it has no targets to score")
            sources = token_column(as_rows(dataset.fetch(rows, 1)), "source")
            others[rows] = _others_of_like_length(sources)
            costs = np.maximum(costs, sources.lengths[others])
        for batch in loaded.batches(rows, costs[rows]):
            samples = dataset.fetch(batch, 1)
            self._add_losses(loaded.batch(dataset, samples, batch), own)
            if sources is not None and others[batch[0]] >= 0:
                samples = as_rows(samples).replace(
                    "source", sources.take(others[batch])
                )
                self._add_losses(loaded.batch(dataset, samples, batch), other)
            progress(len(batch) / len(dataset))
        loss, after_other = (
            _means(sums, owners, len(corpus.rows)) for sums in (own, other)
        )
        table = np.stack([loss, after_other - loss], 1)[:, : len(self.columns)]
        return list(map(_tsv_line, table.tolist()))

    def _add_losses(self, batch: Any, sums: np.ndarray) -> None:
        recorder, ids = Recorder.of(self._criterion), batch["id"].cpu().numpy()
        if recorder is None:
            raise ValueError(f"{type(self._criterion).__name__} gives no loss by row")
        with torch.no_grad(), recorder.recording(is_training=False):
            self._criterion(self._loaded.models[0], batch)
        sums[ids] = recorder.losses(batch).cpu().numpy()[: len(ids)]


def _tsv_line(scores: list[float]) -> str | None:
    """Return None for a row that has no loss. A missing gain is an empty cell."""
    if not math.isfinite(scores[0]):
        return None
    return "\t".join(f"{n:.6f}" if math.isfinite(n) else "" for n in scores)


def _criterion(loaded: LoadedModels) -> Any:
    """Return CTC, or else the cross-entropy without any smoothing."""
    settings, [model] = loaded.saved.criterion, loaded.models
    if getattr(settings, "_name", None) == "ctc":
        criterion = loaded.task.build_criterion(settings)
        # Or a transcript that is too long for its clip would get the best score, 0.
        criterion.zero_infinity = False
        return criterion
    writes_text = isinstance(model, (FairseqEncoderDecoderModel, FairseqLanguageModel))
    if loaded.schema.reads_audio or not writes_text:
        raise ValueError(
            f"a {type(model).__name__} cannot be scored. Give a model that translates "
            "text, a language model, or one that was trained with CTC"
        )
    return CrossEntropyCriterion(loaded.task, sentence_avg=False)


def _others_of_like_length(sources: Ragged) -> np.ndarray:
    """Return for each row one whose source is next in length; -1 if all are the same.

    A copy of the row's own source is never chosen. Sources of one length are ordered by
    a hash, since the next line of a file is often about the same things.
    """
    hashes = hash_numbers(sources.flat(), sources.lengths)[:, 0]
    keys = np.stack([sources.lengths.astype(np.uint64), hashes], 1)
    _, firsts, ranks = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    if len(firsts) < 2:
        return np.full(len(keys), -1)
    following = np.append(firsts[1:], firsts[-2])
    preceding = np.insert(firsts[:-1], 0, firsts[1])
    own, lengths = sources.lengths[firsts].astype(np.int64), sources.lengths
    is_nearer = abs(lengths[preceding] - own) < abs(lengths[following] - own)
    others: np.ndarray = np.where(is_nearer, preceding, following)[ranks.reshape(-1)]
    return others


def _means(sums: np.ndarray, owners: np.ndarray, rows: int) -> np.ndarray:
    """Return each row's loss in bits a token, from its pieces'. NaN if it has none."""
    losses, tokens = (np.bincount(owners, column, rows) for column in sums.T)
    means: np.ndarray = losses / np.where(tokens, tokens, np.nan) / math.log(2)
    return means
