"""Giving a model that is being decoded its input as training did."""

from __future__ import annotations

import dataclasses
import logging
import os
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fairseq_ext.recipe.nodes import FilesNode, Function, Node, Recipe
from fairseq_ext.recipe.nodes.contents import values_in
from fairseq_ext.tasks.checkpoint import stored_text, trust
from fairseq_ext.tasks.checkpoint.codec import TextCodec
from fairseq_ext.tasks.checkpoint.frames import Frame, framed
from fairseq_ext.tasks.checkpoint.recipe_input import RecipeInput
from fairseq_ext.tasks.checkpoint.trained_input import (
    CorpusInput,
    TextSetting,
    TrainedInput,
)
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.stock_data import dictionaries_of
from fairseq_ext.tasks.text_flags import choice
from fairseq_ext.tokenizers import TokenizerSpec, schemes

logger = logging.getLogger(__name__)


class Decoding:
    """Serves fairseq's commands and hub interfaces from what is known of training.

    Args:
        known: What the checkpoints say, or in training what they will say.
        has_card: Whether that comes from a card. If not, any recipe may stand in.
    """

    def __init__(self, schema: TaskSchema, known: TrainedInput, has_card: bool) -> None:
        self._schema, self._settings = schema, schema.settings
        self._known, self._has_card = known, has_card

    @cached_property
    def _recipe(self) -> RecipeInput | None:
        """The recipe that the user gave. One that a card names may have been edited."""
        settings = self._settings
        recipe = settings.given_recipe if self._has_card else settings.recipe_if_present
        has_text = recipe and self._schema.fields
        return RecipeInput(recipe, self._schema) if recipe and has_text else None

    @cached_property
    def _wanted(self) -> TrainedInput:
        return self._recipe.trained_input() if self._recipe else TrainedInput()

    @cached_property
    def _trained(self) -> TrainedInput:
        """What the checkpoint says. Only if it knows no tokenizer, the recipe's."""
        known, source = self._known, dictionaries_of(self._schema.task).get("source")
        was_tokenized = source is not None and schemes.of_symbols(source.symbols)
        if known.settings and not (known.is_plain and was_tokenized):
            return known
        found = self._by_path() or self._wanted
        if found.is_plain:
            return known
        corpora = [own._replace(setting=None) for own in known.corpora]
        settings = [own._replace(frame=Frame()) for own in found.corpora]
        return TrainedInput([*corpora, *settings], [*known.tags, *found.tags])

    def _by_path(self) -> TrainedInput | None:
        """Find the tokenizer of a checkpoint that has no card, and so only its path."""
        path = (self._schema.trained or {}).get("tokenizer")
        if path is None or self._has_card or not self._wanted.is_plain:
            return None
        folder = self._settings.data_folder
        for place in (Path(path), folder / os.path.basename(path)):
            if place.is_file():
                setting = TextSetting(stored_text.pack(place))
                return TrainedInput([CorpusInput(None, setting)])
        logger.warning(
            "%s is gone, so the input must be tokenised already; or put it in %s",
            *(path, folder),
        )
        return None

    @cached_property
    def _codec(self) -> TextCodec:
        given = values_in(self._settings.given_recipe, Function)
        return TextCodec(
            self._trained,
            self._wanted,
            trust.Functions(self._settings.data_folder, {f.name: f for f in given}),
            dictionaries_of(self._schema.task).get("source"),
            self._schema.pair,
        )

    @property
    def codec(self) -> TextCodec | None:
        """None if the model's text is only split on spaces, as far as is known."""
        return None if self._trained.is_plain else self._codec

    # Typed lines.

    def as_tokenizer(self, words: Any) -> Any:
        """Return what serves as ``--tokenizer``. Words must not be split twice."""
        has_bpe_flag = choice(self._settings.cfg, "bpe")[0]
        return None if self.splits_words and not has_bpe_flag else words

    @property
    def splits_words(self) -> bool:
        """Whether the codec does the work of the run's ``--tokenizer moses``."""
        is_given = choice(self._settings.cfg, "tokenizer")[0] == "moses"
        return bool(is_given and self.codec and self.codec.has_moses)

    def as_bpe(self, flag: Any) -> Any:
        """Return what serves as ``--bpe``. ``flag`` is fairseq's own, if given."""
        codec = self.codec
        if codec is None:
            return flag
        if flag is not None:
            encode = partial(_encode_by_flag, codec, flag)
            return SimpleNamespace(encode=encode, decode=flag.decode)
        if self._settings.get("common_eval", "post_process", "none") != "none":
            # fairseq joins the pieces itself, before it calls ``decode``.
            return SimpleNamespace(encode=codec.encode, decode=str)
        # With any value here, fairseq-generate scores the decoded text, not the ids.
        self._settings.remember("common_eval", "post_process", "none")
        return codec

    def with_map_tags(self, row: Tensor) -> Tensor:
        """Give a line's ids the tags that maps gave every such source in training."""
        words, ids = self._schema.dictionary("source"), row.tolist()
        frames = self._known.frames(self._schema.pair)
        if ids[-1:] != [words.eos()] or words.pad() in ids:
            return row  # The caller has laid it out.
        symbols = framed([words[index] for index in ids], frames, self._known.tags)
        return row.new_tensor(list(map(words.index, symbols)))

    # Splits.

    def with_tokenizer(self, corpus: Node, recipe: Recipe) -> Node:
        """Give a corpus the checkpoint's tokenizer, unless its own is meant."""
        if not isinstance(corpus, FilesNode) or not self._trained.settings:
            return corpus
        codec = self._codec.for_pair(corpus.pair or self._schema.pair)
        paths = TokenizerSpec.of(corpus.tokenizer).paths
        if corpus.tokenizer is None or not all(map(Path.exists, paths)):
            if self.codec is None and corpus.tokenizer is None:
                return corpus
            # `preprocess` must not run twice.
            tokenizer = codec.input(preprocess=not corpus.preprocess)
        elif self._is_edited(corpus, recipe, codec):
            logger.info("%s is read with the checkpoint's tokenizer", corpus.context)
            tokenizer = codec.input(preprocess=False)
        else:
            return corpus
        return dataclasses.replace(corpus, tokenizer=tokenizer)

    def _is_edited(self, corpus: FilesNode, recipe: Recipe, codec: TextCodec) -> bool:
        """Say whether the recipe now trains with a tokenizer that the model lacks."""
        training = (node for root in recipe.training_roots for node in root.walk())
        named = [recipe.tokenizer, *(getattr(n, "tokenizer", None) for n in training)]
        if corpus.tokenizer == "space" or corpus.tokenizer not in named:
            return False
        reader = self._recipe or RecipeInput(recipe, self._schema)
        own = reader.setting(corpus.tokenizer)
        return own is not None and any(
            own.spec.side(field)
            not in [w.spec for w in codec.trained.ways(codec.pair, field)]
            for field in ("source", "target")
        )


def _encode_by_flag(codec: TextCodec, flag: Any, line: str) -> str:
    """Encode a line with ``--bpe``, which knows nothing of tags or ``preprocess``."""
    has_steps = any(way.setting.preprocess for way in codec.ways("source"))
    if has_steps or set(line.split()) & set(codec.trained.tags):
        raise ValueError(
            "--bpe cannot be honoured, as it would skip this model's `preprocess` or "
            "cut its tags. Remove it: the checkpoint holds its tokenizer"
        )
    return str(flag.encode(line))
