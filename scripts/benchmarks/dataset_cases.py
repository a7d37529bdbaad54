"""Each public dataset, beside stock's datasets or the library that does its work."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import tokenizers
import torch
from fairseq import data
from fairseq.data.encoders.gpt2_bpe_utils import bytes_to_unicode
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.data.multilingual.sampled_multi_dataset import SampledMultiDataset
from torch.utils.data import DataLoader, IterableDataset

import fairseq_ext as fx

from . import pairs, setups
from .cases import Case, Feed, Feeds, by_each_interface, by_fairseq

BATCH = 64
SIDES = {"source": "de", "target": "en"}
#: Makes the baseline and our dataset, each of them from three corpora.
Make = Callable[["Corpora"], tuple[Any, Any]]


class Corpora:
    """Three generated corpora of pairs, as stock's datasets and as ours."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.folders = setups.corpora(folder, 3, rows)
        self.task = setups.task_of(self.folders[0], "--task", "ext_translation")
        self.words = self.task.source_dictionary
        self.stock = setups.pairs(self.task, self.folders)
        self.stock_each = [setups.pairs(self.task, [f]) for f in self.folders]
        self.each = [self._zipped(fx.BinarizedDataset, f) for f in self.folders]
        self.ours = fx.ConcatDataset(self.each)

    def _zipped(self, read: Callable[[str], Any], folder: Path) -> Any:
        return fx.ZipDataset(
            {side: read(f"{folder}/train.de-en.{x}") for side, x in SIDES.items()}
        )

    def texts(self) -> list[Any]:
        def read(prefix: str) -> Any:
            rows, symbols = MMapIndexedDataset(prefix), self.words.symbols
            ids = (rows[n][:-1].tolist() for n in range(len(rows)))
            lines = (" ".join(symbols[i] for i in row) + "\n" for row in ids)
            Path(f"{prefix}.txt").write_text("".join(lines))
            return fx.TextDataset(f"{prefix}.txt", self.words)

        return [self._zipped(read, folder) for folder in self.folders]


