"""Finding the corpus that ``--corpus`` names, and the nodes that decide its rows."""

from __future__ import annotations

from dataclasses import replace

from fairseq_ext.recipe.nodes import Node, Pair, Recipe, StoredNode
from fairseq_ext.recipe.nodes.yaml_reader import suggestion


def find_corpus(
    recipe: Recipe, name: str, split: str | None, pair: Pair | None
) -> tuple[str, str]:
    """Return a corpus's split and its name there.

    Args:
        name: As in ``german/news``, or with its split, ``valid/german/news``.
        split: The only split to look in, if one was chosen.
        pair: Chooses among the directions of a node that has ``pairs``.
    """
    roots = {own: root for own, root in recipe.splits.items() if split in (None, own)}
    if not roots:
        advice = suggestion(str(split), recipe.splits)
        raise ValueError(f"{recipe.path} has no split {split!r}. {advice}")
    found = {
        own: node
        for own, root in roots.items()
        for node in root.walk()
        if name in (node.name, f"{own}/{node.name}")
    }
    if not found:
        names = [node.name for root in roots.values() for node in root.corpora()]
        raise ValueError(
            f"{recipe.path} has no corpus {name!r}. {suggestion(name, names)}"
        )
    if len(found) > 1 and "train" not in found:
        choices = " or ".join(f"{own}/{name}" for own in found)
        raise ValueError(f"several splits have a corpus {name!r}. Write {choices}")
    split = "train" if "train" in found else next(iter(found))
    return split, _one_corpus(found[split], pair).name


def _one_corpus(node: Node, pair: Pair | None) -> Node:
    corpora = node.corpora()
    directions = {
        own: c for own, c in node.children.items() if c.pair and own == "-".join(c.pair)
    }
    if pair and len(directions) == len(corpora) and "-".join(pair) in directions:
        corpora = [directions["-".join(pair)]]
    if len(corpora) > 1:
        names = ", ".join(corpus.name for corpus in corpora)
        raise ValueError(f"{node.context} is a mix. Give --corpus one of {names}")
    if not isinstance(corpora[0], StoredNode):
        raise ValueError(
            f"{corpora[0].context} is `{corpora[0].kind}`, so it has no files whose "
            "lines the output could follow"
        )
    return corpora[0]


def deciding_nodes(node: Node, name: str, *, needs_earlier: bool = False) -> Node:
    """Return a tree without the corpora that cannot change which rows one keeps.

    They need not be read, and their files may not have been written yet.
    """
    if not node.children or (node.slice and node.slice.by is None):
        return node  # A mix's corpora are sliced as if laid end to end.
    needs_earlier |= bool(node.filter.unique)  # Of equal rows, the first is kept.
    children = {}
    for key, child in node.children.items():
        if any(corpus.name == name for corpus in child.corpora()):
            children[key] = deciding_nodes(child, name, needs_earlier=needs_earlier)
            break
        if needs_earlier:
            children[key] = child
    return replace(node, children=children)
