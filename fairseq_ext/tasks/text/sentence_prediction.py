"""``ext_sentence_prediction``"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.criterions.sentence_prediction import SentencePredictionConfig
from fairseq.data import Dictionary
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.tasks.sentence_prediction import SentencePredictionTask

from fairseq_ext.collators import ClassificationCollator
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.dictionary import dictionary_of, load_dictionary
from fairseq_ext.recipe.building import class_labels
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import Recipe, RecordsNode
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.transforms import Truncate


class _Joined(Transform):
    """Joins the inputs into ``source``, after --init-token and --separator-token."""

    def __init__(self, init_token: int | None, separator_token: int | None) -> None:
        self._openers = {"input0": init_token, "input1": separator_token}

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        table, joined = as_rows(samples), None
        for field, opener in self._openers.items():
            if field in table.columns:
                tokens = token_column(table, field)
                tokens = tokens if opener is None else tokens.insert(0, opener)
                joined = tokens if joined is None else joined.join(tokens)
        label = {"label": table.columns["label"]} if "label" in table.columns else {}
        return Rows({"source": joined or token_column(table, "input0"), **label})

    def max_lengths(self, lengths: Lengths) -> Lengths:
        parts = [
            lengths[field] + (opener is not None)
            for field, opener in self._openers.items()
            if field in lengths
        ]
        return {"source": np.sum(parts, axis=0)}


class ClassificationSchema(TaskSchema):
    fields = ("input0", "input1")
    optional_fields = ("input1",)
    kinds = ("records", "task", "python")
    dictionary_files = ("input0/dict.txt", "dict.txt")
    collates_stock_rows = False

    def dictionary_name(self, field: str) -> str:
        return str(_dictionary_path(self.settings.data_folder))

    def labels(self, node: RecordsNode, records: RecordDataset) -> DatasetView:
        cfg = self.cfg
        if not cfg.regression_target:
            values = class_labels.class_numbers(node, records, self.classes, type(self))
        else:
            values = class_labels.regression_targets(records)
            if values.shape[1] != self.class_count():
                raise ValueError(
                    f"it has {values.shape[1]} label columns, but the task predicts "
                    f"{cfg.num_classes}. Check `fields` and --num-classes"
                )
        return class_labels.LabelColumn(values, records.origin)

    def label_text(self, label: Any) -> str:
        if self.cfg.regression_target:
            return " ".join(f"{value:.4g}" for value in np.atleast_1d(label))
        return str(self.classes.names[label])

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        if corpus.is_finished:
            return corpus.rows
        cfg = self.cfg
        rows = corpus.rows.map(_Joined(cfg.init_token, cfg.separator_token))
        if self._shorten_method(split) == "truncate":
            rows = rows.map(Truncate(cfg.max_positions, eos=None))
        return rows

    def _shorten_method(self, split: str) -> str:
        cfg = self.cfg
        listed = cfg.shorten_data_split_list
        return (
            str(cfg.shorten_method)
            if not listed or split in listed.split(",")
            else "none"
        )

    def collator(self, split: str) -> Collator:
        adds = self.cfg.add_prev_output_tokens
        return ClassificationCollator(
            self.dictionary("input0"), add_prev_output_tokens=adds
        )

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.cfg
        return {
            "--shorten-method random_crop": self._shorten_method(split)
            == "random_crop",
            "--no-shuffle": cfg.no_shuffle,
            "--d2v2-multi": getattr(cfg, "d2v2_multi", False),
        }

    @property
    def knows_classes(self) -> bool:
        """Whether ``classes`` has been inferred or loaded yet."""
        return "classes" in vars(self)

    @cached_property
    def classes(self) -> class_labels.Classes:
        """The checkpoint's classes, if one was loaded, and otherwise the recipe's."""
        found = (
            class_labels.infer_classes(self.settings.recipe, type(self))
            if self.settings.recipe
            else None
        )
        count = self.cfg.num_classes
        names = found.names if found else []
        if count > len(names) and names == class_labels.numbered(len(names)):
            return class_labels.Classes(class_labels.numbered(count), [])
        if found is None:
            raise ValueError(
                "no table of the recipe tells the classes. Give --num-classes"
            )
        if count > 0 and count != len(found.names):
            raise ValueError(
                f"--num-classes is {count}, but the data has {len(found.names)} "
                "classes. Leave it out"
            )
        return found

    def _tables(self) -> list[RecordsNode]:
        nodes = self.settings.recipe.corpora() if self.settings.recipe else []
        return [node for node in nodes if isinstance(node, RecordsNode)]

    def class_count(self) -> int:
        """Return ``--num-classes``, having inferred it if it was not given."""
        if self.cfg.num_classes <= 0:
            if not self.cfg.regression_target:
                count = len(self.classes.names)
            else:
                columns = [(node.fields or {}).get("label") for node in self._tables()]
                count = max([1, *(len(c) for c in columns if isinstance(c, list))])
            run.remember(self.cfg, "task", "num_classes", count)
        return int(self.cfg.num_classes)

    def load_stock_split(self, split: str, **kwargs: Any) -> None:
        if self._tables():
            # The data folder numbers its classes by frequency, unlike the tables.
            raise FileNotFoundError("a recipe with tables must name all its splits")
        super().load_stock_split(split, **kwargs)

    def own_state(self) -> dict[str, Any]:
        return self.classes._asdict() if self.knows_classes else {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        super().load_own_state(state)
        if "names" in state:
            self.classes = class_labels.Classes(state["names"], state["unseen"])

    def compare_own_state(self, state: dict[str, Any]) -> Iterator[str]:
        """Raise if the checkpoint's outputs would stand for other classes."""
        recipe, trained = self.settings.recipe, state.get("names")
        if recipe and trained and self._tables() and not self.cfg.regression_target:
            is_resumed = bool(run.resumed_path(self.cfg))
            class_labels.check_order(trained, self.classes.names, recipe, is_resumed)
        yield from ()


