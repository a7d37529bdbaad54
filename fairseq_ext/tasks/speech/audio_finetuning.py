"""``ext_audio_finetuning``"""

from __future__ import annotations

from typing import Any

from fairseq.data import AddTargetDataset, Dictionary
from fairseq.tasks.audio_finetuning import AudioFinetuningTask

from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.speech.labelled_speech import LabelledSchema, LabelledSpeech
from fairseq_ext.tasks.speech.waveforms import Waveforms


class FinetuningSchema(LabelledSchema):
    @property
    def label_kinds(self) -> list[str]:
        kind = getattr(self.trained_cfg, "labels", None) or self.cfg.labels
        if not kind:
            raise ValueError(
                "give the extension of the transcripts' files, as in --labels ltr "
                "(task.labels=ltr under hydra)"
            )
        return [kind]

    @property
    def uses_ctc(self) -> bool:
        return not getattr(self.audio_cfg, "autoregressive", False)

    def label_dictionaries(self) -> dict[str, Dictionary]:
        return dict.fromkeys(self.label_kinds, self.task.target_dictionary)

    def finishing(self, split: str) -> Waveforms:
        audio, dictionary = self.raw_audio_dataset(), self.task.target_dictionary
        transcribed = AddTargetDataset(
            audio,
            [],
            pad=dictionary.pad(),
            eos=dictionary.eos(),
            batch_targets=True,
            add_to_input=not self.uses_ctc,
        )
        return Waveforms(audio, None, transcribed.collater)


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
