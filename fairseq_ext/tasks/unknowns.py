"""How much of each corpus is ``<unk>``, and the likely cause of a high rate."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from fairseq.data import Dictionary

from fairseq_ext.core.errors import printable
from fairseq_ext.core.lengths import blocks, evenly
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.planning.figures import Figures
from fairseq_ext.recipe.building.tokenizing import TextFlags
from fairseq_ext.recipe.nodes import FilesNode, FolderNode, Node, PythonNode
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tokenizers import TokenizerSpec, schemes

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096
#: Training reads about this many rows in all, shared among the corpora.
_ROWS_IN_ALL = 20_000
_MIN_ROWS_PER_CORPUS, _MAX_ROWS_PER_CORPUS = 100, 2000
#: Where a user's code makes each row, this many times fewer rows are read.
_COSTLY_FACTOR = 10
#: Rows are read in runs of this many neighbours.
_STRETCH = 50


def read_tokens(
    schema: TaskSchema, view: DatasetView, rows: np.ndarray, epoch: int
) -> Iterator[tuple[str, Dictionary, Ragged]]:
    """Yield the tokens of some rows, for each field that has a dictionary."""
    for field, tokens in schema.read_tokens(view, rows, epoch):
        try:
            yield field, schema.dictionary(field), tokens
        except ValueError:
            continue


class Unknowns:
    """Counts the ``<unk>`` and all tokens in some rows, by field."""

    def __init__(
        self, schema: TaskSchema, view: DatasetView, rows: np.ndarray, epoch: int
    ) -> None:
        self._unknown, self._tokens = Counter[str](), Counter[str]()
        for part in blocks(0, len(rows), _ROWS_AT_ONCE):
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
    """Say whether reading the tokens of each row runs a user's code."""
    has_labels = schema.reads_audio and any(d.label_files() for d in view.descendants())
    return view.traits.runs_user_code and not has_labels


def in_stretches(size: int, most: int) -> np.ndarray:
    """Choose rows from all over a corpus, but on few pages of its files."""
    width = 1 if size <= most else min(_STRETCH, -(-most // 4))
    firsts = width * evenly(size // width, most // width)
    return (firsts[:, None] + np.arange(width)).ravel()


class UnknownRates:
    """Reads each corpus of a split once, for the check and for training's table."""

    def __init__(self, schema: TaskSchema, split: str | None) -> None:
        self._schema, self._split = schema, split
        self._found: dict[str, Unknowns] = {}
        self._shown: set[str] = set()

    def of(self, name: str, corpus: DatasetView, corpora: int, epoch: int) -> Unknowns:
        """Count in some rows of a corpus: the fewer, the more ``corpora`` there are."""
        if name not in self._found:
            most = _ROWS_IN_ALL // corpora
            most = min(max(most, _MIN_ROWS_PER_CORPUS), _MAX_ROWS_PER_CORPUS)
            if is_costly(self._schema, corpus):
                most //= _COSTLY_FACTOR
            # A user's code must not advance the generators that dropout uses.
            with seeded(0) if corpus.traits.runs_user_code else nullcontext():
                rows = in_stretches(len(corpus), most)
                self._found[name] = Unknowns(self._schema, corpus, rows, epoch)
        return self._found[name]

    def add_column(self, view: DatasetView, figures: Figures, epoch: int) -> list[str]:
        """Add each corpus's rate to the figures, and return any warnings."""
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            return []  # Only the first rank's table is shown.
        warnings = []
        for name, corpus in view.corpora.items():
            is_due = figures[name]["rows"] and name not in self._shown
            if is_due and corpus.supports_fetch_outside_dataloader:
                self._shown.add(name)
                found = self.of(name, corpus, len(figures), epoch)
                warnings += warnings_for(self._schema, self._split, name, corpus, found)
            is_shown = name in self._shown
            figures[name]["unknown_rate"] = self._found[name].rate if is_shown else None
        return warnings


def warnings_for(
    schema: TaskSchema,
    split: str | None,
    name: str,
    corpus: DatasetView,
    found: Unknowns,
    most: float | None = None,
) -> list[str]:
    """Give a rate of ``<unk>`` over ``most``, or the schema's limit, and its cause."""
    rate, field = found.worst
    if rate <= (most or schema.high_unknown_rate):
        return []
    cause = schema.cause_of_unknowns(corpus, field)
    if cause is None:
        recipe = schema.settings.recipe_if_present
        splits = recipe.splits if recipe else {}
        roots = [splits[split]] if split and split in splits else splits.values()
        nodes = (node for root in roots for node in root.corpora())
        node = next((node for node in nodes if node.name == name), None)
        cause = _text_cause(node, schema.dictionary(field), schema.tokenizers.flags)
    where = f"corpus {name!r}" if split in (name, None) else f"{split}, corpus {name!r}"
    return [printable(f"{where}: {rate:.1%} of its {field} is <unk>. {cause}")]


def _text_cause(
    node: Node | None, dictionary: Dictionary, flags: TextFlags | None
) -> str:
    if isinstance(node, FolderNode) and node.remap:
        return "`remap` makes <unk> of the symbols that the task's dictionary lacks"
    if node is None or isinstance(node, FolderNode):
        return (
            "It was prepared with a dictionary that lacks its words. Check that its "
            "text was tokenised as the dictionary's was, and is of the same language"
        )
    tokenizer = node.tokenizer if isinstance(node, FilesNode | PythonNode) else None
    if not TokenizerSpec.of(tokenizer).is_space:
        return (
            "Check that its `tokenizer` is the one that the dictionary was made with, "
            "and that the dictionary is of its language"
        )
    if flags and tokenizer is None:
        return (
            f"Check that {flags.names} and its files are those that the dictionary was "
            "made with. Text that looks tokenised already is left as it is, unless "
            "the recipe gives it a `tokenizer`"
        )
    if scheme := schemes.of_symbols(dictionary.symbols[dictionary.nspecial :]):
        return (
            f"The dictionary holds {scheme.name}, which raw text split on spaces does "
            f"not match. Give the recipe `tokenizer: {scheme.setting}`"
        )
    return (
        "The dictionary was probably made from text of another language, case or "
        "tokenizer. `fairseq-ext vocab` makes one from the recipe"
    )
