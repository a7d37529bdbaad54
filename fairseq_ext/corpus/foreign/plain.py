"""Reading fairseq's plainest datasets on whole arrays, to the very same batches.

Only exact classes over memory maps are read so. Their options are looked at again for
each read, since a user may change one at any time.
"""

from __future__ import annotations

import os
from operator import attrgetter
from typing import Any

import numpy as np
from fairseq import data
from fairseq.data.indexed_dataset import MMapIndexedDataset

from fairseq_ext.collators import LanguageModelCollator, TranslationCollator
from fairseq_ext.collators.base import JointCollator
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import BARE
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.corpus.foreign.layouts import layout_of
from fairseq_ext.corpus.traits import comes_from
from fairseq_ext.samples.joint import Cuts, can_join
from fairseq_ext.samples.rows import Rows, Samples, token_column


class _MappedByFairseq(IndexedFile):
    """Reads a stock dataset's own mapping, as its path may name another file by now."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset  # It unmaps the files when it is collected.
        super().__init__(os.fspath(dataset._path))

    def _map(self, suffix: str) -> np.ndarray:
        owner = self._dataset._index if suffix == ".idx" else self._dataset
        return np.asarray(owner._bin_buffer_mmap)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return _MappedByFairseq, (self._dataset,)


def _is_exactly(dataset: Any, kind: type) -> bool:
    """Say whether a dataset has that class, and nobody has replaced its code."""
    hooks = [getattr(kind, name, None) for name in ("__getitem__", "collater")]
    return type(dataset) is kind and all(
        hook is None or comes_from(hook, "fairseq") for hook in hooks
    )


def _token_files(column: Any) -> TokenFiles | None:
    """Return the files of a memory map, or of shards that are each used once."""
    shards = [column]
    if _is_exactly(column, data.ConcatDataset):
        shards = column.datasets
        if list(column.cumulative_sizes) != np.cumsum(list(map(len, shards))).tolist():
            return None
    if not all(_is_exactly(shard, MMapIndexedDataset) for shard in shards):
        return None
    try:
        files = [_MappedByFairseq(shard) for shard in shards]
    except ValueError:  # Stock is less strict, and also reads files of floats.
        return None
    is_uniform = len({file.tokens.dtype for file in files}) == 1
    return TokenFiles(files) if is_uniform else None


class PlainReader:
    """Reads a bare memory map. Subclasses read the datasets that are built on one."""

    is_pairs = False

    def __init__(self, dataset: Any, files: dict[str, TokenFiles]) -> None:
        self.dataset, self._files = dataset, files

    def token_files(self) -> dict[str, TokenFiles] | None:
        """Return the files whose rows are, at this moment, exactly the dataset's."""
        return self._files

    def read(self, indices: np.ndarray) -> Rows | None:
        """Return the samples, or None if only the dataset's own code can make them."""
        return Rows.of(self._files[BARE].read(indices))

    def collator(self) -> JointCollator | None:
        """Return ours that now does what its ``collater`` does, if there is one."""
        return None


class _Pairs(PlainReader):
    is_pairs = True
    _edits = attrgetter("append_eos_to_target", "append_bos", "remove_eos_from_source")

    def __init__(self, dataset: Any, files: dict[str, TokenFiles]) -> None:
        super().__init__(dataset, files)
        self._source, self._target = dataset.src, dataset.tgt

    def token_files(self) -> dict[str, TokenFiles] | None:
        pairs = self.dataset
        is_plain = (
            pairs.src is self._source
            and pairs.tgt is self._target
            and pairs.align_dataset is None
            and pairs.constraints is None
            and not any(self._edits(pairs))
        )
        return self._files if is_plain else None

    def read(self, indices: np.ndarray) -> Rows | None:
        if (files := self.token_files()) is None:
            return None
        sides = {field: own.read(indices) for field, own in files.items()}
        return Rows({"id": indices, **sides})

    def collator(self) -> JointCollator | None:
        pairs = self.dataset
        has_languages = pairs.src_lang_id is not None or pairs.tgt_lang_id is not None
        is_stock = comes_from(data.language_pair_dataset.collate, "fairseq")
        if has_languages or not is_stock or pairs.eos is None:
            return None
        collator = TranslationCollator(
            pairs.src_dict,
            left_pad_source=pairs.left_pad_source,
            left_pad_target=pairs.left_pad_target,
            input_feeding=pairs.input_feeding,
            pad_to_multiple=pairs.pad_to_multiple,
        )
        collator.eos = pairs.eos
        return collator


class _CountingInputs(LanguageModelCollator):
    """Stock's ``ntokens`` is the length of the inputs, with any padding in them."""

    def joint(self, rows: Rows, cuts: Cuts) -> dict[str, Any]:
        tokens = cuts.sums(token_column(rows, "source").lengths)
        return super().joint(rows, cuts) | {"ntokens": tokens}


