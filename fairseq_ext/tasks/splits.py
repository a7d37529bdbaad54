"""Loading a split: from the recipe, or from the data folder as stock fairseq does."""

from __future__ import annotations

import logging
import os
from functools import cached_property
from typing import Any

from fairseq.data import FairseqDataset
from fairseq.tasks import FairseqTask

from fairseq_ext.core.indexed import is_indexed
from fairseq_ext.core.watch import Watch
from fairseq_ext.corpus.foreign.adapter import as_view
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.concat import ConcatDataset
from fairseq_ext.epochs.ranks import together
from fairseq_ext.mix.record import mix_in
from fairseq_ext.recipe.building.builder import RecipeBuilder
from fairseq_ext.recipe.building.file_lines import MixLines
from fairseq_ext.recipe.building.preprocessed import find_prefix
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import BinarizedNode, MixNode, Node, TaskNode, split_kind
from fairseq_ext.tasks.checkpoint.card import Card
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.settings import RunSettings
from fairseq_ext.tasks.split_dataset import Split
from fairseq_ext.tasks.stock_data import (
    has_own_batches,
    note_stock_files,
    samples_for_itself,
    with_install_hint,
)
from fairseq_ext.tasks.unknowns import UnknownRates

logger = logging.getLogger(__name__)


class _Builder(RecipeBuilder):
    """Keeps each split's corpora, so that the checks need not build them again."""

    def __init__(self, schema: TaskSchema) -> None:
        super().__init__(schema)
        self.latest: dict[str, list[RecipeCorpus]] = {}

    def corpora(
        self, split: str, root: Node, *, maps: bool = True
    ) -> list[RecipeCorpus]:
        corpora = super().corpora(split, root, maps=maps)
        if maps:
            self.latest[split] = corpora
        return corpora


