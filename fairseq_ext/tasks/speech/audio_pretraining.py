"""``ext_audio_pretraining``"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fairseq.tasks.audio_pretraining import AudioPretrainingTask

from fairseq_ext.formats.manifests import read_manifest
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.tasks import run
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.registration import register_recipe_task
from fairseq_ext.tasks.speech.audio_files import AudioSchema


class PretrainingSchema(AudioSchema):
    def _clean_folder(self, folder: Path, split: str) -> Path:
        """Return a folder whose copy of the split's manifest fairseq can parse."""
        others = ("binarized_dataset", "multi_corpus_keys")
        if any(getattr(self.cfg, name, None) for name in others) or not folder.is_dir():
            return folder
        return read_manifest(folder / f"{split}.tsv").clean.parent

    def load_stock_folder(self, folder: Path, split: str, pair: Pair | None) -> Any:
        folder = self._clean_folder(folder, split)
        return super().load_stock_folder(folder, split, pair)

    def load_stock_split(self, split: str, **kwargs: Any) -> None:
        folder = self._clean_folder(Path(self.cfg.data), split)
        with run.changed(self.cfg, data=str(folder)):
            super().load_stock_split(split, **kwargs)


class AudioPretraining(RecipeTask, AudioPretrainingTask):
    ext_schema_class = PretrainingSchema


register_recipe_task("ext_audio_pretraining", AudioPretraining)
