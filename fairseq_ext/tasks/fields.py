"""The schema of a user's task that names its ``fields`` or gives a ``collator``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fairseq_ext.collators.base import JointCollator
from fairseq_ext.collators.columns import ids_of, long_tensor
from fairseq_ext.core.lengths import counted
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.samples.joint import Cuts, Padded
from fairseq_ext.samples.padding import Collator
from fairseq_ext.samples.rows import Rows, Samples, as_rows, token_column
from fairseq_ext.tasks.schema import TaskSchema

#: From a task to its function from samples to a batch.
CollatorFactory = Callable[[Any], Collator]
#: Samples and batches use these names for other things.
_RESERVED = ("id", "corpus", "label", "nsentences", "ntokens")


class _Numbered(Transform):
    """Gives samples the ``id`` that fairseq's collaters read. Mixes renumber it."""

    changes_lengths = False

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        table = as_rows(samples)
        return samples if "id" in table.columns else table.replace("id", rows)


class FieldsSchema(TaskSchema):
    is_foreign = True
    make_collator: CollatorFactory | None = None

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        return corpus.rows if corpus.is_finished else corpus.rows.map(_Numbered())

    def collator(self, split: str) -> Collator:
        factory = type(self).make_collator
        if factory is None:
            return PaddingCollator({f: self.dictionary(f).pad() for f in self.fields})
        made = factory(self.task)
        if not callable(made):
            raise TypeError(
                "`collator` must take the task and return a function from samples to "
                f"a batch, as in `lambda task: my_collate`, but it returned {made!r}"
            )
        return made


def schema_attributes(
    fields: str | Sequence[str], collator: CollatorFactory | None
) -> dict[str, Any]:
    """Check the arguments of ``register_recipe_task``; return a subclass's members."""
    names = (fields,) if isinstance(fields, str) else tuple(fields)
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"a field needs a name such as `question`, not {name!r}")
        if name in _RESERVED:
            raise ValueError(
                f"a field of text cannot be called `{name}`, as batches use that name. "
                "Choose another; a recipe's `fields` can still fill it from any column"
            )
        if names.count(name) > 1:
            raise ValueError(f"`fields` has `{name}` twice")
    if collator is not None and not callable(collator):
        raise TypeError(f"`collator` must be a function of the task, not {collator!r}")
    kinds = TaskSchema.kinds
    if names:
        kinds = ("records", *kinds) if len(names) > 2 else ("text", "records", *kinds)
    return {
        "fields": names,
        "kinds": kinds,
        "make_collator": collator,
        # Only the user's own function can know the samples of their `load_dataset`.
        "collates_stock_rows": collator is not None,
    }


class PaddingCollator(JointCollator):
    """Pads each field on the right, and adds ``id``, ``nsentences`` and ``ntokens``.

    Args:
        pads: The padding id of each field.
    """

    def __init__(self, pads: Mapping[str, int]) -> None:
        self._pads = dict(pads)

    @property
    def layout(self) -> dict[str, Any]:
        return {"collator": "fields", "pads": self._pads}

    def joint(self, rows: Rows, cuts: Cuts) -> dict[str, Any]:
        columns = {f: token_column(rows, f) for f in self._pads if f in rows.columns}
        lengths = {field: tokens.lengths for field, tokens in columns.items()}
        return {
            "id": long_tensor(ids_of(rows)),
            "nsentences": cuts.sizes,
            "ntokens": cuts.sums(counted(lengths)),
            **{f: Padded.of(t, cuts, self._pads[f]) for f, t in columns.items()},
        }
