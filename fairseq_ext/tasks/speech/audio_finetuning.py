"""``ext_audio_finetuning``"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from fairseq.data import AddTargetDataset, Dictionary
from fairseq.tasks.audio_finetuning import AudioFinetuningTask
from fairseq.tasks.audio_pretraining import AudioPretrainingTask

from fairseq_ext.formats.manifests import read_manifest
from fairseq_ext.tasks import run
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.speech.audio_labels import Clips, Labels
from fairseq_ext.tasks.speech.labelled_speech import LabelledSchema, LabelledSpeech


class _Transcribed(AddTargetDataset):
    """Takes labels that are ids already, where stock's takes compressed text."""

    def get_label(self, index: int, process_fn: Any = None) -> Any:
        return self.labels[index]


class FinetuningSchema(LabelledSchema):
    #: The settings of the checkpoint being decoded, which say how to read audio.
    trained_cfg: Any = None

    @property
    def label_kinds(self) -> list[str]:
        kind = getattr(self.trained_cfg, "labels", None) or self.cfg.labels
        if not kind:
            raise ValueError(
                "give the extension of the transcripts' files, as in --labels ltr "
                "(task.labels=ltr under hydra)"
            )
        return [kind]

    def label_dictionaries(self) -> dict[str, Dictionary]:
        return dict.fromkeys(self.label_kinds, self.task.target_dictionary)

    def read_folder(self, folder: Path, split: str, label_dir: Path) -> Any:
        cfg, path = self.trained_cfg or self.cfg, folder / f"{split}.tsv"
        for flag in ("multi_corpus_keys", "subsample"):
            if getattr(cfg, flag, None) not in (None, 1):
                raise ValueError(
                    f"--{flag.replace('_', '-')} cannot be honoured. Remove it, and "
                    "mix or slice the corpora in a recipe"
                )
        manifest = None
        if not getattr(cfg, "binarized_dataset", False):
            manifest = read_manifest(path)
            folder = manifest.clean.parent
        [file] = self.label_files(label_dir, split)
        stock = copy.copy(self.task)
        with run.changed(self.cfg, data=str(folder)):
            AudioPretrainingTask.load_dataset(stock, split, cfg)
        audio, dictionary = stock.datasets[split], self.task.target_dictionary
        sizes = manifest.sizes if manifest else audio.sizes
        return _Transcribed(
            audio,
            Labels(file, dictionary, Clips(path, sizes, self.cfg.min_sample_size)),
            pad=dictionary.pad(),
            eos=dictionary.eos(),
            batch_targets=True,
            label_len_fn=len,
            add_to_input=getattr(cfg, "autoregressive", False),
        )

    def labels_of(self, dataset: Any) -> list[Labels]:
        return [dataset.labels]


class AudioFinetuning(LabelledSpeech, AudioFinetuningTask):
    ext_schema_class = FinetuningSchema
    ext_schema: FinetuningSchema

    def load_target_dictionary(self) -> Dictionary:
        return self.ext_schema.load_dictionary(*self.ext_schema.label_kinds)

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> Any:
        self.ext_schema.trained_cfg = task_cfg
        if task_cfg is not None:
            kwargs["task_cfg"] = task_cfg
        return super().load_dataset(split, **kwargs)


register_recipe_task("ext_audio_finetuning", AudioFinetuning)
