"""Running the checks on a task's loaded splits, and stopping if one fails."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fairseq_ext.cache.folder import CacheError
from fairseq_ext.core.errors import printable
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.planning.figures import few
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import Recipe, split_kind
from fairseq_ext.tasks.checks.blank_sides import blank_sides
from fairseq_ext.tasks.checks.directions import untagged_directions
from fairseq_ext.tasks.checks.leaks import find_leaks, is_comparable
from fairseq_ext.tasks.splits import Splits
from fairseq_ext.tasks.unknowns import warnings_for

logger = logging.getLogger(__name__)

#: Training leaves a larger corpus out of the search for leaks, which reads every row.
MOST_COMPARED_ROWS = 50_000_000
_MOST_UNKNOWN, _MOST_LEAKED = 1 / 3, 1 / 2


class Fault(NamedTuple):
    #: The name of the check, as ``allow`` takes it.
    check: str
    text: str


def stop_for(faults: Sequence[Fault], recipe: Recipe) -> None:
    """Raise one error that lists all the faults, if there are any."""
    if faults:
        lines = few([printable(f"{fault.check}: {fault.text}") for fault in faults])
        names = dict.fromkeys([*recipe.allowed, *(fault.check for fault in faults)])
        raise ValueError(
            f"{printable(str(recipe.path))} would spoil the run:\n  "
            + "\n  ".join(lines)
            + f"\nIf that is intended, put `allow: [{', '.join(names)}]` at the top of "
            "the recipe"
        )


class Checks:
    """The checks of one training split, and of the loaded splits that validate it.

    Args:
        epoch: The epoch that training begins with.
    """

    def __init__(
        self, splits: Splits, recipe: Recipe, train: str, epoch: int = 1
    ) -> None:
        self._splits, self._schema, self._recipe = splits, splits.schema, recipe
        self._train, self._epoch = train, epoch
        loaded = self._schema.task.datasets
        self._held_out = [
            split
            for split in splits.validation_names
            if split != train and split_kind(split) != "train"
            if isinstance(loaded.get(split), DatasetView)
        ]

    def faults(self, *, of_any_size: bool = False) -> list[Fault]:
        """Return the faults that the recipe does not allow.

        Args:
            of_any_size: Whether to look for leaks in the very large corpora too.
        """
        # These are generators, so a check that is allowed does no work.
        checks = {
            "unknown_words": self._unknown_words(),
            "untagged_directions": self._untagged_directions(),
            "blank_sides": self._blank_sides(),
            "leaks": self._leaks(of_any_size),
        }
        return [
            Fault(check, text)
            for check, texts in checks.items()
            if check not in self._recipe.allowed
            for text in texts
        ]

    def enforce(self) -> None:
        """Raise if training would be spoilt."""
        stop_for(self.faults(), self._recipe)

    def _is_readable(self, rows: DatasetView) -> bool:
        # A resumed stream has yet to be told its place. It was read when the run began.
        is_in_place = self._epoch == 1 or not rows.traits.rows_vary
        return (
            bool(len(rows)) and is_in_place and rows.supports_fetch_outside_dataloader
        )

    def _corpora(self, split: str) -> list[RecipeCorpus]:
        """Return the corpora of a split that some epoch uses."""
        unused = self._unused(split)
        built = self._splits.loaded_corpora(split)
        return [c for c in built if c.node.name not in unused and len(c.rows)]

    def _unused(self, split: str) -> set[str]:
        root = self._splits.root_of(split)
        return {node.name for node in root.switched_off()} if root else set()

    def _unknown_words(self) -> Iterator[str]:
        for split in (self._train, *self._held_out):
            corpora = self._schema.task.datasets[split].corpora
            rates, unused = self._splits.unknown_rates(split), self._unused(split)
            epoch = self._epoch if split == self._train else 1
            for name, corpus in corpora.items():
                if name not in unused and self._is_readable(corpus):
                    found = rates.of(name, corpus, len(corpora), epoch)
                    yield from warnings_for(
                        self._schema, split, name, corpus, found, _MOST_UNKNOWN
                    )

    def _untagged_directions(self) -> Iterator[str]:
        if self._schema.pair:
            corpora = [
                c for c in self._corpora(self._train) if self._is_readable(c.rows)
            ]
            yield from untagged_directions(
                corpora, self._recipe, self._schema, self._epoch
            )

    def _blank_sides(self) -> Iterator[str]:
        if self._schema.pair:
            yield from blank_sides(self._corpora(self._train))

    def _leaks(self, of_any_size: bool) -> Iterator[str]:
        if not self._held_out:
            return
        training = self._compared(self._train, of_any_size)
        held_out = [
            (split, corpus)
            for split in self._held_out
            for corpus in self._compared(split, of_any_size)
        ]
        if not (training and held_out):
            return
        try:
            leaks = find_leaks(training, [c for _, c in held_out], self._schema)
        except CacheError as error:  # A read-only cache may lack only this entry.
            logger.warning("leaks have not been looked for: %s", error)
            return
        for (split, corpus), (leaked, rows) in zip(held_out, leaks, strict=True):
            name = corpus.node.name
            where = split if name == split else f"{split}, corpus {name!r}"
            count = f"{where}: {leaked:,} of its {rows:,} rows occur whole in training"
            if leaked > _MOST_LEAKED * rows:
                yield (
                    f"{count}, so its scores would reward learning by heart. Validate "
                    f"on other rows, or add `filter: {{not_in: {split}}}` to "
                    f"{self._train}"
                )
            elif leaked:
                logger.info("%s", printable(count))

    def _compared(self, split: str, of_any_size: bool) -> list[RecipeCorpus]:
        """Return the corpora in which to look for leaks, and log those left out."""
        compared, too_large, others = [], [], []
        for corpus in self._corpora(split):
            if not is_comparable(corpus, self._schema):
                others.append(corpus.node.name)
            elif len(corpus.rows) > MOST_COMPARED_ROWS and not of_any_size:
                too_large.append(corpus.node.name)
            else:
                compared.append(corpus)
        reasons = {
            f"over {MOST_COMPARED_ROWS:,} rows. `fairseq-ext prepare` and `preview` "
            "check such corpora": too_large,
            "no fixed rows of text to compare": others,
        }
        for reason, names in reasons.items():
            if names:
                logger.info(
                    "%s has not been checked for leaks in %s, with %s",
                    *(split, ", ".join(map(repr, names)), reason),
                )
        return compared
