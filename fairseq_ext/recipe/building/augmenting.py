"""Applying a corpus's ``augment``."""

from __future__ import annotations

from typing import Any

from fairseq_ext.augment import CHANGES, AugmentedDataset
from fairseq_ext.augment.change import Change
from fairseq_ext.core.errors import errors_from
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.recipe.building.reading import CorpusText
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.building.tokenizing import first_lines
from fairseq_ext.recipe.functions import resolve
from fairseq_ext.recipe.nodes import FilesNode, Function, Pair
from fairseq_ext.recipe.nodes.augment import PythonChange
from fairseq_ext.tokenizers import SpaceTokenizer, schemes


def augmented(
    rows: Corpus,
    text: CorpusText,
    node: FilesNode,
    pair: Pair | None,
    schema: Schema,
) -> Corpus:
    """Return a corpus's clean ``rows`` with the changes that its node lists."""
    if not node.augment:
        return rows
    line = node.line_of("augment").rpartition(", ")[2]
    with errors_from(f"`augment` on {line}"):
        if not all(isinstance(change, PythonChange) for change in node.augment):
            _check_is_raw(text, node, schema)
        return AugmentedDataset(
            rows,
            changes_of(node),
            variants=_variants(node, schema),
            seed=schema.inputs.seed,
            languages=languages_by_field(pair),
        ).own_record


def changes_of(node: FilesNode) -> list[Change]:
    changes = []
    for change in node.augment:
        options: dict[str, Any] = {
            name: resolve(value) if isinstance(value, Function) else value
            for name, value in change.set_keys().items()
        }
        changes.append(CHANGES[change.name](**options))
    return changes


def languages_by_field(pair: Pair | None) -> dict[str, str] | None:
    return None if pair is None else {"source": pair[0], "target": pair[1]}


def _check_is_raw(text: CorpusText, node: FilesNode, schema: Schema) -> None:
    """The built-in changes would ruin text that is already in subword pieces."""
    for field, parts in text.fields.items():
        if not isinstance(schema.tokenizers.chosen(node, field), SpaceTokenizer):
            continue
        lines = first_lines(parts)
        for scheme in schemes.SUBWORDS:
            # A corpus of numbers would look like GPT-2's ids.
            if scheme is not schemes.GPT2_IDS and scheme.is_in(lines):
                raise ValueError(
                    f"it changes raw text, but this corpus holds {scheme.name}. Give "
                    "the corpus its raw text and a `tokenizer`"
                )


def _variants(node: FilesNode, schema: Schema) -> int:
    if not schema.is_running_text(node):
        return node.variants
    if node.has("variants") and node.variants > 1:
        raise ValueError(
            "this task packs lines into blocks once, so it can use only one draw. "
            f"Remove `variants` ({node.line_of('variants')})"
        )
    return 1
