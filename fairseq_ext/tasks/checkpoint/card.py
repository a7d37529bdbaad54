"""What a checkpoint holds so that its model can be used without the recipe.

There are two entries in the checkpoint's ``task_state``: a task's own few values, such
as its language tags, and the card, which has the dictionaries and the tokenizer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fairseq_ext.compat.task_hooks import CARD_KEY, STATE_KEY
from fairseq_ext.recipe.nodes import FilesNode, Node
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checkpoint import stored_text, vocabularies
from fairseq_ext.tasks.checkpoint.codec import (
    MissingCodec,
    TextCodec,
    TextSetting,
    text_setting,
)
from fairseq_ext.tasks.schema import TaskSchema, TrainedDictionary
from fairseq_ext.tasks.stock_data import dictionaries_of
from fairseq_ext.tasks.text_flags import choice
from fairseq_ext.tokenizers import TokenizerSpec

logger = logging.getLogger(__name__)

STATE_VERSION = 1
CARD_VERSION = 1
#: What reading a tokenizer raises, for a missing file or library, or a damaged file.
_UNREADABLE = (OSError, ImportError, ValueError)


def entries_of(task_state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a task's own values and the card. A stock checkpoint's are empty."""
    own, card = task_state.get(STATE_KEY) or {}, task_state.get(CARD_KEY) or {}
    if own.get("version", 0) > STATE_VERSION or card.get("version", 0) > CARD_VERSION:
        raise ValueError("the checkpoint is from a later release. Upgrade fairseq-ext")
    return own, card


