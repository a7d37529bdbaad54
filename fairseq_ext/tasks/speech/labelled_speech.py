"""What the tasks share whose folders hold a manifest and files of labels."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask

from fairseq_ext.datasets.foreign.layouts import first_difference
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.split import Split
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.build.schema import dictionaries_of
from fairseq_ext.recipe.build.speech_labels import label_file
from fairseq_ext.recipe.nodes import Node, Pair, Recipe
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checkpoint import vocabularies
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.speech.audio_files import AudioSchema
from fairseq_ext.tasks.speech.audio_labels import LabelledClips

#: With no other key, a node is the whole of one folder.
_FOLDER_KEYS = {"task", "split", "label_dir", "remap"}


class LabelledSchema(AudioSchema):
    reads_label_files = True
    # A model can never write a letter that its dictionary lacks.
    high_unknown_rate = 0.001

    def dictionary(self, field: str) -> Dictionary:
        number = int(field.removeprefix("label") or 1) if "label" in field else 1
        return list(self.task.ext_dictionaries().values())[number - 1]

    def load_folder(self, node: Node, split: str, pair: Pair | None) -> Any:
        task, folder = self.task, node.options["task"]
        if not folder.is_dir():
            raise FileNotFoundError(
                f"the folder {folder} does not exist. Paths are relative to the recipe"
            )
        label_dir = node.options.get("label_dir") or self._label_dir(folder, split)
        if not node.options.get("remap"):
            for kind, ours in task.ext_dictionaries().items():
                self._check_dictionary(label_dir / f"dict.{kind}.txt", ours, kind)
        return task.ext_read_folder(folder, split, label_dir)

    def _label_dir(self, folder: Path, split: str) -> Path:
        """The task's ``label_dir`` goes with the task's own folder, and no other."""
        task = self.task
        is_own = folder.resolve() == Path(task.ext_data_folder).resolve()
        files = (task.ext_label_dir / f"{split}.{k}" for k in task.ext_label_kinds)
        return task.ext_label_dir if is_own and any(map(Path.exists, files)) else folder

    def _check_dictionary(self, path: Path, ours: Dictionary, kind: str) -> None:
        theirs = load_dictionary(path) if path.is_file() else ours
        if (at := first_difference(ours, theirs)) is not None:
            found = repr(ours[at]) if at < len(ours) else "missing"
            raise ValueError(
                f"its dictionary {path} is not the task's "
                f"{self.task.ext_dictionary_path(kind)}: id {at} is {theirs[at]!r} in "
                f"the first and {found} in the second. If a symbol means the same in "
                "both, add `remap: true`"
            )

    def from_stock(self, rows: DatasetView) -> DatasetView:
        labels = self.task.ext_labels_of(rows.dataset)
        return super().from_stock(LabelledClips(rows, labels, self.task.ext_longest))


class LabelledSpeech(RecipeTask):
    """Each corpus's own labels, numbered by the task's dictionaries."""

    ext_schema_class: Any = LabelledSchema
    #: The number of samples that a clip counts as, at most.
    ext_longest: Any = None
    # HuBERT's drops nothing, and then fails on a clip over --max-tokens.
    filter_indices_by_size = FairseqTask.filter_indices_by_size

    @property
    def ext_label_kinds(self) -> list[str]:
        """The extensions of the label files, such as ``ltr``."""
        raise NotImplementedError

    def ext_dictionaries(self) -> dict[str, Dictionary]:
        raise NotImplementedError

    def ext_read_folder(self, folder: Path, split: str, label_dir: Path) -> Any:
        """Return the stock task's dataset, with our ``Labels`` in it."""
        raise NotImplementedError

    @property
    def ext_label_dir(self) -> Path:
        return Path(
            getattr(self.ext_options, "label_dir", None) or self.ext_data_folder
        )

    def ext_dictionary_path(self, kind: str) -> Path:
        folder = getattr(self.ext_options, "target_dictionary", None)
        return Path(folder or self.ext_label_dir, f"dict.{kind}.txt")

    def ext_load_dictionary(self, kind: str) -> Dictionary:
        path = self.ext_dictionary_path(kind)
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} does not exist. Put the model's dictionary there, or make one "
                f"with `fairseq-ext vocab` and `--labels {kind}`"
            )
        return load_dictionary(path)

    def ext_label_files(self, label_dir: Path, split: str) -> list[Path]:
        return [label_file(label_dir, split, kind) for kind in self.ext_label_kinds]

    @classmethod
    def ext_prepare(cls, cfg: Any, recipe: Recipe | None) -> None:
        # fairseq's config files name LibriSpeech's dev_other, which few users have.
        named = run.setting(cfg, "dataset", "valid_subset", "valid")
        if recipe and recipe.validation_splits:
            manifests = {n: Path(cfg.data, f"{n}.tsv") for n in named.split(",")}
            if not any(n in recipe.splits or p.exists() for n, p in manifests.items()):
                run.use_validation_splits(cfg, recipe.validation_splits, named)

    def build_criterion(self, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        is_ctc = getattr(cfg, "_name", None) == "ctc"
        if is_ctc and importlib.util.find_spec("editdistance") is None:
            # fairseq would find out at the first validation, hours into the run.
            raise ImportError("WER needs editdistance: pip install editdistance")
        return super().build_criterion(cfg, *args, **kwargs)  # type: ignore[misc]

    def ext_run_stock_loader(self, split: str, **kwargs: Any) -> None:
        folder = Path(self.ext_data_folder)
        self.datasets[split] = self.ext_read_folder(folder, split, self.ext_label_dir)

    def ext_build_split(self, split: str, node: Node, *, decodes: bool) -> Split:
        dataset = super().ext_build_split(split, node, decodes=decodes)
        if node.options.keys() <= _FOLDER_KEYS:
            *_, adapter = dataset.descendants()
            if len(adapter) == len(dataset):
                dataset.stock = adapter.dataset  # For `--batch-order stock`.
        return dataset

    def ext_start_from(self, state: dict[str, Any], trainer: Any) -> None:
        """Hold the model to its dictionaries, which even a stock checkpoint has."""
        saved = state.get("task_state") or {}
        ours = self.ext_dictionaries()
        trained = [saved.get("target_dictionary")]
        if not dictionaries_of(self):
            trained = saved.get("dictionaries", [])
        for before, (kind, now) in zip(trained, ours.items(), strict=False):
            if before is not None:
                name = str(self.ext_dictionary_path(kind))
                vocabularies.check_meanings(before.symbols, now, name)
                vocabularies.add_rows(state, trainer, before.symbols, now)
        super().ext_start_from(state, trainer)
