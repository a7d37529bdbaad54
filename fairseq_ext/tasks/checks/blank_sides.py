"""Finding pairs that have words on one side only, as ``translate`` may leave them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from fairseq_ext.core.errors import printable
from fairseq_ext.core.lengths import evenly
from fairseq_ext.recipe.building.schema import RecipeCorpus

logger = logging.getLogger(__name__)

_MEASURED_ROWS = 5000
_MOST_BLANK = 0.01


def blank_sides(corpora: Sequence[RecipeCorpus]) -> Iterator[str]:
    """Describe each corpus that has many such pairs, and log those that have a few."""
    for corpus in corpora:
        # A user's map may well be there to fill in a side.
        if corpus.original is None or corpus.has_python_map:
            continue
        unmapped = corpus.rows.rebuilt(keeps=lambda step: False)
        rows = evenly(len(unmapped), _MEASURED_ROWS)
        lengths = unmapped.max_lengths(rows)
        # A blank line has the one token </s>.
        is_found = (lengths["source"] <= 1) != (lengths["target"] <= 1)
        if not is_found.any():
            continue
        share, first = is_found.mean(), int(rows[np.argmax(is_found)])
        text = (
            f"corpus {corpus.node.name!r}: {share:.2%} of its pairs have one side "
            f"blank, as in {unmapped.locate(first, 1)}"
        )
        if share > _MOST_BLANK:
            yield f"{text}. Give that corpus `filter: {{min_length: 2}}`"
        else:
            logger.info("%s", printable(text))
