"""``ext_hubert_pretraining``, which also fine-tunes, as the stock task does."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from fairseq.data import Dictionary, HubertDataset
from fairseq.tasks.hubert_pretraining import HubertPretrainingTask

from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.sources.text import TextDataset
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.dictionary import dictionary_of
from fairseq_ext.recipe.nodes import RecordsNode, TaskNode
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.speech.label_files import check_rate
from fairseq_ext.tasks.speech.labelled_speech import LabelledSchema, LabelledSpeech
from fairseq_ext.tasks.speech.waveforms import Waveforms


class _HubertSamples(Waveforms):
    def labelled(self, labels: dict[str, torch.Tensor]) -> dict[str, Any]:
        return {"label_list": [ids.int() for ids in labels.values()]}


class HubertSchema(LabelledSchema):
    @property
    def label_kinds(self) -> list[str]:
        return list(self.cfg.labels)[: 1 if self.cfg.fine_tuning else None]

    @property
    def uses_ctc(self) -> bool:
        return bool(self.cfg.fine_tuning and not self._labels_go_by_frame)

    @property
    def _labels_go_by_frame(self) -> bool:
        return bool(self.cfg.label_rate > 0)

    def label_dictionaries(self) -> dict[str, Dictionary]:
        task = self.task
        found = [task.target_dictionary] if self.cfg.fine_tuning else task.dictionaries
        return dict(zip(self.label_kinds, found, strict=True))

    def finishing(self, split: str) -> Waveforms:
        cfg, dictionaries = self.cfg, self.label_dictionaries().values()
        with tempfile.TemporaryDirectory() as folder:
            # fairseq's dataset cannot be made without a manifest that has a row.
            (manifest := Path(folder, "stand-in.tsv")).write_text("\nnone\t1\n")
            stock = HubertDataset(
                str(manifest),
                sample_rate=cfg.sample_rate,
                label_paths=[],
                label_rates=[float(cfg.label_rate)] * len(dictionaries),
                pad_list=[dictionary.pad() for dictionary in dictionaries],
                eos_list=[dictionary.eos() for dictionary in dictionaries],
                max_sample_size=cfg.max_sample_size,
                pad_audio=cfg.pad_audio,
                normalize=cfg.normalize,
                random_crop=cfg.random_crop,
                single_target=cfg.single_target,
            )
        stock.num_labels = len(dictionaries)
        return _HubertSamples(stock, None if cfg.pad_audio else cfg.max_sample_size)

    def labels_in_folder(
        self, node: TaskNode, name: str, clips: Clips
    ) -> Mapping[str, TextDataset]:
        labels = super().labels_in_folder(node, name, clips)
        for own in labels.values() if self._labels_go_by_frame else ():
            check_rate(own, clips, self.cfg.label_rate)
        return labels

    def labels_in_table(
        self, node: RecordsNode, table: RecordDataset
    ) -> Mapping[str, DatasetView]:
        if self._labels_go_by_frame:
            raise ValueError(
                "`records` has transcripts, but with a label_rate the task needs a "
                "label for each frame. Give the corpus as a `task` folder; or, to "
                "fine-tune, set fine_tuning and no label_rate"
            )
        return super().labels_in_table(node, table)

    def with_audio_map(self, rows: Corpus, transform: Transform) -> Corpus:
        if transform.changes_lengths and self._labels_go_by_frame:
            raise ValueError(
                f"`{transform.name}` would move the audio away from its labels, which "
                "go by frame. Remove it"
            )
        return super().with_audio_map(rows, transform)


class HubertPretraining(LabelledSpeech, HubertPretrainingTask):
    ext_schema_class = HubertSchema

    def load_dictionaries(self) -> Any:
        schema = self.ext_schema
        found = [schema.load_dictionary(kind) for kind in schema.label_kinds]
        return found[0] if self.cfg.fine_tuning else found

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        """Keep the sizes of pretraining's dictionaries in a fine-tuned checkpoint.

        Without them fairseq looks in the label folder of pretraining whenever it
        loads the model, and for a downloaded one that is on another machine.
        """
        model = super().build_model(cfg, from_checkpoint)
        sizes = (m.num_classes for m in model.modules() if hasattr(m, "num_classes"))
        if self.cfg.fine_tuning and (classes := next(sizes, None)):
            self.state.merge_state_dict({"dictionaries": list(map(_units, classes))})
        return model


def _units(size: int) -> Dictionary:
    return dictionary_of(map(str, range(size - Dictionary().nspecial)))


register_recipe_task("ext_hubert_pretraining", HubertPretraining)
