"""How much of each corpus is ``<unk>``, and the likely cause where that is much."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary

from fairseq_ext.core.lengths import BARE, blocks
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.report import Figures, printable
from fairseq_ext.recipe.build.tokenizing import TextFlags
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.samples.rows import Samples, as_rows, token_column
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.speech.audio_labels import LabelledClips, Labels
from fairseq_ext.tasks.stock_data import dictionaries_of

logger = logging.getLogger(__name__)

_TEXT_FIELDS = ("source", "target", "input0", "input1", BARE, "net_input.src_tokens")
_STEP = 4096
#: Where Python code makes each row, this many times fewer are read.
_COSTLY = 10
#: The rows that training reads: of each corpus at most, of all, and of each at least.
_MOST, _IN_ALL, _LEAST = 2000, 20_000, 100
_STRETCH = 50
#: The share of a dictionary's symbols that shows how its text was cut.
_TELLING = 0.1
_PIECES = (
    ("BPE pieces", "{bpe: CODES}", lambda symbol: symbol.endswith("@@")),
    ("SentencePiece's pieces", "MODEL", lambda symbol: symbol.startswith("▁")),
    ("byte-level pieces", "tokenizer.json", lambda symbol: symbol.startswith("Ġ")),
    ("GPT-2's ids", "{gpt2: FOLDER}", str.isdigit),
)


def token_fields(samples: Samples) -> Iterator[tuple[str, Ragged]]:
    """Yield the fields of some samples that hold tokens."""
    if len(samples) and hasattr(samples[0], "__dataclass_fields__"):
        samples = [vars(sample) for sample in samples]
    rows = as_rows(samples)
    for field in (name for name in _TEXT_FIELDS if name in rows.columns):
        try:
            yield field, token_column(rows, field)
        except (ValueError, TypeError):  # Audio, or a target that is absent.
            continue


def _labels_of(view: DatasetView, rows: np.ndarray, epoch: int) -> Iterator[Any]:
    """Follow rows down to their label files, so that no audio is read."""
    if isinstance(view, LabelledClips):
        yield from ((name, labels.tokens(rows)) for name, labels in view.labels.items())
    elif view.children:
        for number, part in view.needs(rows, epoch):
            yield from _labels_of(view.children[number], part, epoch)


def read_tokens(
    schema: TaskSchema, view: DatasetView, rows: np.ndarray, epoch: int
) -> Iterator[tuple[str, Dictionary, Ragged]]:
    """Yield each field of some rows that has a dictionary."""
    if schema.reads_label_files:
        fields = _labels_of(view, rows, epoch)
    else:
        has_any = dictionaries_of(schema.task)
        fields = token_fields(view.fetch(rows, epoch) if has_any else [])
    for field, tokens in fields:
        try:
            yield field, schema.dictionary(field), tokens
        except ValueError:
            continue


class Unknowns:
    """The ``<unk>`` and the other tokens in some rows."""

    def __init__(
        self, schema: TaskSchema, view: DatasetView, rows: np.ndarray, epoch: int
    ) -> None:
        self._unknown, self._tokens = Counter[str](), Counter[str]()
        for part in blocks(0, len(rows), _STEP):
            for field, words, tokens in read_tokens(schema, view, rows[part], epoch):
                ids = tokens.flat()
                self._unknown[field] += int(np.count_nonzero(ids == words.unk()))
                self._tokens[field] += int(np.count_nonzero(ids != words.pad()))

    @property
    def rate(self) -> float | None:
        total = self._tokens.total()
        return self._unknown.total() / total if total else None

    @property
    def worst(self) -> tuple[float, str]:
        """The highest rate of one field, and that field."""
        rates = ((self._unknown[f] / n, f) for f, n in self._tokens.items() if n)
        return max(rates, default=(0.0, ""))


def is_costly(schema: TaskSchema, view: DatasetView) -> bool:
    return view.traits.runs_user_code and not schema.reads_label_files


def evenly(size: int, most: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, most)).astype(np.int64)


def in_stretches(size: int, most: int) -> np.ndarray:
    """Choose rows from all over a corpus, but on few pages of its files."""
    width = 1 if size <= most else min(_STRETCH, -(-most // 4))
    firsts = width * evenly(size // width, most // width)
    return (firsts[:, None] + np.arange(width)).ravel()


class UnknownColumn:
    """Adds the rate of ``<unk>`` to training's table, reading each corpus once."""

    def __init__(self, schema: TaskSchema, split: str | None) -> None:
        self._schema, self._split = schema, split
        self._rates: dict[str, float | None] = {}

    def __call__(self, view: DatasetView, figures: Figures, epoch: int) -> list[str]:
        """Complete the figures, and return a warning for each high rate."""
        schema, warnings = self._schema, []
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            return []  # Only the first rank's table is shown.
        share = int(np.clip(_IN_ALL // max(len(figures), 1), _LEAST, _MOST))
        for name, corpus in view.corpora.items():
            is_due = figures[name]["rows"] and name not in self._rates
            if is_due and corpus.supports_fetch_outside_dataloader:
                most = share // _COSTLY if is_costly(schema, corpus) else share
                # The model's own draws must not notice those of a user's code.
                with seeded(0) if corpus.traits.runs_user_code else nullcontext():
                    rows = in_stretches(len(corpus), most)
                    found = Unknowns(schema, corpus, rows, epoch)
                self._rates[name] = found.rate
                warnings += warnings_for(schema, self._split, name, corpus, found)
            figures[name]["unknown_rate"] = self._rates.get(name)
        return warnings


def warnings_for(
    schema: TaskSchema,
    split: str | None,
    name: str,
    corpus: DatasetView,
    found: Unknowns,
) -> list[str]:
    """Return a warning that names the likely cause, if the rate is high."""
    schema = getattr(schema, "ext_schema", schema)  # SHIM
    rate, field = found.worst
    if rate <= schema.high_unknown_rate:
        return []
    clips = [part for part in corpus.descendants() if isinstance(part, LabelledClips)]
    if clips:
        cause = _label_cause(clips[0].labels[field])
    else:
        recipe = schema.settings.recipe_if_present
        splits = recipe.splits if recipe else {}
        roots = [splits[split]] if split in splits else splits.values()
        nodes = (n for root in roots for n in root.walk() if not n.children)
        node = next((n for n in nodes if n.name == name), None)
        cause = _text_cause(node, schema.dictionary(field), schema.tokenizers.flags)
    where = f"corpus {name!r}" if split in (name, None) else f"{split}, corpus {name!r}"
    return [printable(f"{where}: {rate:.1%} of its {field} is <unk>. {cause}")]


def _label_cause(labels: Labels) -> str:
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


def _text_cause(
    node: Node | None, dictionary: Dictionary, flags: TextFlags | None
) -> str:
    options = node.options if node else {}
    if options.get("remap"):
        return "`remap` makes <unk> of the symbols that the task's dictionary lacks"
    if node is None or node.kind in ("binarized", "task"):
        return (
            "It was prepared with a dictionary that lacks its words. Check that its "
            "text was cut as the dictionary's was, and is of the same language"
        )
    if options.get("tokenizer", "space") != "space":
        return (
            "Check that its `tokenizer` is the one that the dictionary was made with, "
            "and that the dictionary is of its language"
        )
    if flags and "tokenizer" not in options:
        return (
            f"Check that {flags.names} and its files are those that the dictionary was "
            "made with. Text that looks cut already is not cut again, unless the "
            "recipe gives it a `tokenizer`"
        )
    symbols = dictionary.symbols[dictionary.nspecial :][:5000]
    for what, spelling, is_piece in _PIECES:
        if sum(map(is_piece, symbols)) > _TELLING * len(symbols):
            return (
                f"The dictionary holds {what}, which raw text split on spaces does not "
                f"match. Give the recipe `tokenizer: {spelling}`"
            )
    return (
        "The dictionary was probably made from text of another language, case or "
        "tokenizer. `fairseq-ext vocab` makes one from the recipe"
    )
