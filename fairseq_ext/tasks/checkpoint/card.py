"""What a checkpoint holds so that the model can be used away from its recipe.

It has two entries in ``task_state``: each task's own few values, and a card that
describes the model. compat/task_hooks.py has the card written and checked.
"""

from __future__ import annotations

import copy
import dataclasses
import logging
import os
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

from fairseq_ext.compat.task_hooks import CARD_KEY, settings_of
from fairseq_ext.recipe.build.schema import dictionaries_of
from fairseq_ext.recipe.build.tokenizing import TextFlags, Tokenizers, paths_in
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checkpoint import stored_text, vocabularies
from fairseq_ext.tasks.checkpoint.codec import (
    MissingCodec,
    TextCodec,
    TextSetting,
    text_setting,
)
from fairseq_ext.tasks.loading import RecipeLoading
from fairseq_ext.tasks.text_flags import choice, text_flags

logger = logging.getLogger(__name__)

#: The version of what is saved under ``fairseq_ext`` in a checkpoint's task state.
STATE_VERSION = 1
CARD_VERSION = 1


def _entry(task_state: dict[str, Any], key: str, version: int) -> dict[str, Any]:
    entry = task_state.get(key) or {}
    if entry.get("version", 0) > version:
        raise ValueError("the checkpoint is from a later release. Upgrade fairseq-ext")
    return entry


