"""Working out from a recipe what its training does to raw text."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.building.tokenizing import first_lines
from fairseq_ext.recipe.nodes import FilesNode, Node, PythonNode, Recipe, RecordsNode
from fairseq_ext.recipe.nodes.maps import (
    AppendStep,
    MapStep,
    PrependStep,
    SwapStep,
    swaps_sides,
)
from fairseq_ext.recipe.nodes.tokenizer_keys import TokenizerSetting
from fairseq_ext.tasks.checkpoint import stored_text
from fairseq_ext.tasks.checkpoint.frames import EOS, Frame
from fairseq_ext.tasks.checkpoint.trained_input import (
    CorpusInput,
    TextSetting,
    TrainedInput,
)
from fairseq_ext.tokenizers import TokenizerSpec, schemes

logger = logging.getLogger(__name__)

#: What reading a tokenizer raises, for a missing file or library, or a damaged file.
_UNREADABLE = (OSError, ImportError, ValueError)


class RecipeInput:
    """Reads the tokenizers of a recipe, each once. No function is imported."""

    def __init__(self, recipe: Recipe, schema: Schema) -> None:
        self._recipe, self._schema = recipe, schema
        self._packed: dict[str, stored_text.Packed] = {}
        self._settings: dict[str, TextSetting] = {}

    def trained_input(self, has_earlier_tokenizer: bool = False) -> TrainedInput:
        """Describe the training corpora.

        Args:
            has_earlier_tokenizer: Whether the checkpoint that training loads has one.
        """
        recipe = self._recipe
        off = {node for root in recipe.training_roots for node in root.switched_off()}
        mapped = [
            (node, steps)
            for root in recipe.training_roots
            for _, node, steps in root.mapped_corpora()
            if node not in off
        ]
        named = [recipe.tokenizer, *(self.tokenizer_of(node) for node, _ in mapped)]
        has_tokenizer = has_earlier_tokenizer or any(map(_is_named, named))
        corpora = [self._corpus(node, steps, has_tokenizer) for node, steps in mapped]
        # The tokenizer at the top stands for that of languages with no raw text.
        raw = {own.pair and own.pair[0] for own in corpora if own.setting}
        corpora = [
            own
            if (own.pair and own.pair[0]) in raw or not _is_named(recipe.tokenizer)
            else own._replace(setting=self.setting(recipe.tokenizer))
            for own in corpora or [CorpusInput(None, None)]
        ]
        return TrainedInput(list(dict.fromkeys(corpora)), recipe.tags())

    def tokenizer_of(self, node: Node) -> TokenizerSetting | None:
        """Return a corpus's tokenizer, or else that of fairseq's flags."""
        if not isinstance(node, FilesNode | PythonNode):
            return None
        flags = self._schema.tokenizers.flags
        if node.tokenizer is None and flags and not flags.refused:
            try:
                return flags.setting
            except _UNREADABLE as error:  # Text that is tokenised needs no files.
                logger.info("%s cannot be read: %s", flags.names, error)
        return node.tokenizer

    def setting(
        self,
        tokenizer: TokenizerSetting | None,
        preprocess: Sequence[object] = (),
        is_exact: bool = False,
        language: str | None = None,
    ) -> TextSetting | None:
        """Return a setting in packed form; None if all it has is a missing file."""
        name = repr(tokenizer)
        if name not in self._packed:
            self._packed[name] = _packed(tokenizer)
        if self._packed[name] is None and not preprocess:
            return None
        key = repr((tokenizer, preprocess, is_exact, language))
        if key not in self._settings:
            steps = stored_text.pack(list(preprocess))
            packed = self._packed[name]
            self._settings[key] = TextSetting(packed, steps, is_exact, language)
        return self._settings[key]

    def _corpus(
        self, node: Node, steps: Sequence[MapStep], has_tokenizer: bool
    ) -> CorpusInput:
        pair, tokenizer = node.pair or self._schema.pair, self.tokenizer_of(node)
        if pair and swaps_sides(steps):
            pair = pair[1], pair[0]
        preprocess = node.preprocess if isinstance(node, FilesNode) else ()
        is_raw = _is_named(tokenizer) or (
            isinstance(node, FilesNode)
            and not (has_tokenizer and self._is_tokenized(node))
        )
        is_exact = isinstance(node, RecordsNode)
        language = node.language if preprocess else None
        setting = (
            self.setting(tokenizer, preprocess, is_exact, language) if is_raw else None
        )
        return CorpusInput(pair, setting, _frame(steps) if pair else Frame())

    def _is_tokenized(self, node: FilesNode) -> bool:
        """Say whether text that is split on spaces bears the marks of a tokenizer."""
        reader = TextReader(type(self._schema), self._schema.pair, "train")
        try:
            samples = list(map(first_lines, reader.read(node).fields.values()))
        except _UNREADABLE:  # Loading the split reports it, and decoding needs no data.
            return False
        marks = (*schemes.SUBWORDS, schemes.MOSES)
        return any(scheme.is_in(lines) for scheme in marks for lines in samples)


def _is_named(tokenizer: TokenizerSetting | None) -> bool:
    return tokenizer not in (None, "space")


def _packed(tokenizer: TokenizerSetting | None) -> stored_text.Packed:
    try:
        # Building it shows which of a folder's files it reads.
        files = TokenizerSpec.of(tokenizer).build(lambda _: str.split).files
        return stored_text.pack(tokenizer or "space", files)
    except _UNREADABLE as error:  # Binarized data trains without its tokenizer.
        logger.info("a tokenizer of the recipe cannot be read: %s", error)
        return None


def _frame(steps: Sequence[MapStep]) -> Frame:
    """Return the tags that some maps leave around the source."""
    frames = {"source": Frame(), "target": Frame()}
    for step in steps:
        if isinstance(step, SwapStep):
            frames = {"source": frames["target"], "target": frames["source"]}
        if not isinstance(step, (PrependStep, AppendStep)):
            continue
        for field in frames.keys() & (step.field or ["source"]):
            before, after = frames[field]
            if isinstance(step, PrependStep):
                before = (*step.token, *before)
            elif step.after_eos or after[-1] != EOS:
                after = (*after, *step.token)
            else:
                after = (*after[:-1], *step.token, EOS)
            frames[field] = Frame(before, after)
    return frames["source"]
