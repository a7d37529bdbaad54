"""``ext_hubert_pretraining``, which also fine-tunes, as the stock task does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fairseq.data import Dictionary, HubertDataset
from fairseq.tasks.hubert_pretraining import HubertPretrainingTask

from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.dictionary import dictionary_of
from fairseq_ext.formats.manifests import read_manifest
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.speech.audio_labels import Clips, Labels
from fairseq_ext.tasks.speech.labelled_speech import LabelledSchema, LabelledSpeech


class HubertSchema(LabelledSchema):
    @property
    def label_kinds(self) -> list[str]:
        return list(self.cfg.labels)[: 1 if self.cfg.fine_tuning else None]

    @property
    def crop_size(self) -> int | None:
        return None if self.cfg.pad_audio else self.cfg.max_sample_size

    def label_dictionaries(self) -> dict[str, Dictionary]:
        task = self.task
        found = [task.target_dictionary] if self.cfg.fine_tuning else task.dictionaries
        return dict(zip(self.label_kinds, found, strict=True))

    def read_folder(self, folder: Path, split: str, label_dir: Path) -> Any:
        cfg, manifest = self.cfg, read_manifest(folder / f"{split}.tsv")
        limits = cfg.min_sample_size, cfg.max_keep_size
        clips = Clips(manifest.path, manifest.sizes, *limits)
        dictionaries = self.label_dictionaries().values()
        files = zip(self.label_files(label_dir, split), dictionaries, strict=True)
        labels = [Labels(file, dictionary, clips) for file, dictionary in files]
        dataset = HubertDataset(
            str(manifest.clean),
            sample_rate=cfg.sample_rate,
            label_paths=[],
            label_rates=[float(cfg.label_rate)] * len(labels),
            pad_list=[dictionary.pad() for dictionary in dictionaries],
            eos_list=[dictionary.eos() for dictionary in dictionaries],
            max_keep_sample_size=cfg.max_keep_size,
            min_keep_sample_size=cfg.min_sample_size,
            max_sample_size=cfg.max_sample_size,
            pad_audio=cfg.pad_audio,
            normalize=cfg.normalize,
            random_crop=cfg.random_crop,
            single_target=cfg.single_target,
        )
        dataset.label_list, dataset.num_labels = labels, len(labels)
        return dataset

    def labels_of(self, dataset: Any) -> list[Labels]:
        return list(dataset.label_list)

    def from_stock(self, rows: DatasetView) -> DatasetView:
        # The audio is checked first, as a wrong manifest makes the labels look wrong.
        checked, cfg = super().from_stock(rows), self.cfg
        for labels in self.labels_of(rows.dataset) if cfg.label_rate > 0 else ():
            labels.check_rate(cfg.label_rate, cfg.sample_rate)
        return checked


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
