"""Finding the symbols that a recipe's data uses, for ``--trim``."""

from __future__ import annotations

import numpy as np

from fairseq_ext.collators.columns import has_field
from fairseq_ext.core.lengths import blocks
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.nodes import BinarizedNode, FilesNode, Recipe
from fairseq_ext.recipe.nodes.maps import PythonStep
from fairseq_ext.samples.rows import as_rows, token_column
from fairseq_ext.tasks.mixin import RecipeTask

_ROWS_AT_ONCE = 1 << 14


def check_trimmable(recipe: Recipe) -> None:
    """Raise unless each corpus's symbols can all be found, and given new ids."""
    for node in recipe.corpora():
        fault = None
        if isinstance(node, BinarizedNode) and not node.remap:
            fault = (
                "--trim changes the ids that it was binarized with. Add `remap: true`"
            )
        elif not isinstance(node, (FilesNode, BinarizedNode)):
            fault = f"--trim cannot renumber `{node.kind}`. Give its text instead"
        elif isinstance(node, FilesNode) and node.sampling:
            fault = "--trim cannot tell which pieces `sampling` will draw. Remove one"
        if fault:
            raise ValueError(f"{node.context}: {fault}")


def used_symbols(task: RecipeTask, recipe: Recipe) -> dict[str, np.ndarray]:
    """Return, for each field, which ids occur in any split, before or after maps."""
    schema = task.ext_schema
    fields = (field for node in recipe.corpora() for field in schema.fields_of(node))
    used = {f: np.zeros(len(schema.dictionary(f)), bool) for f in set(fields)}
    for split, root in recipe.splits.items():
        corpora = task.ext_splits.corpora(split, maps=False)
        if any(isinstance(s, PythonStep) for node in root.walk() for s in node.steps):
            corpora += task.ext_splits.corpora(split)
        # Epochs take turns through the variants of augmented text.
        epochs = {c.rows: c.node.variants if c.node.augment else 1 for c in corpora}
        for rows, count in epochs.items():
            for epoch in range(1, count + 1):
                _mark_symbols(rows, epoch, used)
    return used


def _mark_symbols(rows: DatasetView, epoch: int, used: dict[str, np.ndarray]) -> None:
    for indices in blocks(0, len(rows), _ROWS_AT_ONCE):
        table = as_rows(rows.fetch(indices, epoch))
        for field, is_used in used.items():
            if has_field(table, field):
                is_used[token_column(table, field).flat()] = True
