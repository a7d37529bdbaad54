"""Finding the symbols that a recipe's data uses."""

from __future__ import annotations

from typing import Any

import numpy as np

from fairseq_ext.collators.columns import has_field
from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.samples.rows import as_rows, token_column

_ROWS_AT_ONCE = 1 << 14


def check_trimmable(recipe: Recipe) -> None:
    """Raise unless every corpus can be read with any dictionary, and read in full."""
    for node in (node for node in recipe.walk() if not node.children):
        fault = None
        if node.kind == "binarized" and not node.options.get("remap"):
            fault = (
                "--trim changes the ids that it was binarized with. Add `remap: true`"
            )
        elif node.kind not in ("text", "records", "binarized"):
            fault = f"--trim cannot renumber `{node.kind}`. Give its text instead"
        elif node.options.get("sampling"):
            fault = "--trim cannot tell which pieces `sampling` will draw. Remove one"
        if fault:
            raise ValueError(f"{node.context}: {fault}")


def used_symbols(task: Any) -> dict[str, np.ndarray]:
    """Return, for each field, which ids occur in any split, before or after maps."""
    schema = task.ext_schema
    used = {f: np.zeros(len(schema.dictionary(f)), bool) for f in schema.fields}
    for split, root in task.ext_recipe.splits.items():
        corpora = task.ext_unmapped_corpora(split)
        if any(step.name == "python" for node in root.walk() for step in node.steps):
            corpora += task.ext_builder(split).corpora(root)
        for rows in {corpus.rows for corpus in corpora}:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                indices = np.arange(start, min(start + _ROWS_AT_ONCE, len(rows)))
                table = as_rows(rows.fetch(indices, 1))
                for field in (field for field in used if has_field(table, field)):
                    used[field][token_column(table, field).flat()] = True
    return used
