"""The base of the tasks whose models read waveforms: wav2vec and HuBERT."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data.audio.raw_audio_dataset import RawAudioDataset

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.filtering import Criterion
from fairseq_ext.corpus.record import Corpus, record_of
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.manifests import ManifestClips, read_manifest
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.building.preprocessed import check_is_folder
from fairseq_ext.recipe.building.schema import RecipeCorpus, refuse_label_keys
from fairseq_ext.recipe.nodes import RecordsNode, TaskNode, split_kind
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Sample
from fairseq_ext.tasks.speech.rows import SOURCE, Finishing, manifest_checksum
from fairseq_ext.tasks.speech.schema import SpeechSchema, without_empty_clips

#: With any of these settings, fairseq's dataset does more than read each clip.
_STOCK_SETTINGS = (
    "binarized_dataset",
    "multi_corpus_keys",
    "num_batch_buckets",
    "precompute_mask_config",
    "precompute_mask_indices",
)


class Waveforms(Finishing):
    """Makes the samples of ``stock``, a dataset of fairseq's that has no rows.

    Args:
        longest: The samples that a longer clip counts as, since it is cropped.
    """

    def __init__(
        self, stock: Any, longest: int | None, collater: Collator | None = None
    ) -> None:
        super().__init__(stock, collater or stock.collater)
        self.longest = longest

    def normalised(self, waveform: torch.Tensor) -> Any:
        return self.stock.postprocess(waveform, self.stock.sample_rate)

    def labelled(self, labels: dict[str, torch.Tensor]) -> dict[str, Any]:
        return {name: ids.int() for name, ids in labels.items()}

    def sample(self, row: int, waveform: np.ndarray, labels: dict[str, Any]) -> Sample:
        source = self.normalised(torch.from_numpy(waveform))
        return {"id": row, SOURCE: source, **self.labelled(labels)}

    def max_lengths(self, lengths: Lengths) -> Lengths:
        return {**lengths, SOURCE: lengths[SOURCE].clip(0, self.longest)}

    def stock_with_sizes(self, sizes: np.ndarray) -> Any:
        stock = copy.copy(self.stock)
        stock.sizes = sizes
        return stock


class WaveformSchema(SpeechSchema):
    #: The settings of the checkpoint being decoded, which say how to read audio.
    trained_cfg: Any = None

    @property
    def audio_cfg(self) -> Any:
        return self.trained_cfg or self.cfg

    @property
    def sample_rate(self) -> int:  # type: ignore[override]
        return int(getattr(self.audio_cfg, "sample_rate", None) or self.cfg.sample_rate)

    @property
    def units_per_second(self) -> int:  # type: ignore[override]
        return self.sample_rate

    def raw_audio_dataset(self) -> RawAudioDataset:
        """Return wav2vec's dataset, with no rows, as the stock task would set it up."""
        cfg = self.audio_cfg
        return RawAudioDataset(
            self.sample_rate,
            max_sample_size=self.cfg.max_sample_size,
            pad=cfg.labels is not None or cfg.enable_padding,
            normalize=cfg.normalize,
        )

    def finishing(self, split: str) -> Waveforms:
        stock = self.raw_audio_dataset()
        return Waveforms(stock, None if stock.pad else self.cfg.max_sample_size)

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.cfg
        return {
            "--num-batch-buckets": getattr(cfg, "num_batch_buckets", 0),
            "--multi-corpus-keys": getattr(cfg, "multi_corpus_keys", None),
            "--subsample": getattr(cfg, "subsample", 1) not in (None, 1),
        }

    def _stock_settings(self) -> list[str]:
        given = [n for n in _STOCK_SETTINGS if getattr(self.audio_cfg, n, None)]
        # The task's own `tpu` comes out as True for a checkpoint that lacks the flag.
        if self.settings.get("common", "tpu"):
            given.append("tpu")
        return given + ["subsample"] * self.refused_flags("")["--subsample"]

    def needs_stock_loader(self, split: str) -> bool:
        return bool(self._stock_settings())

    def from_stock(self, rows: DatasetView) -> DatasetView:
        if rows.split_settings is not None or any(self.refused_flags("").values()):
            return rows  # These flags rely on the stock dataset's own indices.
        return without_empty_clips(record_of(rows))

    def labels_in_folder(
        self, node: TaskNode, name: str, clips: Clips
    ) -> Mapping[str, DatasetView]:
        """Return the labels of a manifest's clips, by field."""
        refuse_label_keys(node)
        return {}

    def labels_in_table(
        self, node: RecordsNode, table: RecordDataset
    ) -> Mapping[str, DatasetView]:
        return {}

    def open_manifest(self, node: TaskNode, split: str, seed: int) -> RecipeCorpus:
        check_is_folder(node.folder)
        name = node.split or split_kind(split) or split
        clips = ManifestClips(read_manifest(Path(node.folder, f"{name}.tsv")))
        rows = self.utterances(clips, self.labels_in_folder(node, name, clips), ())
        source: Any = rows.source
        finishing = self.finishing(split)
        source.saved_checksum = manifest_checksum(rows, source, finishing)
        return self.corpus_of(node, rows, finishing, {})

    def open_table(
        self,
        node: RecordsNode,
        split: str,
        table: RecordDataset,
        clips: Clips,
        texts: Mapping[str, Sequence[Text]],
    ) -> RecipeCorpus:
        if settings := self._stock_settings():
            raise ValueError(
                f"{settings[0]} cannot be honoured for `records`. Remove it, or give "
                "the corpus as a `task` folder"
            )
        labels = self.labels_in_table(node, table)
        rows = self.utterances(clips, labels, tuple(table.drops(1)))
        return self.corpus_of(node, rows, self.finishing(split), texts)

    def within_limits(self, rows: Corpus) -> Corpus:
        tests: dict[str, Callable[..., np.ndarray]] = {
            "min_sample_size": np.less,
            "max_keep_size": np.greater,
        }
        for setting, test in tests.items():
            if limit := getattr(self.cfg, setting, None):
                kept = Criterion(setting, partial(_beyond, test, limit)).selected(rows)
                if len(rows) and not len(kept):
                    sizes = rows.max_lengths(np.arange(len(rows)))[SOURCE]
                    raise ValueError(
                        f"{setting} is {limit:,}, which leaves none of its clips, of "
                        f"{sizes.min():,} to {sizes.max():,} samples"
                    )
                rows = kept
        return rows

    def with_map_of_samples(self, rows: Corpus, transform: Transform) -> Corpus:
        finishing = self.finishing("train")
        if finishing.longest and transform.changes_lengths:
            return super().with_map_of_samples(rows, transform)
        rows = rows.mapped(transform)
        if finishing.stock.normalize:
            return record_of(rows.map(finishing.normalised, SOURCE))
        return rows


def _beyond(
    test: Callable[..., np.ndarray], limit: int, lengths: Lengths
) -> np.ndarray:
    return test(lengths[SOURCE], limit)
