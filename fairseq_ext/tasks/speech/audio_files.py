"""Checking a folder's audio before training."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import Lengths, evenly
from fairseq_ext.corpus.filtering import Criterion
from fairseq_ext.corpus.record import record_of
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.tasks.schema import TaskSchema

_CHECKED_FILES = 32
#: A compressed file's header may give its length only roughly.
_LENGTH_TOLERANCE = 0.05


def _is_audio_file(path: str) -> bool:
    return os.path.isfile(path) and not path.endswith(".npy")


def _header(path: str) -> Any:
    import soundfile

    return soundfile.info(path)


def check_sample_rate(paths: Sequence[str], expected: int) -> None:
    """Check some files' headers. fairseq would only fail on reading such a file."""
    for path in (paths[row] for row in evenly(len(paths), _CHECKED_FILES)):
        if _is_audio_file(path) and (rate := _header(path).samplerate) != expected:
            raise ValueError(
                f"{path} has a sample rate of {rate}, but the task's is "
                f"{expected}. Resample the folder"
            )


def _listed_files(dataset: Any) -> dict[str, int]:
    """Return some files of a stock dataset, with the sizes that its manifest gives."""
    if hasattr(dataset, "audio_names"):  # HuBERT's
        root, name_of = dataset.audio_root, dataset.audio_names.__getitem__
    elif hasattr(dataset, "text_compressor"):
        root = dataset.root_dir

        def name_of(row: int) -> str:
            name = dataset.fnames[row]
            name = name.as_py() if hasattr(name, "as_py") else name
            return str(dataset.text_compressor.decompress(name))

    else:
        return {}
    rows = evenly(len(dataset), _CHECKED_FILES).tolist()
    return {os.path.join(root, name_of(r)): int(dataset.sizes[r]) for r in rows}


def _check_exists(path: str) -> None:
    # A clip inside a zip file is written FILE:OFFSET:LENGTH.
    if not os.path.isfile(re.sub(r":\d+:\d+$", "", path)):
        fix = "Correct that clip, or the folder on the manifest's first line"
        if not os.path.isabs(path):
            fix = (
                f"It is looked for from {os.getcwd()}; put the whole path of the "
                "audio's folder on the manifest's first line"
            )
        raise FileNotFoundError(f"the manifest lists {path}, which is missing. {fix}")


def check_clips(dataset: Any) -> None:
    """Check that 32 of a manifest's clips exist, with the stated rate and length."""
    listed = _listed_files(dataset)
    for path in listed:
        _check_exists(path)
    if listed:
        check_sample_rate(list(listed), dataset.sample_rate)
    for path in filter(_is_audio_file, listed):
        frames = _header(path).frames
        if abs(frames - listed[path]) > _LENGTH_TOLERANCE * frames:
            raise ValueError(
                f"{path} has {frames:,} samples, but its manifest says "
                f"{listed[path]:,}. Hours, shares and --max-tokens go by the manifest, "
                "so make it again"
            )


def _is_empty(lengths: Lengths) -> np.ndarray:
    return next(iter(lengths.values())) == 0


class AudioSchema(TaskSchema):
    """For the tasks that read waveforms from a manifest."""

    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        self.units_per_second = task.cfg.sample_rate

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.task.cfg
        return {
            "--num-batch-buckets": getattr(cfg, "num_batch_buckets", 0),
            "--multi-corpus-keys": getattr(cfg, "multi_corpus_keys", None),
            "--subsample": getattr(cfg, "subsample", 1) not in (None, 1),
        }

    def from_stock(self, rows: DatasetView) -> DatasetView:
        """Check the audio. Drop empty clips, as a batch is cropped to its shortest."""
        *_, adapter = rows.descendants()
        stock = getattr(adapter, "dataset", None)
        check_clips(getattr(stock, "dataset", stock))  # CTC's labels wrap the audio.
        if any(self.refused_flags("").values()):
            return rows  # These flags rely on the stock dataset's own indices.
        return Criterion("empty clip", _is_empty).selected(record_of(rows))
