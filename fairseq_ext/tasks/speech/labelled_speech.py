"""The base of the tasks that label waveforms, with letters or with units."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask

from fairseq_ext.core.lengths import BARE
from fairseq_ext.corpus.record import record_of
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.sources.text import TextDataset, Texts
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.recipe.building.dictionaries import check_same_ids
from fairseq_ext.recipe.building.schema import TRANSCRIPT, RecipeCorpus
from fairseq_ext.recipe.building.speech_labels import label_file, label_tokenizer
from fairseq_ext.recipe.functions import preprocessing
from fairseq_ext.recipe.nodes import Node, Recipe, RecordsNode, TaskNode, split_kind
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.schema import TrainedDictionary
from fairseq_ext.tasks.settings import RunSettings
from fairseq_ext.tasks.speech.ctc_frames import Frames, without_unfit
from fairseq_ext.tasks.speech.label_files import cause_of_unknowns, read_labels
from fairseq_ext.tasks.speech.waveforms import WaveformSchema
from fairseq_ext.tasks.stock_data import dictionaries_of


class LabelledSchema(WaveformSchema):
    """Each corpus has its own labels, numbered by the task's dictionaries."""

    reads_label_files = True
    # A model can never write a letter that its dictionary lacks.
    high_unknown_rate = 0.001
    #: How the model cuts audio into frames, once it has been built.
    frames = Frames()

    @classmethod
    def fields_of(cls, node: Node) -> tuple[str, ...]:
        return (TRANSCRIPT,)

    @property
    def label_kinds(self) -> list[str]:
        """The extensions of the label files, such as ``ltr``."""
        raise NotImplementedError

    @property
    def uses_ctc(self) -> bool:
        raise NotImplementedError

    def label_dictionaries(self) -> dict[str, Dictionary]:
        """Return the dictionary of each kind of label."""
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

    def labels_in_folder(
        self, node: TaskNode, name: str, clips: Clips
    ) -> Mapping[str, TextDataset]:
        folder, labels = node.label_dir or self._label_dir_of(node.folder, name), {}
        for number, (kind, ours) in enumerate(self.label_dictionaries().items(), 1):
            if not node.remap:
                self._check_dictionary(folder / f"dict.{kind}.txt", ours, kind)
            field = "label" if number == 1 else f"label{number}"
            labels[field] = read_labels(label_file(folder, name, kind), ours, clips)
        return labels

    def labels_in_table(
        self, node: RecordsNode, table: RecordDataset
    ) -> Mapping[str, DatasetView]:
        (kind, dictionary), *others = self.label_dictionaries().items()
        if others:
            raise ValueError(
                "`records` has one transcript, but the task has the labels "
                f"{', '.join(self.label_kinds)}. Give the corpus as a `task` folder"
            )
        transcripts = TextDataset(
            Texts(table.texts(TRANSCRIPT), table.origin),
            dictionary,
            tokenizer=label_tokenizer(node, kind, self.tokenizers),
            eos=False,
            transforms=preprocessing(node.preprocess, node.language),
            sampling=node.sampling,
        )
        return {"label": transcripts}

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

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        rows, kind = record_of(super().finish(corpus, split)), split_kind(split)
        # A WER that is to be reported counts every clip, whatever its loss.
        is_reported = kind == "test" or self.settings.get("common_eval", "path")
        if (
            self.uses_ctc
            and corpus.clips is not None
            and (kind == "train" or not is_reported)
        ):
            longest = self.cfg.max_sample_size
            return without_unfit(rows, self.frames, self.sample_rate, longest)
        return rows

    def planning_state(self) -> dict[str, Any]:
        return {**super().planning_state(), "frames": list(self.frames)}

    def restore_planning_state(self, state: dict[str, Any]) -> None:
        super().restore_planning_state(state)
        self.frames = Frames(*state["frames"])

    def cause_of_unknowns(self, corpus: DatasetView, field: str) -> str | None:
        files = next(filter(None, (c.label_files() for c in corpus.descendants())), {})
        raw = files[field].raw_texts()[BARE] if field in files else None
        return raw and cause_of_unknowns(raw, self.dictionary(field))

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

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        self.ext_schema.frames = Frames.of_model(model)
        return model

    def build_criterion(self, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        is_ctc = getattr(cfg, "_name", None) == "ctc"
        if is_ctc and importlib.util.find_spec("editdistance") is None:
            # fairseq would find out at the first validation, hours into the run.
            raise ImportError("WER needs editdistance: pip install editdistance")
        return super().build_criterion(cfg, *args, **kwargs)
