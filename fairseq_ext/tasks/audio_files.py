"""Checking a folder's audio before training."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths
from fairseq_ext.datasets.select.criteria import Criterion
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.recipe.schema import Schema

_CHECKED_FILES = 32


def spread(rows: int) -> list[int]:
    """Return a few row numbers from all over a corpus."""
    return [int(row) for row in np.linspace(0, rows - 1, min(rows, _CHECKED_FILES))]


def check_sample_rate(paths: Sequence[str], expected: int) -> None:
    """Read some files' headers. fairseq would fail at the first batch that has one."""
    for path in (paths[row] for row in spread(len(paths))):
        if os.path.isfile(path) and not path.endswith(".npy"):
            import soundfile

            rate = soundfile.info(path).samplerate
            if rate != expected:
                raise ValueError(
                    f"{path} has a sample rate of {rate}, but the task's is "
                    f"{expected}. Resample the folder"
                )


def _is_empty(lengths: Lengths) -> np.ndarray:
    return next(iter(lengths.values())) == 0


class AudioSchema(Schema):
    """For the tasks that read waveforms from a manifest."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.units_per_second = task.cfg.sample_rate

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.task.cfg
        return {
            "--num-batch-buckets": getattr(cfg, "num_batch_buckets", 0),
            "--multi-corpus-keys": getattr(cfg, "multi_corpus_keys", None),
            "--subsample": getattr(cfg, "subsample", 1) not in (None, 1),
        }

    def from_stock(self, rows: DatasetView) -> DatasetView:
        """Drop empty clips, to which a batch would be cropped."""
        if any(self.refused_flags("").values()):
            return rows  # These go by the stock dataset's own indices.
        return Criterion("empty clip", _is_empty).selected(rows)

    def check_folder(self, stock_task: Any, dataset: Any) -> None:
        audio, paths = getattr(dataset, "dataset", dataset), []
        for row in spread(len(audio)):
            if hasattr(audio, "audio_names"):  # HuBERT's
                paths.append(os.path.join(audio.audio_root, audio.audio_names[row]))
            elif hasattr(audio, "text_compressor"):
                name = audio.fnames[row]
                name = name.as_py() if hasattr(name, "as_py") else name
                name = audio.text_compressor.decompress(name)
                paths.append(os.path.join(audio.root_dir, name))
        check_sample_rate(paths, self.task.cfg.sample_rate)
