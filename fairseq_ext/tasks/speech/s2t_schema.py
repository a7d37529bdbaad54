"""The rows of speech to text, from a table of clips or from fairseq's folders."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from fairseq.data import Dictionary, encoders
from fairseq.data.audio.speech_to_text_dataset import (
    S2TDataConfig,
    SpeechToTextDataset,
    SpeechToTextDatasetCreator,
)

from fairseq_ext.core.hashing import key_of
from fairseq_ext.corpus.foreign.adapter import as_corpus, as_view
from fairseq_ext.corpus.record import Corpus, record_of
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.sources.text import TextDataset, Texts
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.formats.audio import holds_features
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.formats.table_clips import TableClips
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.building.dictionaries import check_same_ids
from fairseq_ext.recipe.building.preprocessed import check_is_folder
from fairseq_ext.recipe.building.schema import (
    TRANSCRIPT,
    RecipeCorpus,
    refuse_label_keys,
)
from fairseq_ext.recipe.functions import preprocessing
from fairseq_ext.recipe.nodes import RecordsNode, TaskNode, split_kind
from fairseq_ext.tasks.speech import s2t_manifests
from fairseq_ext.tasks.speech.filter_banks import (
    SHIFT_MS,
    Items,
    frames_in,
    sample_rate_of,
)
from fairseq_ext.tasks.speech.rows import shortest_clips
from fairseq_ext.tasks.speech.schema import EMPTY_CLIP, SpeechSchema
from fairseq_ext.tokenizers import Tokenizer
from fairseq_ext.transforms import Prepend

#: The entries of config.yaml that all folders of a recipe must agree on.
_SHARED = (
    *("input_feat_per_channel", "input_channels", "use_audio_input"),
    *("prepend_tgt_lang_tag", "prepend_bos_and_append_tgt_lang_tag"),
)
CONFIG_FILE = "config.yaml"
#: The config of a data folder that has none. The rest are fairseq's defaults.
DEFAULT_CONFIG = b"shuffle: true\n"


class _Pieces:
    """Lets a stock dataset use the recipe's tokenizer as its ``bpe_tokenizer``."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, line: str) -> str:
        if self._tokenizer.is_tokenized(line):
            return line
        return " ".join(self._tokenizer.split([line])[0])


