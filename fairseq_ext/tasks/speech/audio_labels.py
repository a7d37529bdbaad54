"""The labels of audio clips, read into the token cache like any other text.

fairseq reads them line by line as it trains. Its HuBERT reader counts bytes and then
reads characters, so a line with an accent runs into the next, and CRLF shifts them all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch
from fairseq.data import Dictionary

from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.contract import Drop
from fairseq_ext.corpus.routed import SameRows
from fairseq_ext.corpus.sources.text import TextDataset, Texts
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.texts import FileText
from fairseq_ext.samples.rows import as_rows, token_column

#: In seconds, as in fairseq's ``verify_label_lengths``.
_TOLERANCE = 0.1


class Clips:
    """The rows of a manifest that the task's own size limits keep."""

    def __init__(
        self, path: Path, sizes: np.ndarray, least: int | None, most: int | None = None
    ) -> None:
        self.path, self.listed = path, len(sizes)
        left_out = {"min_sample_size": sizes < (least or 0)}
        if most is not None:
            left_out["max_keep_size"] = (sizes > most) & (sizes >= (least or 0))
        self.drops = [
            Drop(reason, int(marks.sum()), int(sizes[marks].sum()))
            for reason, marks in left_out.items()
            if marks.any()
        ]
        rows = np.flatnonzero(~np.any(list(left_out.values()), axis=0))
        if not len(rows):
            raise ValueError(
                f"{' and '.join(drop.reason for drop in self.drops)} left none of the "
                f"clips in {path}, of {sizes.min():,} to {sizes.max():,} samples"
            )
        self.rows, self.sizes = StoredArray(rows), StoredArray(sizes[rows])

    def __len__(self) -> int:
        return len(self.rows.array)


class Labels:
    """The ids of each clip's line in a file, as int32 tensors like fairseq's own."""

    def __init__(self, path: Path, dictionary: Dictionary, clips: Clips) -> None:
        self.path, self.dictionary, self.clips = path, dictionary, clips
        self.lines = TextDataset(Texts([FileText(path)]), dictionary, eos=False)
        beyond = np.arange(clips.listed, len(self.lines))
        if len(self.lines) < clips.listed or self.lines.lengths(beyond, 1)[BARE].any():
            raise ValueError(
                f"{path} has {len(self.lines):,} lines, but {clips.path} lists "
                f"{clips.listed:,} clips. Each clip needs one line, in the same order"
            )

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.tokens(np.array([index])).flat().astype(np.int32))

    def tokens(self, indices: np.ndarray) -> Ragged:
        lines = self.lines.fetch(self.clips.rows.array[indices], 1)
        return token_column(as_rows(lines), BARE)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self.lines.lengths(self.clips.rows.array[indices], 1)[BARE]

    def missing_symbols(self) -> list[str]:
        """Return symbols that the dictionary lacks, from the first block with any."""
        for block in FileText(self.path).blocks():
            found = Counter(pc.utf8_split_whitespace(block).flatten().to_pylist())
            symbols = (symbol for symbol, _ in found.most_common() if symbol)
            if missing := [s for s in symbols if s not in self.dictionary]:
                return missing
        return []

    def check_rate(self, label_rate: float, sample_rate: int) -> None:
        """Raise if some lines' labels last longer or shorter than their clips."""
        audio = self.clips.sizes.array / sample_rate
        labelled = self.lengths(np.arange(len(self))) / label_rate
        off = np.flatnonzero(np.abs(audio - labelled) > _TOLERANCE)
        if len(off):
            first = off[0]
            raise ValueError(
                f"{self.path}: {len(off):,} of {len(self):,} lines do not last as long "
                f"as their clips in {self.clips.path}. Line "
                f"{self.clips.rows.array[first] + 1} has {labelled[first]:.2f} s of "
                f"labels for {audio[first]:.2f} s of audio. Check label_rate "
                f"({label_rate:g}), and that these are the labels of that manifest"
            )


class LabelledClips(SameRows):
    """A stock dataset of audio, with lengths and drops from its manifest and labels.

    Args:
        longest: The number of samples that a longer clip is cropped to.
    """

    def __init__(
        self, inner: DatasetView, labels: Sequence[Labels], longest: int | None
    ) -> None:
        super().__init__(inner)
        self._clips, self._longest = labels[0].clips, longest
        names = ["label", *(f"label{n}" for n in range(2, len(labels) + 1))]
        self.labels = dict(zip(names, labels, strict=True))

    def label_files(self) -> dict[str, Labels]:
        return self.labels

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        # Shares by tokens count `target`, or else `source`: here, the audio.
        return {
            "source": self._clips.sizes.array[indices].clip(0, self._longest),
            **{name: labels.lengths(indices) for name, labels in self.labels.items()},
        }

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        return self.lengths(indices, 1)

    def corpus_drops(self, epoch: int) -> list[tuple[int, Drop]]:
        return [(0, drop) for drop in self._clips.drops]

    def locate(self, index: int, epoch: int) -> str:
        return f"clip {self._clips.rows.array[index] + 1} of {self._clips.path}"

    def checksum(self, epoch: int) -> str:
        lines = (labels.lines.checksum(1) for labels in self.labels.values())
        return f"{key_of(self.inner.checksum(epoch), *lines):x}"


def cause_of_unknowns(labels: Labels) -> str:
    """Explain why many of a file's labels are ``<unk>``, and how to mend that."""
    missing, words = labels.missing_symbols(), labels.dictionary
    if not missing:
        return f"{labels.path} has the text <unk> itself"
    cause = "Add them to the dictionary; `fairseq-ext vocab` makes one for all corpora"
    if 2 * sum(symbol.swapcase() in words for symbol in missing) > len(missing):
        cause = "The dictionary has them in the other case, so convert the file"
    elif len(missing[0]) > 1 and "|" in words:
        cause = "The dictionary has letters, so spell words out, as in `H I | A L L |`"
    shown = " ".join(symbol[:20] for symbol in missing[:12])
    more = " ..." if missing[12:] else ""
    return (
        f"{labels.path} has symbols that the dictionary lacks: {shown}{more}. {cause}"
    )