def _flipped(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.flip(0)


class _Flipped(data.BaseWrapperDataset):
    def __getitem__(self, index: int) -> Any:
        return _flipped(self.dataset[index])


def _pairs(make: Make, folder: Path, rows: int) -> Feeds:
    corpora = Corpora(folder, rows)
    stock, ours = make(corpora)
    if ours.collator is None:
        ours = ours.collate(fx.TranslationCollator(corpora.words))
    feeds = by_each_interface(corpora.task, ours, setups.MAX_TOKENS)
    return by_fairseq(stock, setups.MAX_TOKENS), feeds


def _weighted(corpora: Corpora) -> tuple[Any, Any]:
    weights, rows = [3, 2, 1], len(corpora.stock)
    stock = SampledMultiDataset(
        corpora.stock_each, weights, virtual_size=rows, shared_collater=True
    )
    return stock, fx.MixedDataset(corpora.each, weights)


def _augmented(corpora: Corpora) -> tuple[Any, Any]:
    changes = [fx.augment.UpperCase(0.05), fx.augment.Typos(0.05)]
    members = [fx.AugmentedDataset(text, changes) for text in corpora.texts()]
    return corpora.stock, fx.ConcatDataset(members)


PAIRS: dict[str, Make] = {
    "BinarizedDataset, ZipDataset, ConcatDataset": lambda c: (c.stock, c.ours),
    "ConcatDataset of LanguagePairDatasets": lambda c: (
        data.ConcatDataset(c.stock_each),
        fx.ConcatDataset(c.stock_each),
    ),
    "MixedDataset": _weighted,
    "TextDataset": lambda c: (c.stock, fx.ConcatDataset(c.texts())),
    "AugmentedDataset": _augmented,
    "SubsetDataset": lambda c: (c.stock, fx.SubsetDataset(c.ours, 0.1, shuffle=True)),
    "ShuffledDataset": lambda c: (c.stock, fx.ShuffledDataset(c.ours)),
    "FilteredDataset": lambda c: (c.stock, c.ours.filter(max_length=60)),
    "MappedDataset": lambda c: (
        setups.pairs(c.task, c.folders, _Flipped),
        c.ours.map(_flipped, "source"),
    ),
    "CachedDataset": lambda c: (c.stock, fx.CachedDataset(c.ours, eager=True)),
}


def _fixed_batches(
    theirs: Any, ours: Any, rows_in: Callable[[Any], int] = len
) -> Feeds:
    """Compare in batches of a fixed size, with torch's ``DataLoader``."""

    def by_torch(dataset: Any, workers: int) -> Any:
        return DataLoader(dataset, BATCH, num_workers=workers)

    def by_ours(workers: int) -> Any:
        return fx.BatchLoader(ours, batch_size=BATCH, num_workers=workers)

    feeds = {"BatchLoader": Feed(by_ours, rows_in)}
    if isinstance(ours, fx.DatasetView) and not ours.traits.unsized:
        feeds["DataLoader"] = Feed(partial(by_torch, ours), rows_in)
    return Feed(partial(by_torch, theirs), rows_in), feeds


class _Made(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((16,), index)


class _Streamed(IterableDataset[torch.Tensor]):
    def __init__(self, rows: int) -> None:
        self._made = _Made(rows)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self._made.__getitem__, range(len(self._made)))


def _same(make: Callable[[int], Any], folder: Path, rows: int) -> Feeds:
    return _fixed_batches(make(rows), make(rows))


def _synthetic(folder: Path, rows: int) -> Feeds:
    made = _Made(rows)
    return _fixed_batches(made, fx.SyntheticDataset(made.__getitem__, rows))


def _stream(folder: Path, rows: int) -> Feeds:
    return _fixed_batches(_Streamed(rows), fx.StreamDataset(_Streamed(rows)))


def _scalars(folder: Path, rows: int) -> Feeds:
    (folder / "numbers").write_text("".join(f"{n % 9}\n" for n in range(rows)))
    stock = data.RawLabelDataset([n % 9 for n in range(rows)])
    return _fixed_batches(stock, fx.ScalarDataset(folder / "numbers"))


def _sentences(folder: Path, rows: int) -> pa.Array:
    return pairs.sentences(pairs.write_dictionary(folder / "words", 8000), rows, rows)


def _records(folder: Path, rows: int) -> Feeds:
    table = pd.DataFrame({"text": _sentences(folder, rows), "label": range(rows)})
    table.to_parquet(path := folder / f"{rows}.parquet")
    theirs = datasets.Dataset.from_pandas(table)
    return _fixed_batches(theirs, fx.RecordDataset(path), lambda b: len(b["text"]))


def _once(work: Callable[[], Any], rows_in: Callable[[Any], int] = len) -> Feed:
    """Return work that has no workers and no batches."""
    return Feed(lambda _: [work()], rows_in, (0,))


def _opening(suffix: str, folder: Path, rows: int) -> Feeds:
    table = pd.DataFrame({"text": _sentences(folder, rows), "label": range(rows)})
    path = folder / f"opened-{rows}.{suffix}"
    if suffix == "csv":
        table.to_csv(path, index=False)
    else:
        table.to_json(path, orient="records", lines=True, force_ascii=False)
    datasets.disable_progress_bars()
    read = datasets.Dataset.from_csv if suffix == "csv" else datasets.Dataset.from_json
    theirs = _once(lambda: read(str(path), cache_dir=str(folder / "theirs")))
    return theirs, {"from an empty cache": _once(lambda: fx.RecordDataset(path))}


def _tokenizing(folder: Path, rows: int) -> Feeds:
    lines = _sentences(folder, rows).to_pylist()
    (text := folder / f"{rows}.txt").write_text("\n".join(lines), encoding="utf-8")
    # Merges that spell each of the commonest words from its start, as GPT-2's might.
    letters = bytes_to_unicode()
    common = Counter(word for line in lines[:2000] for word in line.split())
    spelt = [
        "".join(letters[byte] for byte in f" {word}".encode())
        for word, _ in common.most_common(1000)
    ]
    merges = {w[: n + 1]: [w[:n], w[n]] for w in spelt for n in range(1, len(w))}
    symbols = [*letters.values(), *merges]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    ids = {symbol: number for number, symbol in enumerate(symbols)}
    bpe = {"type": "BPE", "vocab": ids, "merges": list(merges.values())}
    parts = {"pre_tokenizer": level, "decoder": level, "model": bpe}
    path = folder / f"{rows}-tokenizer.json"
    path.write_text(json.dumps({"version": "1.0", "added_tokens": [], **parts}))
    model = tokenizers.Tokenizer.from_file(str(path)).compile()
    words = data.Dictionary()
    for symbol in symbols:
        words.add_symbol(symbol)
    ours = _once(lambda: fx.TextDataset(text, words, tokenizer=path))
    theirs = _once(lambda: [row.ids for row in model.encode_batch(lines)])
    return theirs, {"from an empty cache": ours}


def _row_by_row(folder: Path, rows: int) -> Feeds:
    def read(dataset: Any) -> Feed:
        return _once(lambda: [dataset[n] for n in range(len(dataset))])

    corpora = Corpora(folder, rows)
    return read(corpora.stock), {"by dataset[i]": read(corpora.ours)}


CASES = [
    *(Case(name, 40_000, partial(_pairs, make)) for name, make in PAIRS.items()),
    Case("SyntheticDataset", 100_000, _synthetic),
    Case("StreamDataset", 100_000, _stream),
    Case("ScalarDataset", 100_000, _scalars),
    Case("RecordDataset", 50_000, _records),
    Case("A list of numbers", 100_000, partial(_same, lambda rows: list(range(rows)))),
    Case("A torch Dataset", 100_000, partial(_same, _Made)),
    Case("RecordDataset of CSV", 200_000, partial(_opening, "csv")),
    Case("RecordDataset of JSON Lines", 200_000, partial(_opening, "jsonl")),
    Case("TextDataset with a tokenizer.json", 20_000, _tokenizing),
    Case("ConcatDataset", 20_000, _row_by_row),
]