class _Blocks(PlainReader):
    """Reads a ``MonolingualDataset`` that predicts the next token of its blocks."""

    def __init__(self, dataset: Any, files: dict[str, TokenFiles]) -> None:
        super().__init__(dataset, files)
        self._blocks, self._lines = dataset.dataset, dataset.dataset.dataset

    def token_files(self) -> None:
        return None

    def read(self, indices: np.ndarray) -> Rows | None:
        rows, blocks, files = self.dataset, self._blocks, self._files[BARE]
        if not (
            rows.dataset is blocks
            and blocks.dataset is self._lines
            and blocks.include_targets
            and rows.targets == ["future"]
            and len(rows.tgt_vocab) == len(rows.vocab)
        ):
            return None
        first, skipped, last = blocks.block_to_dataset_index[indices].astype(np.int64).T
        begins, ends = blocks.slice_indices[indices].astype(np.int64).T
        lengths, counts = ends - begins, last - first + 1
        # Of a block's first and last lines, which may be long, only its part is read.
        lines, bounds = ranges(first, counts), offsets_of(counts)
        skips, taken = np.zeros_like(lines), files.lengths(lines).astype(np.int64)
        skips[bounds[:-1]] = skipped
        taken -= skips
        surplus = np.diff(offsets_of(taken)[bounds]) - lengths
        taken[bounds[1:] - 1] -= surplus
        if (surplus < 0).any() or (taken < 0).any() or not lengths.all():
            return None  # The blocks were not cut from the lengths of these lines.
        target = Ragged(files.read(lines, (skips, taken)).flat(), lengths)
        # The source begins with the token before the block, or at a line's start </s>.
        source = Ragged(np.roll(target.holding(blocks.eos).data, 1), lengths)
        source.data[source.starts] = blocks.eos
        [cut] = skipped.nonzero()
        before = files.read(first[cut], (skipped[cut] - 1, np.ones_like(cut)))
        source.data[source.starts[cut]] = before.flat()
        if rows.add_bos_token:
            source = source.insert(0, rows.vocab.bos())
            target = target.insert(0, rows.tgt_vocab.bos())
        return Rows({"id": indices, "source": source, "target": target})

    def collator(self) -> JointCollator | None:
        if not comes_from(data.monolingual_dataset.collate, "fairseq"):
            return None
        return _CountingInputs(
            self.dataset.vocab,
            pad_to_length=self.dataset.fixed_pad_length or 0,
            pad_to_rows=self.dataset.pad_to_bsz or 0,
        )


def plain_reader(dataset: Any) -> PlainReader | None:
    """Return a reader for a dataset, or None if it must keep its own code."""
    kind: type[PlainReader]
    if _is_exactly(dataset, MMapIndexedDataset):
        kind, columns = PlainReader, {BARE: dataset}
    elif _is_exactly(dataset, data.LanguagePairDataset):
        kind, columns = _Pairs, {"source": dataset.src, "target": dataset.tgt}
    elif _is_exactly(dataset, data.MonolingualDataset) and _is_exactly(
        dataset.dataset, data.TokenBlockDataset
    ):
        kind, columns = _Blocks, {BARE: dataset.dataset.dataset}
    else:
        return None
    files = {f: own for f, column in columns.items() if (own := _token_files(column))}
    if len(files) < len(columns) or "collater" in vars(dataset):
        return None
    reader = kind(dataset, files)
    is_read = reader.read(np.zeros(1, np.int64)) is not None
    is_collated = kind is PlainReader or reader.collator() is not None
    return reader if is_read and is_collated else None


class PlainCollator:
    """A plain dataset's ``collater``. Arrays of its two fields go through ours."""

    #: Its batches have fairseq's layout, and the samples' ids.
    is_ready = True

    def __init__(self, reader: PlainReader) -> None:
        self._reader = reader

    @property
    def layout(self) -> dict[str, Any]:
        return layout_of(self._reader.dataset.collater)

    def _ours(self, samples: Samples) -> JointCollator | None:
        columns = samples.columns if isinstance(samples, Rows) else {}
        is_plain = columns.keys() == {"id", "source", "target"} and can_join(samples)
        if is_plain and "collater" not in vars(self._reader.dataset):
            return self._reader.collator()
        return None

    def joins(self, samples: Samples) -> bool:
        return self._ours(samples) is not None

    def __call__(self, samples: Samples, **options: Any) -> Any:
        if (ours := self._ours(samples)) is not None:
            return ours(samples, **options)
        return self._reader.dataset.collater(list(samples), **options)
