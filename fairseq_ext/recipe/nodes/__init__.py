"""A recipe as checked nodes. Parsing one reads no data and runs no code."""

from fairseq_ext.recipe.nodes.tree import (
    SPLIT_KINDS,
    Function,
    Node,
    Pair,
    Recipe,
    Step,
    language_tag,
    split_kind,
)

__all__ = [
    "SPLIT_KINDS",
    "Function",
    "Node",
    "Pair",
    "Recipe",
    "Step",
    "language_tag",
    "split_kind",
]
