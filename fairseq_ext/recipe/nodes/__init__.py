"""A recipe as checked nodes. Parsing one reads no data and runs no code."""

from fairseq_ext.recipe.nodes.kinds import (
    BinarizedNode,
    Columns,
    FilesNode,
    FolderNode,
    MixNode,
    Node,
    PythonNode,
    RecordsNode,
    StoredNode,
    SyntheticNode,
    TaskNode,
    TextNode,
)
from fairseq_ext.recipe.nodes.selection import Filter, Slice
from fairseq_ext.recipe.nodes.tree import SPLIT_KINDS, Recipe, language_tag, split_kind
from fairseq_ext.recipe.nodes.values import Function, Pair

__all__ = [
    "SPLIT_KINDS",
    "BinarizedNode",
    "Columns",
    "FilesNode",
    "Filter",
    "FolderNode",
    "Function",
    "MixNode",
    "Node",
    "Pair",
    "PythonNode",
    "Recipe",
    "RecordsNode",
    "Slice",
    "StoredNode",
    "SyntheticNode",
    "TaskNode",
    "TextNode",
    "language_tag",
    "split_kind",
]