class Splits:
    """Loads a task's splits into ``task.datasets``, and watches their files."""

    def __init__(self, schema: TaskSchema, card: Card) -> None:
        self.schema, self.settings, self.card = schema, schema.settings, card
        self._watches: dict[str, Watch] = {}
        #: The node and the corpora of each split that was loaded from a node.
        self._built: dict[str, tuple[Node, list[RecipeCorpus]]] = {}
        self._unknown_rates: dict[str, UnknownRates] = {}

    @cached_property
    def _builder(self) -> _Builder:
        self.schema.change_inputs(recipe=self.settings.recipe)
        return _Builder(self.schema)

    @property
    def training_name(self) -> str:
        return str(self.settings.get("dataset", "train_subset", "train"))

    @property
    def validation_names(self) -> list[str]:
        """The splits that training validates on."""
        if self.settings.get("dataset", "disable_validation"):
            return []
        return str(self.settings.get("dataset", "valid_subset", "valid")).split(",")

    @property
    def world_size(self) -> int:
        """The ranks that load the same splits; 1 outside fairseq's commands."""
        return int(
            self.settings.get("distributed_training", "distributed_world_size", 1)
        )

    @property
    def is_as_stock(self) -> bool:
        """Whether this is someone else's task, and none of our flags was given."""
        is_plain = self.settings.batch_order == "auto" and not self.settings.recipe_path
        return self.schema.is_foreign and is_plain

    @property
    def has_own_iterator(self) -> bool:
        """Whether the stock task's own ``get_batch_iterator`` is to be used."""
        method = self.schema.stock_class.get_batch_iterator
        is_overridden = method is not FairseqTask.get_batch_iterator
        return is_overridden and self.settings.batch_order == "auto"

    def load(self, split: str, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments of ``load_dataset``, and return the dataset."""
        task = self.schema.task
        # Every rank loads these at its start, and one of them may have a cold cache.
        is_shared = (
            self.settings.recipe_path
            and split in (self.training_name, *self.validation_names)
            and split not in self._watches
        )
        ranks = self.world_size if is_shared else 1
        watch = self._watches[split] = Watch()
        self._unknown_rates.pop(split, None)
        with together(ranks, f"loading {split}"), watch.collecting():
            if self.is_as_stock:
                # Tasks differ in what they take, so only what was given is passed on.
                self.schema.stock_class.load_dataset(task, split, *args, **kwargs)
                note_stock_files(self.settings.cfg, split)
                if isinstance(task.datasets.get(split), DatasetView):
                    task.datasets[split] = self._wrapped_stock_split(split)
            else:
                kwargs.update(zip(("epoch", "combine"), args, strict=False))
                task.datasets[split] = self._load(split, **kwargs)
        self.card.note_data_loaded()
        return task.datasets.get(split)

    def name_of(self, dataset: Any) -> str | None:
        """Return the name of the split that a dataset is loaded as, if any."""
        loaded = self.schema.task.datasets.items()
        return next((name for name, own in loaded if own is dataset), None)

    def check_files(self) -> None:
        """Raise if a file of a loaded split has been overwritten."""
        for watch in self._watches.values():
            watch.check()

    def node_of(self, split: str, combine: bool = False) -> Node | None:
        """Return the recipe's node for a split; None leaves it to the data folder."""
        splits = self.settings.recipe.splits if self.settings.recipe else {}
        names = [split] if split in splits else []
        if split == "valid" and combine:
            names = [name for name in splits if split_kind(name) == "valid"]
        elif split == "valid" and not names:
            # fairseq-validate asks for "valid" by default, whatever training used.
            used = self.settings.get("dataset", "valid_subset", split).split(",")
            if split not in used:
                names = [name for name in used if name in splits]
        if not names:
            return None
        root = splits[names[0]]
        if len(names) > 1:
            logger.info("`valid` is %s together", ", ".join(names))
            children = {name: splits[name] for name in names}
            root = MixNode(name=split, where=root.where, children=children)
        return self.card.with_tokenizer(root)

    def corpora(self, split: str, *, maps: bool = True) -> list[RecipeCorpus]:
        """Return a split's corpora, before the task tags them or joins their lines."""
        node = self.node_of(split) or self.folder_node(split)
        return self._builder.corpora(split, node, maps=maps)

    def root_of(self, split: str) -> Node | None:
        """Return the node that a split was loaded from, unless a stock loader did."""
        return self._built[split][0] if split in self._built else None

    def loaded_corpora(self, split: str) -> list[RecipeCorpus]:
        """Return the corpora of a loaded split; none if only its loader can read it."""
        if split in self._built:
            return self._built[split][1]
        is_one_folder = not self.refused_flags(split)
        return self.corpora(split) if is_one_folder and self.is_binarized(split) else []

    def unknown_rates(self, split: str | None) -> UnknownRates:
        """Return the rates of ``<unk>`` in a split, or in a dataset that is none."""
        rates = UnknownRates(self.schema, split)
        return self._unknown_rates.setdefault(split, rates) if split else rates

    def folder_node(self, split: str) -> Node:
        """Return a node for a split of the data folder."""
        kind = BinarizedNode if self.is_binarized(split) else TaskNode
        folder = self.settings.data_folder
        return kind(name=split, where=str(folder), folder=folder, split=split)

    def is_binarized(self, split: str) -> bool:
        """Say whether the data folder has a split that ``binarized`` can read."""
        if "binarized" not in self.schema.kinds:
            return False
        for side in range(len(self.schema.fields)):
            prefix = find_prefix(
                self.settings.data_folder, split, self.schema.pair, side
            )
            may_be_missing = side > 0 and split == "test"  # It needs no references.
            if not (is_indexed(prefix) if prefix else may_be_missing):
                return False
        return True

    def refused_flags(self, split: str) -> list[str]:
        """Return the flags that were given, but that a recipe cannot honour."""
        impl = self.settings.get("dataset", "dataset_impl", "mmap")
        folders = self.settings.get("task", "data", "")
        flags = {
            f"--dataset-impl {impl}": str(impl) != "mmap",
            "a list of data folders": os.pathsep in folders,
            **self.schema.refused_flags(split),
        }
        return [flag for flag, is_given in flags.items() if is_given]

    def _load(self, split: str, **kwargs: Any) -> Any:
        node = self.node_of(split, kwargs.get("combine", False))
        if node is None:
            dataset = self.from_data_folder(split, **kwargs)
            self._check_is_meant(split)
            return dataset
        if refused := self.refused_flags(split):
            raise ValueError(
                f"{refused[0]} cannot be honoured for the recipe's split {split!r}. "
                "Remove it, or take that split out of the recipe"
            )
        if self.has_own_iterator:
            logger.warning(
                "the recipe's split %r is batched by the recipe, and not by "
                "%s.get_batch_iterator",
                *(split, self.schema.stock_class.__name__),
            )
        return self.from_node(split, node, decodes="task_cfg" in kwargs)

    def _check_is_meant(self, split: str) -> None:
        """Refuse the data folder's ``test`` if the recipe has test_a; so too ``train``.

        These names are the flags' defaults, so the user may never have chosen them.
        The default for validation is the recipe's own splits.
        """
        names = self.settings.recipe.splits if self.settings.recipe else ()
        similar = [name for name in names if split_kind(name) == split]
        flag = {"train": "--train-subset", "test": "--gen-subset"}.get(split)
        if similar and flag:
            raise ValueError(
                f"the recipe has {', '.join(similar)} but no split {split!r}, which "
                f"would be read from {self.settings.data_folder} instead. Give `{flag} "
                f"{similar[0]}`, or add `{split}` to the recipe"
            )

    def from_node(self, split: str, node: Node, *, decodes: bool) -> Split:
        """Build a split from a node. For decoding, rows keep their line numbers."""
        recipe, described = self.settings.recipe, node.describe()
        if recipe and recipe.language_tags:
            if not self.schema.takes_tags(recipe.language_tags):
                raise ValueError(
                    f"{recipe.path}: `language_tags` is for translation, and its value "
                    "mbart for ext_denoising too. Remove it"
                )
            described["`language_tags`"] = str(recipe.language_tags)
        if self.schema.pair and (named := [n for n in node.walk() if n.language]):
            raise ValueError(
                f"{named[0].line_of('language')}: `language` is for text in one "
                "language. For translation, give `pair`, as in de-en"
            )
        with with_install_hint():
            rows = self._builder.dataset(split, node)
        self._built[split] = node, self._builder.latest[split]
        lines = None
        if decodes and (mix := mix_in(rows)) is not None:
            reader = TextReader(type(self.schema), self.schema.pair, split)
            lines = MixLines(reader, self._builder.latest[split], mix)
        dataset = Split(rows, split, described, lines=lines)
        if split == "test":  # As in fairseq's translation task.
            dataset.shuffle = False
        self.schema.link_to_stock(dataset, node)
        return dataset

    def from_data_folder(self, split: str, **kwargs: Any) -> Any:
        """Load a split that the recipe lacks, with the stock loader."""
        try:
            self.schema.load_stock_split(split, **kwargs)
        except FileNotFoundError as error:
            if self.settings.recipe is None:
                raise
            is_off = self.settings.get("dataset", "disable_validation")
            if is_off and split == "valid" and "task_cfg" not in kwargs:
                return None  # fairseq 0.12.2 loads it even so, and never reads it.
            raise FileNotFoundError(
                f"{error}. The recipe has no split {split!r}; it has "
                f"{', '.join(self.settings.recipe.splits)}"
            ) from None
        note_stock_files(self.settings.cfg, split)
        return self._wrapped_stock_split(split)

    def _wrapped_stock_split(self, split: str) -> Any:
        """Wrap the stock loader's dataset as a ``Split``, unless it batches itself."""
        stock, recipe = self.schema.task.datasets[split], self.settings.recipe
        if self.has_own_iterator or not isinstance(stock, FairseqDataset):
            return stock
        batches_itself = has_own_batches(stock)
        is_foreign = self.schema.is_foreign and not isinstance(stock, DatasetView)
        if is_foreign and (batches_itself or samples_for_itself(stock)):
            return stock
        view = as_view(stock, seed=self.settings.seed)
        rows = self.schema.finish_stock_split(view, split)
        if rows is view and batches_itself:
            return stock
        if recipe and recipe.language_tags:
            stock = None  # The stock rows lack the tags.
        if len(rows) != len(view):
            stock = None  # Rows were dropped, so the stock indices no longer apply.
        return Split(ConcatDataset({split: rows}), split, {}, stock=stock)


def corpus_names(dataset: Any) -> list[str]:
    """Return the names of a split's corpora, as the recipe or the task gave them."""
    names = dataset.corpus_names if isinstance(dataset, DatasetView) else ["data"]
    own: Any = getattr(dataset, "stock", None)
    return list(own.corpus_names if getattr(own, "mixed", None) else names)


def has_one_corpus_batches(dataset: Any, settings: RunSettings) -> bool:
    """Say whether each batch of a dataset is drawn from a single corpus."""
    return isinstance(dataset, DatasetView) and bool(
        (settings.one_corpus_batches and dataset.mixed) or dataset.traits.one_corpus
    )