class Card:
    """Writes a task's entries into checkpoints, and checks and uses those it loads."""

    def __init__(self, schema: TaskSchema) -> None:
        self._schema, self._settings = schema, schema.settings
        #: The packed tokenizer of the checkpoint being decoded.
        self._trained_text: stored_text.Packed = None
        #: The packed tokenizer of the checkpoint that training began from.
        self._inherited_text: stored_text.Packed = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "codec"}

    # Saving.

    def own_entry(self) -> dict[str, Any]:
        return {STATE_KEY: {"version": STATE_VERSION, **self._schema.own_state()}}

    def write(self, checkpoint: dict[str, Any], task: dict[str, Any]) -> None:
        """Add the card. ``task`` has the settings that the stock task's replaced."""
        checkpoint["task_state"][CARD_KEY] = {
            "version": CARD_VERSION,
            "task": task,
            "dictionaries": self._symbols,
            "text": self._recipe_text or self._inherited_text,
            "records_are_lines": self._schema.inputs.records_are_lines,
        }

    def note_data_loaded(self) -> None:
        """Read the tokenizer's files now, in case they change before the first save."""
        if self._schema.trained is None:
            _ = self._recipe_text

    @cached_property
    def _recipe_text(self) -> stored_text.Packed:
        try:
            return self._pack_recipe_text()
        except _UNREADABLE as error:
            # Binarized data trains without a tokenizer.
            logger.warning("checkpoints will hold no tokenizer: %s", error)
            return None

    def _pack_recipe_text(self) -> stored_text.Packed:
        """Return the recipe's tokenizer and ``preprocess``, packed for a checkpoint."""
        schema, recipe = self._schema, self._settings.recipe_if_present
        if recipe is None or not schema.fields:
            return None
        setting = text_setting(recipe, schema.pair, schema.tokenizers.flags)
        return setting and stored_text.pack(
            setting, TextCodec(setting, None).tokenizer.files
        )

    @cached_property
    def _symbols(self) -> dict[str, bytes]:
        found = dictionaries_of(self._schema.task).items()
        return {side: vocabularies.pack_symbols(symbols) for side, symbols in found}

    # Resuming and fine-tuning.

    def start_from(self, checkpoint: dict[str, Any], trainer: Any) -> None:
        """Check the checkpoint that training is about to load, and make it fit."""
        schema, task_state = self._schema, checkpoint.get("task_state") or {}
        own, card = entries_of(task_state)
        for trained in [*schema.stock_dictionaries(task_state), *self._trained(card)]:
            vocabularies.check_meanings(*trained)
            vocabularies.add_rows(checkpoint, trainer, trained.symbols, trained.current)
        before = self._inherited_text = card.get("text")
        if before and not stored_text.same(before, self._recipe_text or before):
            logger.warning("the checkpoint was trained with another tokenizer")
        if own:
            schema.compare_own_state(own)
            if run.resumed_path(self._settings.cfg):
                # The saved position counts rows as that run made them.
                are_lines = card.get("records_are_lines", not card)
                schema.change_inputs(records_are_lines=are_lines)

    def _trained(self, card: dict[str, Any]) -> list[TrainedDictionary]:
        schema, saved = self._schema, card.get("dictionaries", {})
        current = dictionaries_of(schema.task) if saved else {}
        return [
            TrainedDictionary(
                vocabularies.unpack_symbols(saved[side]),
                dictionary,
                schema.dictionary_name(side)
                if schema.fields
                else f"the {side} dictionary",
            )
            for side, dictionary in current.items()
            if side in saved
        ]

    # Decoding.

    @staticmethod
    def without_entries(task_state: dict[str, Any]) -> dict[str, Any]:
        """Return the part of a checkpoint's ``task_state`` that is the stock task's."""
        return {k: v for k, v in task_state.items() if k not in (STATE_KEY, CARD_KEY)}

    def load(self, task_state: dict[str, Any]) -> None:
        """Check and take in the entries of a checkpoint that is about to be decoded."""
        own, card = entries_of(task_state)
        for trained in self._trained(card):
            vocabularies.check_meanings(*trained)
        if own:
            self._schema.load_own_state(own)
            self._trained_text = card.get("text")
            vars(self).pop("codec", None)

    @cached_property
    def codec(self) -> TextCodec | None:
        """The model's tokenizer: its checkpoint's, or else the recipe's."""
        stored = self._trained_text or self._recipe_text or self._inherited_text
        if stored:
            setting = stored_text.unpack(stored, self._settings.data_folder)
        else:
            setting = self._text_by_path()
        source = dictionaries_of(self._schema.task).get("source")
        return setting and TextCodec(setting, source, self._schema.pair)

    def _text_by_path(self) -> TextSetting | None:
        """Find the tokenizer of a checkpoint that has no card, and so only its path."""
        path = (self._schema.trained or {}).get("tokenizer")
        if path is None:
            return None
        folder = self._settings.data_folder
        for place in (Path(path), folder / os.path.basename(path)):
            if place.is_file():
                return {"tokenizer": place, "preprocess": []}
        logger.warning(
            "%s is gone, so the input must be tokenised already; or put it in %s",
            *(path, folder),
        )
        return None

    def _codec_for_bpe(self) -> TextCodec | None:
        """Leave words to ``--tokenizer moses``, or they would be split twice."""
        codec, words = self.codec, choice(self._settings.cfg, "tokenizer")[0]
        return codec.without_moses() if codec and words == "moses" else codec

    def as_bpe(self) -> Any:
        """Return the codec for fairseq's commands, in place of their ``--bpe``."""
        codec = self._codec_for_bpe()
        if codec is None:
            return None
        self._warn_of_unused_tokenizer()
        if self._settings.get("common_eval", "post_process", "none") != "none":
            # fairseq joins the pieces itself, before it calls ``decode``.
            return SimpleNamespace(encode=codec.encode, decode=str)
        # With any value here, fairseq-generate scores the decoded text, not the ids.
        self._settings.remember("common_eval", "post_process", "none")
        return codec

    def _warn_of_unused_tokenizer(self) -> None:
        with contextlib.suppress(*_UNREADABLE):
            named = self._trained_text and self._pack_recipe_text()
            if named and not stored_text.same(self._trained_text, named):
                logger.warning(
                    "--recipe has another tokenizer than the checkpoint, whose own is "
                    "used to read typed input and to join the output"
                )

    def as_hub_bpe(self) -> TextCodec | MissingCodec | None:
        """Return the codec for a hub interface, whose model loads even without one."""
        try:
            return self._codec_for_bpe()
        except ImportError as error:
            return MissingCodec(str(error))

    def with_tokenizer(self, root: Node) -> Node:
        """Give the checkpoint's tokenizer to text whose own is unnamed or missing."""
        if self._schema.trained is None:
            return root
        return root.with_corpora(self._with_tokenizer)

    def _with_tokenizer(self, corpus: Node) -> Node:
        if not isinstance(corpus, FilesNode):
            return corpus
        paths = TokenizerSpec.of(corpus.tokenizer).paths
        has_own = corpus.tokenizer is not None and all(map(Path.exists, paths))
        if has_own or self.codec is None:
            return corpus
        # `input` includes the checkpoint's `preprocess`, which must not run twice.
        tokenizer = self.codec.tokenizer if corpus.preprocess else self.codec.input
        return dataclasses.replace(corpus, tokenizer=tokenizer)