class Handover(RecipeLoading):
    """The checkpoint's part of :class:`~.mixin.RecipeTask`."""

    #: The two entries of the checkpoint being decoded, if one was loaded.
    _ext_trained: dict[str, Any] | None = None
    _ext_trained_card: dict[str, Any] | None = None
    #: How the checkpoint that training began from cut its text.
    _ext_inherited_text: Any = None
    #: Whether the run began under release 0.1.0, where a record was always one line.
    ext_records_are_lines = False

    @cached_property
    def _ext_text_flags(self) -> TextFlags | None:
        return text_flags(self.ext_options, self.ext_schema.pair is not None)

    @cached_property
    def ext_tokenizers(self) -> Tokenizers:
        is_training = not run.setting(self.ext_options, "common_eval", "path")
        return Tokenizers(self._ext_text_flags, is_training and not self._ext_trained)

    # Saving.

    def ext_own_state(self) -> dict[str, Any]:
        """Return plain values to save in checkpoints."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        own = {"version": STATE_VERSION, **self.ext_own_state()}
        return {**super().state_dict(), "fairseq_ext": own}  # type: ignore[misc]

    @cached_property
    def _ext_recipe_text(self) -> Any:
        """The recipe's way of cutting text, as a checkpoint holds it."""
        recipe = self.ext_recipe if self.ext_has_recipe else None
        if recipe is None or not self.ext_schema.fields:
            return None
        try:
            setting = text_setting(recipe, self.ext_schema.pair, self._ext_text_flags)
            return setting and stored_text.pack(
                setting, TextCodec(setting, None).tokenizer.files
            )
        except (OSError, ImportError, ValueError) as error:
            # Binarized data trains without it.
            logger.warning("checkpoints will hold no tokenizer: %s", error)
            return None

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> Any:
        dataset = super().load_dataset(split, *args, **kwargs)
        if self._ext_trained is None:
            _ = self._ext_recipe_text  # While its files are those that cut the data.
        return dataset

    @cached_property
    def _ext_symbols(self) -> dict[str, bytes]:
        found = dictionaries_of(self).items()
        return {side: vocabularies.pack_symbols(symbols) for side, symbols in found}

    def ext_complete_checkpoint(self, state: dict[str, Any]) -> None:
        """Add the card to a checkpoint that is about to be written."""
        state["task_state"][CARD_KEY] = {
            "version": CARD_VERSION,
            "task": self.ext_name_stock_task(state["cfg"]),
            "dictionaries": self._ext_symbols,
            "text": self._ext_recipe_text or self._ext_inherited_text,
            "records_are_lines": self.ext_records_are_lines,
        }

    @classmethod
    def ext_name_stock_task(cls, cfg: Any) -> dict[str, Any]:
        """Put the stock task in a checkpoint's settings, and return what it displaced.

        A subclass of the user's is left in place: no other task is known to serve.
        """
        names = [
            n for n, task in TASK_REGISTRY.items() if task is cls.ext_stock_class()
        ]
        layers = [base for base in cls.__mro__ if issubclass(base, RecipeLoading)]
        is_ours = all(base.__module__.startswith("fairseq_ext.") for base in layers)
        if not (names and is_ours and isinstance(cfg, dict)):
            return {}
        cfg["task"] = copy.copy(cfg["task"])  # A Namespace is still the run's own.
        settings, name = settings_of(cfg["task"]), names[0]
        config = TASK_DATACLASS_REGISTRY.get(name)
        displaced = {key: settings[key] for key in ("_name", "task") if key in settings}
        settings.update(dict.fromkeys(displaced, name))
        if config is not None and isinstance(cfg["task"], dict):
            # fairseq 0.12.2 refuses a setting that the task does not have.
            known = {field.name for field in dataclasses.fields(config)}
            displaced |= {key: settings.pop(key) for key in set(settings) - known}
        return displaced

    # Resuming and fine-tuning.

    def ext_start_from(self, state: dict[str, Any], trainer: Any) -> None:
        """Check the checkpoint that training is about to load, and make it fit."""
        task_state = state.get("task_state") or {}
        card = _entry(task_state, CARD_KEY, CARD_VERSION)
        for trained, now in self._ext_checked_dictionaries(card):
            vocabularies.add_rows(state, trainer, trained, now)
        before = self._ext_inherited_text = card.get("text")
        if before and not stored_text.same(before, self._ext_recipe_text or before):
            logger.warning("the checkpoint was trained with another tokenizer")
        if own := _entry(task_state, "fairseq_ext", STATE_VERSION):
            self.ext_compare_own_state(own)
            if run.resumed_path(self.ext_options):  # Its position is of those lines.
                self.ext_records_are_lines = card.get("records_are_lines", not card)

    def ext_compare_own_state(self, state: dict[str, Any]) -> None:
        """Warn of how this run differs from the one that saved ``state``."""

    def _ext_checked_dictionaries(self, card: dict[str, Any]) -> list[tuple[Any, Any]]:
        saved, pairs = card.get("dictionaries", {}), []
        for side, now in dictionaries_of(self).items() if saved else ():
            if side in saved:
                trained = vocabularies.unpack_symbols(saved[side])
                name = f"the {side} dictionary"
                if self.ext_schema.fields:
                    name = self.ext_schema.dictionary_name(side)
                vocabularies.check_meanings(trained, now, name)
                pairs.append((trained, now))
        return pairs

    # Decoding.

    def ext_load_own_state(self, state: dict[str, Any]) -> None:
        """Take in what :meth:`ext_own_state` saved."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = _entry(state_dict, "fairseq_ext", STATE_VERSION)
        card = _entry(state_dict, CARD_KEY, CARD_VERSION)
        rest = {
            k: v for k, v in state_dict.items() if k not in ("fairseq_ext", CARD_KEY)
        }
        super().load_state_dict(rest)  # type: ignore[misc]
        self._ext_checked_dictionaries(card)
        if own:
            self.ext_load_own_state(own)
            self._ext_trained, self._ext_trained_card = own, card
            vars(self).pop("ext_codec", None)

    @cached_property
    def ext_codec(self) -> TextCodec | None:
        """How the model's text is cut: as its checkpoint says, or else the recipe."""
        stored = (self._ext_trained_card or {}).get("text")
        stored = stored or self._ext_recipe_text or self._ext_inherited_text
        if stored:
            setting = stored_text.unpack(stored, Path(self.ext_data_folder))
        else:
            setting = self._ext_text_by_path()
        source = dictionaries_of(self).get("source")
        return setting and TextCodec(setting, source, self.ext_schema.pair)

    def _ext_codec_as_bpe(self) -> TextCodec | None:
        """Leave words to ``--tokenizer moses``, or they would be split twice."""
        codec, words = self.ext_codec, choice(self.ext_options, "tokenizer")[0]
        return codec.without_moses() if codec and words == "moses" else codec

    def _ext_text_by_path(self) -> TextSetting | None:
        """Find the tokenizer of a checkpoint that has no card, and so only its path."""
        path = (self._ext_trained or {}).get("tokenizer")
        if path is None:
            return None
        for place in (Path(path), Path(self.ext_data_folder, os.path.basename(path))):
            if place.is_file():
                return {"tokenizer": place, "preprocess": []}
        logger.warning(
            "%s is gone, so the input must be cut into pieces already; or put it in %s",
            *(path, self.ext_data_folder),
        )
        return None

    def ext_hub_bpe(self) -> Any:
        """Return the codec for a hub interface, whose model loads even without one."""
        try:
            return self._ext_codec_as_bpe()
        except ImportError as error:
            return MissingCodec(str(error))

    def build_bpe(self, args: Any) -> Any:
        """Cut and join text as in training, unless ``--bpe`` says how."""
        bpe = super().build_bpe(args)  # type: ignore[misc]
        codec = self._ext_codec_as_bpe() if bpe is None else None
        if codec is None:
            return bpe
        options = self.ext_options
        if run.setting(options, "common_eval", "post_process", "none") != "none":
            # fairseq has then joined the pieces by the time that it asks us to.
            return SimpleNamespace(encode=codec.encode, decode=str)
        # With any value here, fairseq-generate scores the decoded text, not the ids.
        run.remember(options, "common_eval", "post_process", "none")
        return codec

    def ext_node_of(self, split: str, combine: bool = False) -> Node | None:
        """Give the checkpoint's tokenizer to text that has none, or has lost it."""
        root = super().ext_node_of(split, combine)
        for node in root.walk() if root and self._ext_trained else ():
            named = node.options.get("tokenizer")
            is_lost = not all(path.exists() for path in paths_in(named))
            if node.kind in ("text", "records") and (named is None or is_lost):
                if self.ext_codec is None:
                    break
                is_prepared = "preprocess" in node.options
                node.options["tokenizer"] = (
                    self.ext_codec.tokenizer if is_prepared else self.ext_codec.input
                )
        return root
