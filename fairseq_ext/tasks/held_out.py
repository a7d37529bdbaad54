"""Noticing on a resume that the held-out rows are no longer the same."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from fairseq_ext.core.lengths import evenly, longest
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.concat import ConcatDataset
from fairseq_ext.datasets.subset import stretch_of
from fairseq_ext.recipe.building.builder import RecipeBuilder
from fairseq_ext.recipe.building.columns import tests_of
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.nodes import FilesNode, Filter, Node, StoredNode
from fairseq_ext.recipe.nodes.kinds import FolderNode
from fairseq_ext.resume.saved import SavedHeldOut, SavedSlice
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest
from fairseq_ext.tasks import run
from fairseq_ext.tasks.splits import Splits

logger = logging.getLogger(__name__)

#: A larger split is compared by evenly spaced rows. Audio meets the second limit.
_MOST_ROWS, _MOST_LENGTH = 1 << 14, 1 << 22


class HeldOutCheck:
    """Compares a run's held-out rows with those of the checkpoint that it resumes."""

    def __init__(self, splits: Splits) -> None:
        self._splits, self._settings = splits, splits.settings
        self._saved: SavedHeldOut = {"scored": None, "slices": {}}

    def state(self) -> SavedHeldOut:
        return {
            "scored": self._scored or self._saved["scored"],
            "slices": {name: part.saved for name, part in self._slices.items()},
        }

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        """Take the best score out of a checkpoint, if it was a score on other rows."""
        get, extra = self._settings.get, checkpoint.get("extra_state", {})
        resets = any(
            get("checkpoint", flag)
            for flag in ("finetune_from_model", "reset_optimizer")
        )
        if resets and not run.resumed_path(self._settings.cfg):
            return  # This is a new run, which takes only the model.
        position = (extra.get("train_iterator") or {}).get("fairseq_ext", {})
        self._saved = position.get("held_out", self._saved)
        before = self._saved["scored"]
        if "best" in extra and before and self._scored not in (None, before):
            logger.warning(
                "the validation split %r has changed, so the best score so far, %s, is "
                "forgotten. The next validation replaces checkpoint_best",
                *(self._scored_split, extra.pop("best")),
            )

    def check_slices(self) -> None:
        """Raise if a held-out slice has moved onto rows that have been trained on."""
        recipe = self._settings.recipe
        for name, part in self._slices.items():
            before = self._saved["slices"].get(name)
            if before and recipe and "leaks" not in recipe.allowed:
                part.check(before)

    @property
    def _scored_split(self) -> str:
        """fairseq chooses ``checkpoint_best`` by the first split alone."""
        return str(self._settings.get("dataset", "valid_subset", "valid")).split(",")[0]

    @cached_property
    def _scored(self) -> str | None:
        rows = self._splits.schema.task.datasets.get(self._scored_split)
        if not isinstance(rows, DatasetView) or not rows:
            return None
        if rows.traits.rows_vary or not rows.supports_fetch_outside_dataloader:
            return rows.checksum(1)
        picked = evenly(len(rows), _MOST_ROWS)
        step = 1 + int(longest(rows.lengths(picked, 1)).sum()) // _MOST_LENGTH
        # Decoded audio may differ in its last bit between machines.
        floats = not self._splits.schema.units_per_second
        return f"{len(rows)}:{_digest(rows, picked[::step], floats=floats)}"

    @cached_property
    def _slices(self) -> dict[str, _SharedSlice]:
        """The held-out slices that go by position, of files that training reads too."""
        splits, recipe = self._splits, self._settings.recipe
        train = self._settings.get("dataset", "train_subset", "train")
        if recipe is None or train not in recipe.splits:
            return {}
        trained, found = cache(partial(self._files, recipe.splits[train], train)), {}
        for split in recipe.splits.keys() - {train}:
            root = splits.node_of(split)
            for node in root.walk() if root else ():
                keys = node.slice.set_keys() if node.slice else {}
                if keys and "by" not in keys and trained() & self._files(node, split):
                    bare = dataclasses.replace(node, slice=None, filter=Filter())
                    if isinstance(bare, StoredNode) and bare.columns:
                        own = tests_of(bare, in_columns=False) or None
                        bare = dataclasses.replace(bare, columns=None, conditions=own)
                    corpora = RecipeBuilder(splits.schema).corpora(split, bare)
                    whole = ConcatDataset([corpus.rows for corpus in corpora])
                    found[f"{split}/{node.name}"] = _SharedSlice(node, keys, whole)
        return dict(sorted(found.items()))

    def _files(self, root: Node, split: str) -> set[str]:
        """Return a name for each set of rows that a node's corpora are read from."""
        schema, found = self._splits.schema, set()
        reader = TextReader(type(schema), schema.pair, split)
        for node in root.corpora():
            if isinstance(node, FolderNode):
                found.add(f"{node.folder} {node.split or reader.split_kind}")
            elif isinstance(node, FilesNode):
                where = tests_of(node, in_columns=False)
                # A test split's files need not exist yet.
                with contextlib.suppress(FileNotFoundError):
                    for _, files in reader.by_files(node):
                        found |= {f"{file.resolve()} {where}" for file in files}
        return found


@dataclasses.dataclass
class _SharedSlice:
    node: Node
    keys: dict[str, Any]
    #: The rows that the slice is taken from.
    whole: DatasetView

    def _picked(self, rows: int) -> np.ndarray:
        """Return the rows that the slice picks out of so many."""
        part = stretch_of(rows, **self.keys)
        return part.take_all()

    @cached_property
    def saved(self) -> SavedSlice:
        rows, picked = len(self.whole), self._picked(len(self.whole))
        return {
            "keys": str(sorted(self.keys.items())),
            "rows": rows,
            "last_row": _digest(self.whole, np.array([rows - 1])),
            "ends": _digest(self.whole, np.concatenate([picked[:1], picked[-1:]])),
        }

    def check(self, before: SavedSlice) -> None:
        now, had = self.saved, before["rows"]
        if now["keys"] != before["keys"] or now["rows"] == had:
            return
        picked, last = self._picked(now["rows"]), np.array([had - 1])
        if now["rows"] > had and _digest(self.whole, last) == before["last_row"]:
            # The new rows come last, so the old ones have kept their numbers.
            moved = len(np.setdiff1d(picked[picked < had], self._picked(had)))
            if moved:
                raise self._leak(had, f"{moved:,} of its {len(picked):,} rows were not")
        elif now["ends"] != before["ends"] or self.keys.get("shuffle"):
            raise self._leak(had, "some of its rows may not have been")

    def _leak(self, had: int, rows: str) -> ValueError:
        return ValueError(
            f"{self.node.context} is a slice of files that training reads too. They "
            f"had {had:,} rows and now have {len(self.whole):,}, so {rows} held out "
            "until now, and its scores would be too good. To go on, put the files "
            "back as they were, and add the new data as a corpus of its own. In a "
            "new run, use `slice: {by: content}`, which keeps each row on its side. "
            "`allow: [leaks]` overrules this check"
        )


def _digest(view: DatasetView, rows: np.ndarray, *, floats: bool = False) -> str:
    """Return a hash of what some rows hold, wherever they stand."""
    with seeded(0):
        samples = list(view.fetch(rows, 1))
    return digest(
        ({**own, "id": None} if isinstance(own, dict) else own for own in samples),
        floats=floats,
    )
