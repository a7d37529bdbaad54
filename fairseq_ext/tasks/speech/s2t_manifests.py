"""The manifests of speech to text, with ``audio``, ``n_frames``, ``tgt_text``."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairseq_ext.core.errors import errors_from
from fairseq_ext.core.lengths import BARE, Lengths, evenly
from fairseq_ext.core.watch import unnoted
from fairseq_ext.corpus.foreign.adapter import Adapter
from fairseq_ext.corpus.foreign.lengths import speech_lengths
from fairseq_ext.corpus.sources.records import Feature, RecordDataset
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.audio import Sound, holds_features, path_on_disk
from fairseq_ext.formats.manifests import CHECKED_CLIPS, LENGTH_TOLERANCE
from fairseq_ext.formats.origin import Origin, Places
from fairseq_ext.formats.table_clips import AUDIO
from fairseq_ext.recipe.building.schema import TRANSCRIPT
from fairseq_ext.samples.rows import Samples
from fairseq_ext.tasks.speech.filter_banks import sample_rate_of, source_of

TEXT_COLUMN = "tgt_text"
_OPTIONAL_COLUMNS = "id", "speaker", "src_text", "src_lang", "tgt_lang"
#: Programs count the frames at a clip's ends in several ways.
_SPARE_FRAMES = 3


def read_table(path: Path) -> RecordDataset:
    if not path.is_file():
        raise FileNotFoundError(f"Dataset not found: {path}")
    features = {
        AUDIO: Feature(AUDIO, str),
        "n_frames": Feature("n_frames", int),
        TEXT_COLUMN: Feature(TEXT_COLUMN, str),
    }
    # fairseq takes quotes for part of the text.
    read = partial(RecordDataset, path, quoting=False, required=[AUDIO])
    names = read(features).notes[0].names
    table = read(
        features | {n: Feature(n, str) for n in _OPTIONAL_COLUMNS if n in names}
    )
    if not len(table):
        raise ValueError(f"{path} lists no clips")
    return table


def audio_folder(table: RecordDataset, folders: Sequence[Path]) -> Path:
    """Return the first of ``folders`` that has any of a few of the listed files."""
    names = table.column(AUDIO).take(evenly(len(table), 4)).to_pylist()
    for folder in folders:
        if any(os.path.exists(path_on_disk(str(folder / name))) for name in names):
            return folder
    return folders[0]


def stock_rows(table: RecordDataset, folder: Path) -> list[dict[str, Any]]:
    """Return the rows as fairseq reads them, with whole paths."""
    columns = {field: table.column(field).to_pylist() for field in table.fields}
    columns[AUDIO] = [os.path.join(folder, name) for name in columns[AUDIO]]
    columns.setdefault("id", columns[AUDIO])
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def is_off(listed: Any, frames: Any) -> Any:
    return np.abs(listed - frames) > np.maximum(
        LENGTH_TOLERANCE * frames, _SPARE_FRAMES
    )


def wrong_frames(file: str, listed: int, frames: int) -> ValueError:
    return ValueError(
        f"{file} has {frames:,} frames, but its n_frames is {listed:,}. Shares and "
        "--max-tokens go by n_frames, so make the manifest again. Filter banks have "
        "100 frames a second"
    )


def has_own_augmentation(stock: Any) -> bool:
    """Say whether a dataset uses the transforms that only fairseq's git main has."""
    groups = (getattr(stock, f"{n}_transforms", None) for n in ("waveform", "dataset"))
    return any(getattr(group, "transforms", None) for group in groups)


def read_without_torchaudio(stock: Any) -> None:
    """Make a stock dataset decode and resample as we do, and check each clip."""
    if not has_own_augmentation(stock):
        has_features = holds_features(stock.audio_paths[0])
        stock._get_source_audio = partial(_checked_source, stock, has_features)


def _checked_source(stock: Any, has_features: bool, index: int) -> torch.Tensor:
    path, listed = stock.audio_paths[index], stock.n_frames[index]
    if has_features:
        try:
            source = type(stock)._get_source_audio(stock, index)
        except (EOFError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error})") from None
    else:
        source = source_of(
            stock, Sound.read(path, sample_rate_of(stock.cfg)).waveform()
        )
    if is_off(listed, len(source)):
        raise wrong_frames(path, listed, len(source))
    return source


class Targets(DatasetView):
    """The ids that a stock dataset makes of each ``tgt_text``, with its tags."""

    def __init__(self, stock: Any) -> None:
        self._stock = copy.copy(stock)
        self._stock._get_source_audio = _no_source
        self._lengths = speech_lengths(stock)[TRANSCRIPT]
        self.padding = {BARE: stock.tgt_dict.pad()}

    def __len__(self) -> int:
        return len(self._lengths)

    def fetch(self, indices: np.ndarray, epoch: int) -> Samples:
        return [self._stock[index].target for index in indices.tolist()]

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {BARE: self._lengths[indices]}


def _no_source(index: int) -> torch.Tensor:
    return torch.empty(0)


class Features(Adapter):
    """A stock dataset whose files hold features, of which a sample is checked.

    Args:
        is_renamed: Whether its split's name would give it other transforms than it has.
    """

    def __init__(self, stock: Any, origin: Origin, seed: int, is_renamed: bool) -> None:
        super().__init__(stock, seed)
        self._origin, self._is_renamed = origin, is_renamed
        self._targets, cfg = Targets(stock), stock.cfg
        for row in evenly(len(stock), CHECKED_CLIPS).tolist():
            with errors_from(origin(row)), unnoted():
                [item] = self.fetch(np.array([row]), 1)
                size = item.source.shape[-1]
                expected = cfg.input_feat_per_channel * cfg.input_channels
                if not cfg.use_audio_input and size != expected:
                    raise ValueError(
                        f"the features have size {size}, but input_feat_per_channel "
                        f"is {cfg.input_feat_per_channel}. Extract them alike"
                    )

    def label_files(self) -> Mapping[str, DatasetView]:
        return {TRANSCRIPT: self._targets}

    def locate(self, index: int, epoch: int) -> str:
        return self._origin(index)

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        files = [self.dataset.audio_paths[index] for index in indices.tolist()]
        return self._origin.places(indices, files)

    def checksum(self, epoch: int) -> str:
        # A position from when the name decided must not go on under other masks.
        return super().checksum(epoch) + ", by the recipe's split" * self._is_renamed
