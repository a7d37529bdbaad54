"""A speech corpus: clips, their labels, and the step that makes the task's samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import Lengths, evenly
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.corpus.zip import Zip
from fairseq_ext.formats.audio import Sound
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Sample, Samples, as_rows, with_ids
from fairseq_ext.samples.trees import digest
from fairseq_ext.transforms import Speed

SOURCE = "source"


class Utterances(Zip):
    """Each clip's ``Sound``, as ``source``, and the ids of its labels."""

    #: For a manifest, the checksum that saved positions hold.
    saved_checksum: str | None = None

    def __init__(self, sounds: DatasetView, labels: Mapping[str, DatasetView]) -> None:
        super().__init__({SOURCE: sounds, **labels}, as_tuples=False)
        self.sounds, self.labels = sounds, labels

    def label_files(self) -> Mapping[str, DatasetView]:
        return {name: own for name, own in self.labels.items() if own.padding}

    def locate(self, index: int, epoch: int) -> str:
        return self.sounds.locate(index, epoch)

    def checksum(self, epoch: int) -> str:
        return self.saved_checksum or super().checksum(epoch)


class StockCollater(Transform):
    """Gives samples an id, and the collater of one of fairseq's datasets."""

    collator: Collator
    changes_lengths = False
    adds_ids = True
    # The collaters crop clips at random, so each batch must have its own seed.
    runs_user_code = True

    def __init__(self, collater: Collator) -> None:
        self.collator = collater

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        return with_ids(samples, rows, add=True)


class Finishing(StockCollater):
    """Turns utterances into the samples of ``stock``. Maps of audio come before it."""

    changes_lengths = True

    def __init__(self, stock: Any, collater: Collator) -> None:
        super().__init__(collater)
        self.stock = stock

    def sample(self, row: int, waveform: np.ndarray, labels: dict[str, Any]) -> Sample:
        raise NotImplementedError

    def stock_with_sizes(self, sizes: np.ndarray) -> Any:
        """Return a copy of ``stock`` that can order clips of so many samples."""
        raise NotImplementedError

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        finished = []
        for row, labels in zip(rows.tolist(), as_rows(samples), strict=True):
            finished.append(self.sample(row, labels.pop(SOURCE).waveform(), labels))
        return finished


def unfinished(rows: Corpus) -> tuple[Corpus, Finishing | None]:
    """Return a corpus without its last step, if that step finishes it, and the step."""
    last = rows.steps[-1] if rows.steps else None
    if last is None or not isinstance(last.transform, Finishing):
        return rows, None
    return rows.rebuilt(keeps=lambda step: step is not last), last.transform


def shortest_clips(rows: Corpus, indices: np.ndarray) -> np.ndarray:
    """Return the fewest samples that the clips have in any use."""
    lengths: Lengths = rows.source.max_lengths(rows.source_rows(indices))
    for step in rows.steps:
        if isinstance(step.transform, Speed):
            lengths = step.transform.at(lengths, step.transform.factors.max())
    return lengths[SOURCE]


def manifest_checksum(rows: Corpus, source: Utterances, finishing: Finishing) -> str:
    """Return the hash that saved positions hold of a manifest, without reading audio.

    It is of the shapes and labels of four samples, as fairseq's dataset numbers them.
    """
    indices = evenly(len(rows), 4)
    listed = rows.source_rows(indices)
    sizes = shortest_clips(rows, indices).tolist()
    labels = {name: own.fetch(listed, 1) for name, own in source.labels.items()}
    silent = [
        {SOURCE: Sound.of(np.zeros(size, np.float32))}
        | {name: column[at] for name, column in labels.items()}
        for at, size in enumerate(sizes)
    ]
    clips = f"{len(rows)}:{digest(finishing.apply(silent, indices, 0), floats=False)}"
    files = [own.checksum(1) for own in source.labels.values()]
    return f"{key_of(clips, *files):x}" if files else clips


class InStockOrder(SameRows):
    """The same rows, ordered as fairseq's dataset of them would order them."""

    def __init__(self, inner: DatasetView, stock: Callable[[], Any]) -> None:
        super().__init__(inner)
        self._stock = stock

    def ordered_indices(self) -> np.ndarray:
        return np.asarray(self._stock().ordered_indices())
