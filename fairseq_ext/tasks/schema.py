"""What is particular to one task. Each task's file subclasses ``TaskSchema``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask

from fairseq_ext.core.lengths import BARE
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.record import record_of
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.dictionaries import check_same_ids
from fairseq_ext.recipe.building.preprocessed import check_is_folder
from fairseq_ext.recipe.building.schema import BuildInputs, RecipeCorpus, Schema
from fairseq_ext.recipe.building.tokenizing import Tokenizers
from fairseq_ext.recipe.nodes import Node, Pair
from fairseq_ext.tasks import run
from fairseq_ext.tasks.flags import OPTIONS, Options
from fairseq_ext.tasks.settings import RunSettings
from fairseq_ext.tasks.split_dataset import Split
from fairseq_ext.tasks.stock_data import dictionaries_of, note_stock_files, token_fields
from fairseq_ext.tasks.text_flags import text_flags


class TrainedDictionary(NamedTuple):
    """The symbols that a model was trained with, beside the dictionary in use now."""

    symbols: list[str]
    current: Dictionary
    #: The file of ``current``, for messages.
    name: str


class _Dictionaries(Mapping[str, Dictionary]):
    """A task's dictionaries as they are now. Speech tasks load theirs on first use."""

    def __init__(self, task: Any) -> None:
        self._task = task

    def __getitem__(self, side: str) -> Dictionary:
        return dictionaries_of(self._task)[side]

    def __iter__(self) -> Iterator[str]:
        return iter(dictionaries_of(self._task))

    def __len__(self) -> int:
        return len(dictionaries_of(self._task))


class TaskSchema(Schema):
    """Describes a task's rows to the recipe builder, and runs its stock loader.

    The splits, the card and the iterators know a task only through its schema. This
    base class serves any fairseq task, with ``task`` and ``python`` nodes.

    Args:
        stock_class: The fairseq task that ``task`` extends, if not its own class.
    """

    #: The flags that the task has beyond the stock task's. A subclass may add switches.
    options: ClassVar[Options] = OPTIONS

    def __init__(self, task: Any, stock_class: Any = None) -> None:
        self.task: Any = task
        self.stock_class = stock_class or type(task)
        self.settings = RunSettings.of(task)
        self.cfg = self.settings.cfg
        #: What :meth:`own_state` saved in the checkpoint being decoded, if any.
        self.trained: dict[str, Any] | None = None
        pair = self.languages()
        is_training = not self.settings.get("common_eval", "path")
        inputs = BuildInputs(
            dictionaries=_Dictionaries(task),
            data_folder=self.settings.data_folder,
            load_folder=self.load_stock_folder,
            bind=self._bound,
            seed=self.settings.seed,
            pair=pair,
            tokenizers=Tokenizers(text_flags(self.cfg, pair is not None), is_training),
            one_corpus_batches=self.settings.one_corpus_batches,
        )
        super().__init__(inputs)

    def languages(self) -> Pair | None:
        """Return the source and target languages, for a task that translates."""
        return None

    def change_inputs(self, **values: Any) -> None:
        """Tell the builder what was not known at first, such as the recipe."""
        self.inputs = dataclasses.replace(self.inputs, **values)

    def _bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(function, self.task)

    @property
    def is_foreign(self) -> bool:
        """Whether the task is someone else's, whose samples we know nothing of."""
        return type(self) is TaskSchema

    def read_tokens(
        self, view: DatasetView, rows: np.ndarray, epoch: int
    ) -> Iterator[tuple[str, Ragged]]:
        """Yield the tokens of some rows by field, to count ``<unk>`` and show them."""
        if self.inputs.dictionaries:
            usual = ("source", "target", BARE, "net_input.src_tokens")  # In fairseq.
            fields = list(dict.fromkeys((*self.fields, *usual)))
            yield from token_fields(view.fetch(rows, epoch), fields)

    def finish_by_row(
        self, corpus: RecipeCorpus, split: str
    ) -> tuple[DatasetView, np.ndarray]:
        """Return samples that each come from one row, and the row of each, to score."""
        rows = record_of(self.finish(corpus, split))
        if self.break_mode is not None or rows.source is not corpus.rows.source:
            raise ValueError(
                "this task's samples are not the corpus's lines, so they cannot be "
                "scored. Use translation, a language model or CTC"
            )
        # The task may have dropped some rows. Those of the corpus must ascend.
        given, left = (
            own.source_rows(np.arange(len(own))) for own in (corpus.rows, rows)
        )
        return rows, given.searchsorted(left)

    def cause_of_unknowns(self, corpus: DatasetView, field: str) -> str | None:
        """Explain a high rate of ``<unk>``, if its cause is not the tokenizer."""
        return None

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        """Return the flags that a recipe cannot honour, each true if it was given."""
        return {}

    # The stock loader.

    def stock_task(self) -> Any:
        """Set up a new stock task, with the settings as they are now."""
        return self.stock_class.setup_task(self.cfg)

    def load_stock_split(self, split: str, **kwargs: Any) -> None:
        """Load a split of the data folder into ``task.datasets``."""
        if self.stock_class.load_dataset is FairseqTask.load_dataset:
            raise FileNotFoundError(f"{self.stock_class.__name__} has no load_dataset")
        self.stock_class.load_dataset(self.task, split, **kwargs)

    def load_stock_folder(self, folder: Path, split: str, pair: Pair | None) -> Any:
        """Run the stock task on the folder of a ``task`` node; return its dataset."""
        check_is_folder(folder)
        languages = dict(zip(("source_lang", "target_lang"), pair or (), strict=False))
        with run.changed(self.cfg, data=str(folder), **languages):
            stock = self.stock_task()
            stock.load_dataset(split, epoch=1, combine=split == "train")
            dataset = stock.dataset(split)
            note_stock_files(self.cfg, split)
        theirs = dictionaries_of(stock)
        for side, ours in dictionaries_of(self.task).items():
            check_same_ids(
                theirs.get(side, ours),
                f"the {side} dictionary in {folder}",
                ours,
                f"that in {self.settings.data_folder}",
                "Prepare every folder with one dictionary",
            )
        self.check_folder(stock, dataset)
        return dataset

    def check_folder(self, stock_task: Any, dataset: Any) -> None:
        """Raise if a ``task`` node's folder does not go with the task's own."""

    def finish_stock_split(self, rows: DatasetView, split: str) -> DatasetView:
        """Adjust a split that the stock loader read from the data folder."""
        return self.from_stock(rows)

    def link_to_stock(self, dataset: Split, node: Node) -> None:
        """Mark a recipe's split as equal to the stock loader's, if it is."""

    # Checkpoints.

    def own_state(self) -> dict[str, Any]:
        """Return plain values that decoding needs, to save in checkpoints."""
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        """Take in what :meth:`own_state` saved, before decoding."""
        self.trained = state
        self.change_inputs(tokenizers=Tokenizers(self.tokenizers.flags, False))

    def compare_own_state(self, state: dict[str, Any]) -> Iterator[str]:
        """Yield how this run's input differs from that of the checkpoint it loads.

        A resume stops at any such change. Fine-tuning logs it, and goes on.
        """
        yield from ()

    def stock_dictionaries(
        self, task_state: dict[str, Any]
    ) -> Iterator[TrainedDictionary]:
        """Yield the dictionaries that the stock task itself saves in checkpoints."""
        yield from ()
