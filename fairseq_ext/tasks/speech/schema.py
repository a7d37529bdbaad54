"""What the speech tasks have in common: making corpora of clips."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.filtering import Criterion
from fairseq_ext.corpus.record import Corpus, record_of
from fairseq_ext.corpus.sources.clips import Sounds
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.corpus.zip import Zip
from fairseq_ext.datasets.concat import ConcatDataset
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.building.raw_corpus import Original
from fairseq_ext.recipe.building.schema import TRANSCRIPT, RecipeCorpus
from fairseq_ext.recipe.nodes import Node, TaskNode
from fairseq_ext.samples.rows import as_rows, token_column
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.speech.rows import (
    SOURCE,
    Finishing,
    InStockOrder,
    StockCollater,
    Utterances,
    unfinished,
)
from fairseq_ext.tasks.split_dataset import Split

EMPTY_CLIP = "empty clip"
#: The reasons for which the stock tasks drop clips too.
_STOCK_DROPS = {"min_sample_size", "max_keep_size"}


class SpeechSchema(TaskSchema):
    """A corpus is clips and their labels, and a last step makes stock's samples."""

    kinds = ("records", "task", "python")
    reads_audio = True
    sample_rate: int

    # Each task has its own of these.

    def finishing(self, split: str) -> Finishing:
        """Return the step that makes a split's samples, and has their collater."""
        raise NotImplementedError

    def open_manifest(self, node: TaskNode, split: str, seed: int) -> RecipeCorpus:
        raise NotImplementedError

    def needs_stock_loader(self, split: str) -> bool:
        """Say whether a folder's split has a form that only fairseq can read."""
        return False

    def within_limits(self, rows: Corpus) -> Corpus:
        """Drop the clips that the stock task's own settings leave out."""
        return rows

    def with_map_of_samples(self, rows: Corpus, transform: Transform) -> Corpus:
        """Apply a map of audio to samples that are the task's own already."""
        raise ValueError(
            f"`{transform.name}` changes audio, but this corpus gives finished "
            "samples. List its audio files, and put the map before any `python` map"
        )

    # Opening a corpus.

    def open_folder(self, node: TaskNode, split: str, seed: int) -> RecipeCorpus | None:
        if self.needs_stock_loader(node.split or split):
            return None
        return self.open_manifest(node, split, seed)

    def utterances(
        self, clips: Clips, labels: Mapping[str, DatasetView], unread: tuple[Any, ...]
    ) -> Corpus:
        """Return the rows that are neither bad nor beyond the task's limits."""
        source = Utterances(Sounds(clips, self.sample_rate), labels)
        rows = Corpus(source, unread=unread).without(clips.bad_rows, "bad_rows")
        return self.within_limits(rows)

    def corpus_of(
        self,
        node: Node,
        rows: Corpus,
        finishing: Finishing,
        texts: Mapping[str, Sequence[Text]],
    ) -> RecipeCorpus:
        """Return the rows of ``utterances`` as a corpus that gives stock's samples."""
        source: Any = rows.source
        clips, labels = source.sounds.clips, list(source.labels.values())
        # Rows are compared by their transcripts too, for which no audio is decoded.
        compared = Zip({TRANSCRIPT: labels[0]}, as_tuples=False) if labels else source

        def content() -> list[object]:
            written = [[part.content for part in parts] for parts in texts.values()]
            return [clips.content, clips.folders, written, source.checksum(1)]

        original = Original(Corpus(compared), content, texts, clips=clips)
        rows = without_empty_clips(rows).mapped(finishing)
        rows.shuffle = finishing.stock.shuffle
        return RecipeCorpus(rows, node, None, is_finished=True, original=original)

    def with_audio_map(self, rows: Corpus, transform: Transform) -> Corpus:
        sounds, finishing = unfinished(rows)
        if finishing is None:
            return self.with_map_of_samples(rows, transform)
        return sounds.mapped(transform).mapped(finishing)

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        if corpus.rows.collator is None:  # A `python` node's samples need the task's.
            return corpus.rows.mapped(StockCollater(self.finishing(split).collator))
        return corpus.rows

    def read_tokens(
        self, view: DatasetView, rows: np.ndarray, epoch: int
    ) -> Iterator[tuple[str, Ragged]]:
        """Follow rows down to their labels, so that no audio is read."""
        if labels := view.label_files():
            for name, own in labels.items():
                yield name, token_column(as_rows(own.fetch(rows, epoch)), BARE)
        elif view.children:
            for number, part in view.needs(rows, epoch):
                yield from self.read_tokens(view.children[number], part, epoch)
        elif self.fields:
            yield from super().read_tokens(view, rows, epoch)

    # The data folder, and fairseq's own order.

    def load_stock_split(self, split: str, **kwargs: Any) -> None:
        """Read a split of the data folder as a recipe's ``task`` node would."""
        folder = self.settings.data_folder
        node = TaskNode(name=split, where=str(folder), folder=folder, split=split)
        corpus = self.open_folder(node, split, self.settings.seed)
        if corpus is None:
            super().load_stock_split(split, **kwargs)
            return
        rows = record_of(self.finish(corpus, split))
        is_as_stock = {drop.reason for drop in rows.drops(1)} <= _STOCK_DROPS
        stock = self.stock_for(rows) if is_as_stock else None
        dataset = Split(ConcatDataset({split: rows}), split, {}, stock=stock)
        self.task.datasets[split] = dataset

    def link_to_stock(self, dataset: Split, node: Node) -> None:
        """Let ``--batch-order stock`` order one corpus as the stock task would."""
        if not (node.children or node.steps or node.has("ratio") or node.epoch_size):
            [rows] = dataset.corpora.values()
            dataset.stock = self.stock_for(record_of(rows))

    def stock_for(self, rows: Corpus) -> Any:
        """Return a dataset that plans some rows as the stock task would, if any."""
        _, finishing = unfinished(rows)
        return finishing and InStockOrder(rows, partial(_with_sizes, finishing, rows))


def _with_sizes(finishing: Finishing, rows: Corpus) -> Any:
    listed = rows.source_rows(np.arange(len(rows)))
    return finishing.stock_with_sizes(rows.source.max_lengths(listed)[SOURCE])


def _is_empty(lengths: Lengths) -> np.ndarray:
    return next(iter(lengths.values())) == 0


def without_empty_clips(rows: Corpus) -> Corpus:
    """A batch is cropped to its shortest clip, so an empty one would empty it."""
    return Criterion(EMPTY_CLIP, _is_empty).selected(rows)
