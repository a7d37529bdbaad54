"""What a checkpoint holds so that its model can be used without the recipe.

There are two entries in the checkpoint's ``task_state``: a task's own few values, such
as its language tags, and the card, which has the dictionaries and the tokenizer.
"""

from __future__ import annotations

import logging
from functools import cached_property, partial
from typing import Any

from fairseq_ext.compat.task_hooks import CARD_KEY, STATE_KEY
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checkpoint import trust, vocabularies
from fairseq_ext.tasks.checkpoint.codec import TextCodec
from fairseq_ext.tasks.checkpoint.decoding import Decoding
from fairseq_ext.tasks.checkpoint.recipe_input import RecipeInput
from fairseq_ext.tasks.checkpoint.trained_input import TrainedInput
from fairseq_ext.tasks.schema import TaskSchema, TrainedDictionary
from fairseq_ext.tasks.stock_data import dictionaries_of

logger = logging.getLogger(__name__)

STATE_VERSION = 1
#: Version 1 had one tokenizer for all languages, no tags, and copies of modules.
CARD_VERSION = 2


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
        #: What the cards of the checkpoints being decoded say, if they have any.
        self._loaded: TrainedInput | None = None
        #: What the card of the checkpoint that training began from says.
        self._inherited = TrainedInput()

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name != "decoding"}

    # Saving.

    def own_entry(self) -> dict[str, Any]:
        return {STATE_KEY: {"version": STATE_VERSION, **self._schema.own_state()}}

    def write(self, checkpoint: dict[str, Any], task: dict[str, Any]) -> None:
        """Add the card. ``task`` has the settings that the stock task's replaced."""
        checkpoint["task_state"][CARD_KEY] = {
            "version": CARD_VERSION,
            "task": task,
            "dictionaries": self._symbols,
            **self._input.for_card(),
            "records_are_lines": self._schema.inputs.records_are_lines,
        }

    def note_data_loaded(self) -> None:
        """Read the tokenizer's files now, in case they change before the first save."""
        if self._schema.trained is None:
            _ = self._own_input

    @cached_property
    def _recipe(self) -> RecipeInput | None:
        recipe, schema = self._settings.recipe_if_present, self._schema
        return RecipeInput(recipe, schema) if recipe and schema.fields else None

    @cached_property
    def _own_input(self) -> TrainedInput:
        if self._recipe is None:
            return TrainedInput()
        return self._recipe.trained_input(not self._inherited.is_plain)

    @property
    def _input(self) -> TrainedInput:
        return self._own_input.continuing(self._inherited)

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
        self._inherited = TrainedInput.of_card(card)
        for name in ("_own_input", "decoding"):
            vars(self).pop(name, None)
        if not own:
            return
        is_resumed = bool(run.resumed_path(self._settings.cfg))
        changes = list(schema.compare_own_state(own))
        if self._own_input.has_other_tokenizer(self._inherited):
            changes.append("the checkpoint was trained with another tokenizer")
        if changes and is_resumed:
            raise ValueError(
                f"{'; '.join(changes)}. The model would have to learn its input anew. "
                "Undo that change; or, to fine-tune with it, give the checkpoint to "
                "--finetune-from-model, with a new --save-dir"
            )
        for change in changes:
            logger.warning("%s, so the model must learn its input anew", change)
        if is_resumed:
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
        if card:
            # The models of an ensemble share their input, so it must suit them all.
            earlier = self._loaded or TrainedInput()
            self._loaded = earlier.joined(TrainedInput.of_card(card))
        vars(self).pop("decoding", None)

    @cached_property
    def decoding(self) -> Decoding:
        if self._loaded is not None:
            return Decoding(self._schema, self._loaded, has_card=True)
        is_training = self._schema.trained is None and not self._settings.get(
            "common_eval", "path"
        )
        known = self._input if is_training else TrainedInput()
        return Decoding(self._schema, known, has_card=False)

    @property
    def codec(self) -> TextCodec | None:
        """The model's tokenizer: its checkpoint's, or else the recipe's."""
        return self.decoding.codec

    def with_tokenizer(self, root: Node) -> Node:
        """Return a split of the recipe, to be read as the checkpoint's training was."""
        recipe = self._settings.recipe
        if recipe and self._settings.given_recipe is None:
            trust.check_split(root, recipe)
        if recipe is None or self._schema.trained is None:
            return root
        return root.with_corpora(partial(self.decoding.with_tokenizer, recipe=recipe))