def _dictionary_path(folder: str | Path) -> Path:
    paths = [Path(folder) / name for name in ClassificationSchema.dictionary_files]
    return next((path for path in paths if path.exists()), paths[-1])


class SentencePrediction(RecipeTask, SentencePredictionTask):
    ext_schema_class = ClassificationSchema
    ext_schema: ClassificationSchema

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        super().add_args(parser)
        # The task's config refers to this criterion's, so no other default can work.
        parser.set_defaults(criterion="sentence_prediction")
        gen_parser_from_dataclass(parser, SentencePredictionConfig())

    @classmethod
    def ext_prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        # The model keeps its pretraining head, which gets no gradient here. torch's
        # DistributedDataParallel would wait for one.
        run.remember(cfg, "distributed_training", "find_unused_parameters", True)

    @classmethod
    def ext_construct(cls, cfg: Any, **kwargs: Any) -> Any:
        dictionary = load_dictionary(_dictionary_path(cfg.data))
        dictionary.add_symbol("<mask>")
        stock_labels = Path(cfg.data) / "label" / "dict.txt"
        if cfg.regression_target:
            return cls(cfg, dictionary, dictionary)
        found = (
            cls.load_dictionary(str(stock_labels)) if stock_labels.exists() else None
        )
        return cls(cfg, dictionary, found)

    @property
    def label_dictionary(self) -> Dictionary:
        """Class n is symbol ``nspecial + n``, as fairseq's examples expect."""
        if self._label_dictionary is None or self.ext_schema.knows_classes:
            return dictionary_of(self.ext_schema.classes.names)
        return self._label_dictionary

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        self.ext_schema.class_count()
        return super().build_model(cfg, from_checkpoint)


register_recipe_task("ext_sentence_prediction", SentencePrediction)
