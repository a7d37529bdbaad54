"""What is particular to one task. Each task's file subclasses ``TaskSchema``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask

from fairseq_ext.core.lengths import BARE
from fairseq_ext.datasets.foreign.layouts import first_difference
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.recipe.build.schema import Schema
from fairseq_ext.recipe.build.tokenizing import TextFlags, Tokenizers
from fairseq_ext.recipe.nodes import Node, Pair
from fairseq_ext.tasks import run
from fairseq_ext.tasks.flags import OPTIONS, Options
from fairseq_ext.tasks.settings import Settings
from fairseq_ext.tasks.stock_data import dictionaries_of, note_stock_files
from fairseq_ext.tasks.text_flags import text_flags


class TrainedDictionary(NamedTuple):
    """The symbols that a model was trained with, beside the dictionary in use now."""

    symbols: list[str]
    current: Dictionary
    #: The file of ``current``, for messages.
    name: str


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
        super().__init__(task)
        self.task, self.stock_class = task, stock_class or type(task)
        self.settings = Settings.of(task)
        self.cfg = self.settings.cfg
        #: What :meth:`own_state` saved in the checkpoint being decoded, if any.
        self.trained: dict[str, Any] | None = None
        #: Whether the run began under release 0.1.0, where a record was one line.
        self.records_are_lines = False

    @property
    def is_foreign(self) -> bool:
        """Whether the task is someone else's, whose samples we know nothing of."""
        return type(self) is TaskSchema

    @property
    def token_fields(self) -> list[str]:
        """The fields of a sample that may hold tokens: fairseq's usual, and its own."""
        usual = ("source", "target", BARE, "net_input.src_tokens")
        return list(dict.fromkeys((*usual, *self.fields)))

    @cached_property
    def text_flags(self) -> TextFlags | None:
        return text_flags(self.cfg, self.pair is not None)

    @cached_property
    def tokenizers(self) -> Tokenizers:
        is_decoding = self.settings.get("common_eval", "path") or self.trained
        return Tokenizers(self.text_flags, not is_decoding)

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
            at = first_difference(ours, theirs.get(side, ours))
            if at is not None:
                raise ValueError(
                    f"the {side} dictionary in {folder} is not that in "
                    f"{self.settings.data_folder}: they differ at id {at}. Prepare "
                    "every folder with one dictionary"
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

    def compare_own_state(self, state: dict[str, Any]) -> None:
        """Warn if this run differs from the one whose checkpoint it starts from."""

    def stock_dictionaries(
        self, task_state: dict[str, Any]
    ) -> Iterator[TrainedDictionary]:
        """Yield the dictionaries that the stock task itself saves in checkpoints."""
        yield from ()


def check_is_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(
            f"the folder {folder} does not exist. Paths are relative to the recipe"
        )