class SpeechToTextSchema(SpeechSchema):
    fields = (TRANSCRIPT,)
    default_files: ClassVar[Mapping[str, bytes]] = {CONFIG_FILE: DEFAULT_CONFIG}

    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        self.sample_rate = sample_rate_of(task.data_cfg)
        is_waveform = task.data_cfg.use_audio_input
        self.units_per_second = self.sample_rate if is_waveform else 1000 // SHIFT_MS

    def dictionary(self, field: str) -> Dictionary:
        return self.task.target_dictionary

    def dictionary_name(self, field: str) -> str:
        return str(self.settings.data_folder / self.task.data_cfg.vocab_filename)

    @classmethod
    def folder_text(cls, node: TaskNode, split: str) -> Sequence[Text]:
        table = s2t_manifests.read_table(_manifest_of(node, split))
        return table.texts(s2t_manifests.TEXT_COLUMN)

    def finishing(self, split: str, seed: int = 0) -> Items:
        cfg, words = self.task.data_cfg, self.task.target_dictionary
        # A stock dataset must have a row, and any language whose tag is there.
        tags = filter(SpeechToTextDataset.is_lang_tag, words.symbols)
        language = next(tags, "").removeprefix("<lang:").removesuffix(">")
        stock = SpeechToTextDataset(
            split,
            split_kind(split) == "train",
            cfg,
            [""],
            [0],
            tgt_texts=[words[words.eos()]],
            tgt_langs=[language],
            tgt_dict=words,
            speaker_to_id=self.task.speaker_to_id,
        )
        return Items(stock, seed)

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        """Drop the clips that are shorter than one frame, at any of their speeds."""
        rows = record_of(super().finish(corpus, split))
        if corpus.clips is None:
            return rows
        samples = shortest_clips(rows, np.arange(len(rows)))
        is_empty = frames_in(samples, self.task.data_cfg) == 0
        return rows.without(np.flatnonzero(is_empty), EMPTY_CLIP)

    # Tables.

    def open_table(
        self,
        node: RecordsNode,
        split: str,
        table: RecordDataset,
        clips: Clips,
        texts: Mapping[str, Sequence[Text]],
    ) -> RecipeCorpus:
        cfg = self.task.data_cfg
        finishing = self.finishing(split, key_of(self.inputs.seed, node.name))
        if (
            cfg.prepend_bos_and_append_tgt_lang_tag
            or self.task.speaker_to_id
            or s2t_manifests.has_own_augmentation(finishing.stock)
        ):
            raise ValueError(
                "`records` cannot give speakers, a tag after the text, or waveform or "
                f"dataset transforms, and {CONFIG_FILE} asks for one of them. Give "
                "the corpus as a `task` folder"
            )
        targets: DatasetView = TextDataset(
            Texts(texts[TRANSCRIPT], table.origin),
            self.symbols(TRANSCRIPT),
            tokenizer=self.tokenizers.choose(node, TRANSCRIPT, None),
            transforms=preprocessing(node.preprocess, node.language),
            sampling=node.sampling,
        )
        if cfg.prepend_tgt_lang_tag:
            if node.language is None:
                raise ValueError("prepend_tgt_lang_tag needs the corpus's `language`")
            tag = SpeechToTextDataset.LANG_TAG_TEMPLATE.format(node.language)
            targets = targets.map(Prepend([self.token(TRANSCRIPT, tag)]))
        rows = self.utterances(clips, {TRANSCRIPT: targets}, tuple(table.drops(1)))
        return self.corpus_of(node, rows, finishing, texts)

    # Manifests.

    def needs_stock_loader(self, split: str) -> bool:
        return "," in split or bool(getattr(self.task, "multitask_tasks", None))

    def from_stock(self, rows: DatasetView) -> DatasetView:
        """Let the members of a list of splits, such as train_a,train_b, read audio."""
        for member in getattr(getattr(rows, "dataset", None), "datasets", ()):
            s2t_manifests.read_without_torchaudio(getattr(member, "dataset", member))
        return rows

    def open_manifest(self, node: TaskNode, split: str, seed: int) -> RecipeCorpus:
        refuse_label_keys(node)
        check_is_folder(node.folder)
        path, cfg = _manifest_of(node, split), self._config_of(node.folder)
        table = s2t_manifests.read_table(path)
        folders = [Path(cfg.audio_root).absolute(), node.folder.absolute()]
        if cfg.root.resolve() != node.folder.resolve():  # The config is another's.
            folders.reverse()
        folder = s2t_manifests.audio_folder(table, folders)
        # The recipe's split decides on the transforms, whatever the file is called.
        is_training = split_kind(split) == "train"
        is_renamed = path.stem.startswith("train") != is_training
        listed = s2t_manifests.stock_rows(table, folder)
        stock = self._stock_dataset(split if is_renamed else path.stem, listed, cfg)
        has_features = holds_features(stock.audio_paths[0])
        if sample_rate_of(cfg) != self.sample_rate:
            if has_features:
                raise ValueError(
                    f"its features are of audio at {sample_rate_of(cfg)} Hz, but the "
                    f"task's sample_rate is {self.sample_rate}. Extract them alike"
                )
            cfg.config["use_sample_rate"] = self.sample_rate
        if has_features or s2t_manifests.has_own_augmentation(stock):
            s2t_manifests.read_without_torchaudio(stock)
            is_changed = is_renamed and is_training and bool(stock.feature_transforms)
            rows = s2t_manifests.Features(stock, table.origin, seed, is_changed)
            return RecipeCorpus(as_corpus(rows), node, None, is_finished=True)
        labels: dict[str, DatasetView] = {TRANSCRIPT: s2t_manifests.Targets(stock)}
        if (ids := stock.speaker_to_id) is not None:
            labels["speaker"] = as_view([ids[name] for name in stock.speakers])
        clips = TableClips(table.table, folder, bad_rows=None)
        utterances = self.utterances(clips, labels, ())
        _check_frames(utterances, clips, stock)
        texts = {TRANSCRIPT: table.texts(s2t_manifests.TEXT_COLUMN)}
        return self.corpus_of(node, utterances, Items(stock, seed), texts)

    def _stock_dataset(self, name: str, rows: list[dict[str, Any]], cfg: Any) -> Any:
        ids = self.task.speaker_to_id
        stock = SpeechToTextDatasetCreator._from_list(
            name,
            name.startswith("train"),
            rows,
            cfg,
            self.task.target_dictionary,
            *self._tokenizers_of(cfg),
            1,  # Frames are not packed.
            ids,
        )
        if ids is not None and (others := set(stock.speakers) - ids.keys()):
            raise ValueError(
                f"the data folder's speaker_set_filename lacks the speaker "
                f"{min(others)!r}. Add that name to it"
            )
        return stock

    def _config_of(self, folder: Path) -> Any:
        """Return a folder's own config, having compared it, or else the task's."""
        ours, path = self.task.data_cfg, folder / self.cfg.config_yaml
        theirs = S2TDataConfig(path) if path.is_file() else ours
        for name in _SHARED:
            if getattr(ours, name) != getattr(theirs, name):
                raise ValueError(
                    f"{name} is {getattr(theirs, name)} in {folder}, but "
                    f"{getattr(ours, name)} in {self.settings.data_folder}. Prepare "
                    "the folders alike"
                )
        if (words := folder / theirs.vocab_filename).is_file():
            check_same_ids(
                load_dictionary(words),
                f"the target dictionary in {folder}",
                self.task.target_dictionary,
                f"that in {self.settings.data_folder}",
                "Prepare every folder with one dictionary",
            )
        return theirs

    def _tokenizers_of(self, cfg: Any) -> tuple[Any, Any]:
        """Return a config's own tokenizers, or else the task's or the recipe's."""
        for config in cfg, self.task.data_cfg:
            words = encoders.build_tokenizer(Namespace(**config.pre_tokenizer))
            pieces = encoders.build_bpe(Namespace(**config.bpe_tokenizer))
            if words or pieces:
                return words, pieces
        codec = self.task.ext_card.codec
        return None, codec and _Pieces(codec.tokenizer.side("target"))

    def stock_for(self, rows: Corpus) -> Any:
        if isinstance(rows.source, s2t_manifests.Features):
            return None if rows.rows else rows.source.dataset
        return super().stock_for(rows)


def _manifest_of(node: TaskNode, split: str) -> Path:
    return node.folder / f"{node.split or split_kind(split) or split}.tsv"


def _check_frames(rows: Corpus, clips: Clips, stock: Any) -> None:
    listed = np.array(stock.n_frames)
    frames = frames_in(shortest_clips(rows, np.arange(len(rows))), stock.cfg)
    is_off = s2t_manifests.is_off(listed, frames)
    if stock.cfg.use_audio_input:  # Its samples may be counted at the file's own rate.
        is_off &= s2t_manifests.is_off(listed, clips.stretches["frames"])
    for row in np.flatnonzero(is_off)[:1].tolist():
        file = f"{clips.origin(row)}: {stock.audio_paths[row]}"
        raise s2t_manifests.wrong_frames(file, listed[row], frames[row])
