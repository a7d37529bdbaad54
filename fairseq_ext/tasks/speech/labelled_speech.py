"""The base of the speech tasks whose folders hold a manifest and label files."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask

from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.building.dictionaries import check_same_ids
from fairseq_ext.recipe.building.preprocessed import check_is_folder
from fairseq_ext.recipe.building.speech_labels import label_file
from fairseq_ext.recipe.nodes import Node, Pair, Recipe, TaskNode
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.schema import TrainedDictionary
from fairseq_ext.tasks.settings import RunSettings
from fairseq_ext.tasks.speech.audio_files import AudioSchema
from fairseq_ext.tasks.speech.audio_labels import (
    LabelledClips,
    Labels,
    cause_of_unknowns,
)
from fairseq_ext.tasks.split_dataset import Split
from fairseq_ext.tasks.stock_data import dictionaries_of

#: A node with only these keys has all the rows of one folder, unchanged.
_FOLDER_KEYS = {"task", "split", "label_dir", "remap"}


class LabelledSchema(AudioSchema):
    """Each corpus has its own label files, numbered by the task's dictionaries."""

    reads_label_files = True
    # A model can never write a letter that its dictionary lacks.
    high_unknown_rate = 0.001

    @property
    def label_kinds(self) -> list[str]:
        """The extensions of the label files, such as ``ltr``."""
        raise NotImplementedError

    @property
    def crop_size(self) -> int | None:
        """The number of samples that the collater crops a longer clip to."""
        return None

    def label_dictionaries(self) -> dict[str, Dictionary]:
        """Return the dictionary of each kind of label."""
        raise NotImplementedError

    def read_folder(self, folder: Path, split: str, label_dir: Path) -> Any:
        """Return the stock task's dataset, with our ``Labels`` in it."""
        raise NotImplementedError

    def labels_of(self, dataset: Any) -> list[Labels]:
        """Return the labels of a dataset that :meth:`read_folder` made."""
        raise NotImplementedError

    def dictionary(self, field: str) -> Dictionary:
        number = int(field.removeprefix("label") or 1) if "label" in field else 1
        return list(self.label_dictionaries().values())[number - 1]

    @property
    def label_dir(self) -> Path:
        return Path(self.settings.get("task", "label_dir") or self.settings.data_folder)

    def dictionary_path(self, kind: str) -> Path:
        folder = self.settings.get("task", "target_dictionary") or self.label_dir
        return Path(folder, f"dict.{kind}.txt")

    def load_dictionary(self, kind: str) -> Dictionary:
        path = self.dictionary_path(kind)
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} does not exist. Put the model's dictionary there, or make one "
                f"with `fairseq-ext vocab` and `--labels {kind}`"
            )
        return load_dictionary(path)

    def label_files(self, label_dir: Path, split: str) -> list[Path]:
        return [label_file(label_dir, split, kind) for kind in self.label_kinds]

    def load_stock_split(self, split: str, **kwargs: Any) -> None:
        folder = self.settings.data_folder
        self.task.datasets[split] = self.read_folder(folder, split, self.label_dir)

    def load_folder(self, node: TaskNode, split: str, pair: Pair | None) -> Any:
        folder = node.folder
        check_is_folder(folder)
        label_dir = node.label_dir or self._label_dir_of(folder, split)
        if not node.remap:
            for kind, ours in self.label_dictionaries().items():
                self._check_dictionary(label_dir / f"dict.{kind}.txt", ours, kind)
        return self.read_folder(folder, split, label_dir)

    def _label_dir_of(self, folder: Path, split: str) -> Path:
        """The task's ``label_dir`` applies to its data folder, and to no other."""
        is_own = folder.resolve() == self.settings.data_folder.resolve()
        files = (self.label_dir / f"{split}.{kind}" for kind in self.label_kinds)
        return self.label_dir if is_own and any(map(Path.exists, files)) else folder

    def _check_dictionary(self, path: Path, ours: Dictionary, kind: str) -> None:
        if path.is_file():
            check_same_ids(
                load_dictionary(path),
                f"its dictionary {path}",
                ours,
                f"the task's {self.dictionary_path(kind)}",
                "If a symbol means the same in both, add `remap: true`",
            )

    def from_stock(self, rows: DatasetView) -> DatasetView:
        labels = self.labels_of(rows.dataset)
        return super().from_stock(LabelledClips(rows, labels, self.crop_size))

    def read_tokens(
        self, view: DatasetView, rows: np.ndarray, epoch: int
    ) -> Iterator[tuple[str, Ragged]]:
        """Follow rows down to their label files, so that no audio is read."""
        if view.label_files():
            for name, labels in view.label_files().items():
                yield name, labels.tokens(rows)
        elif view.children:
            for number, part in view.needs(rows, epoch):
                yield from self.read_tokens(view.children[number], part, epoch)

    def cause_of_unknowns(self, corpus: DatasetView, field: str) -> str | None:
        files = next(filter(None, (c.label_files() for c in corpus.descendants())), {})
        return cause_of_unknowns(files[field]) if files else None

    def link_to_stock(self, dataset: Split, node: Node) -> None:
        if isinstance(node, TaskNode) and node.set_keys().keys() <= _FOLDER_KEYS:
            *_, adapter = dataset.descendants()
            if len(adapter) == len(dataset):
                dataset.stock = adapter.dataset  # For `--batch-order stock`.

    def stock_dictionaries(
        self, task_state: dict[str, Any]
    ) -> Iterator[TrainedDictionary]:
        current = self.label_dictionaries().items()
        saved = [task_state.get("target_dictionary")]
        if not dictionaries_of(self.task):  # HuBERT's pretraining has a list instead.
            saved = task_state.get("dictionaries", [])
        for before, (kind, now) in zip(saved, current, strict=False):
            if before is not None:
                name = str(self.dictionary_path(kind))
                yield TrainedDictionary(before.symbols, now, name)


class LabelledSpeech(RecipeTask):
    ext_schema: LabelledSchema
    # HuBERT's own method drops nothing, and then fails on a clip over --max-tokens.
    filter_indices_by_size = FairseqTask.filter_indices_by_size

    @classmethod
    def ext_prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        # fairseq's config files name LibriSpeech's dev_other, which few users have.
        settings = RunSettings(cfg)
        named = settings.get("dataset", "valid_subset", "valid")
        if recipe and recipe.validation_splits:
            manifests = {n: Path(cfg.data, f"{n}.tsv") for n in named.split(",")}
            if not any(n in recipe.splits or p.exists() for n, p in manifests.items()):
                settings.use_validation_splits(recipe.validation_splits, named)

    def build_criterion(self, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        is_ctc = getattr(cfg, "_name", None) == "ctc"
        if is_ctc and importlib.util.find_spec("editdistance") is None:
            # fairseq would find out at the first validation, hours into the run.
            raise ImportError("WER needs editdistance: pip install editdistance")
        return super().build_criterion(cfg, *args, **kwargs)
