"""Planning each split as training would, and gathering the preview's figures."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from fairseq import tasks
from fairseq.utils import resolve_max_positions

from fairseq_ext.cache.folder import CacheError
from fairseq_ext.epochs.iterator import RecipeIterator
from fairseq_ext.preview import plot
from fairseq_ext.preview.figures import EpochFigures, epoch_figures, planned_figures
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import split_kind
from fairseq_ext.tasks.checks.leaks import count_shared
from fairseq_ext.tasks.checks.verdict import Checks
from fairseq_ext.tasks.mixin import RecipeTask

_PLOTTED_EPOCHS = 10


class Survey:
    """The figures of a run's splits.

    Args:
        cfg: fairseq's whole config. It may lack a model.
        epoch: The one epoch to show. By default, each in which the weights change.

    Attributes:
        stages: Training's figures, from each epoch and update that changes the weights.
    """

    def __init__(self, cfg: Any, epoch: int | None = None) -> None:
        task = tasks.setup_task(cfg.task)
        if not isinstance(task, RecipeTask):
            raise ValueError(
                "--task must be one that takes recipes, such as ext_translation"
            )
        self._task, self._cfg, self._train = task, cfg, cfg.dataset.train_subset
        self._model_limit = self._max_positions_of_model()
        dataset = task.load_dataset(self._train, epoch=1, combine=True)
        self._epochs: list[int] = getattr(dataset, "stages", [1])
        self._updates = self._iterator(self._train, epoch or 1).update_stages
        self.stages = [
            self._figures(self._train, first_epoch, update)
            for first_epoch in ([epoch] if epoch else self._epochs)
            for update in self._updates
        ]

    def splits(self) -> dict[str, EpochFigures]:
        """Return the figures of training, and then those of each held-out split."""
        task, first = self._task, self.stages[0]
        training = task.ext_splits.corpora(self._train)
        found = {self._train: {**first, "stages": self.stages}}
        for split in self._load_held_out():
            if split_kind(split) == "test":
                # Training never reads a test split, so a long row in it is no error.
                self._cfg.dataset.skip_invalid_size_inputs_valid_test = True
            leaks = self._count_leaks(training, task.ext_splits.corpora(split))
            found[split] = {**self._figures(split, 1), "rows_in_training": leaks}
        found[self._train]["faults"] = self._faults()
        return found

    def _faults(self) -> list[dict[str, str]]:
        """Return what the checks before training find, in corpora of any size."""
        splits, recipe = self._task.ext_splits, self._task.ext_schema.settings.recipe
        if recipe is None:
            return []
        faults = Checks(splits, recipe, self._train).faults(of_any_size=True)
        return [fault._asdict() for fault in faults]

    def draw(self, path: Path) -> None:
        """Plot the shares over the updates, or else the epochs, and the lengths."""
        limits, stages = self._cfg.optimization, self.stages
        if len(self._updates) > 1:
            unit, last = "update", limits.max_update or self._updates[-1] * 5 // 4 + 1
            first_epoch = stages[: len(self._updates)]
            shares = {s[unit]: s["corpora"] for s in first_epoch if s[unit] < last}
        else:
            unit = "epoch"
            last = limits.max_epoch or max(_PLOTTED_EPOCHS, self._epochs[-1] + 2)
            shares = {
                epoch: planned_figures(self._iterator(self._train, epoch))
                for epoch in self._epochs
                if epoch <= last
            }
        plot.draw_preview(path, shares, last, [s["corpora"] for s in stages], unit)

    def _max_positions_of_model(self) -> Any:
        if self._cfg.model is None:
            return None
        try:
            with torch.device("meta"):  # A model there takes no memory.
                return self._task.build_model(self._cfg.model).max_positions()
        except (RuntimeError, NotImplementedError):
            return self._task.build_model(self._cfg.model).max_positions()

    def _figures(self, split: str, epoch: int, update: int = 0) -> EpochFigures:
        iterator = self._iterator(split, epoch, update)
        shuffle = split == self._train and epoch > self._cfg.dataset.curriculum
        return {**epoch_figures(self._task, iterator, shuffle), "update": update}

    def _iterator(self, split: str, epoch: int, update: int = 0) -> RecipeIterator:
        """Ask for a split's iterator as fairseq's ``trainer.py`` does."""
        task, cfg, data = self._task, self._cfg, self._cfg.dataset
        seed, budget = cfg.common.seed, None
        options = {
            "max_tokens": data.max_tokens_valid,
            "max_sentences": data.batch_size_valid,
            "ignore_invalid_inputs": data.skip_invalid_size_inputs_valid_test,
        }
        if split == self._train:
            seed += epoch if data.update_ordered_indices_seed else 0
            if not any(getattr(task.dataset(split), "budgets", ())):
                budget = data.max_tokens
            options = {
                "max_tokens": data.max_tokens,
                "max_sentences": data.batch_size,
                "ignore_invalid_inputs": True,
                "epoch": epoch,
                "skip_remainder_batch": cfg.optimization.skip_remainder_batch,
                "grouped_shuffling": data.grouped_shuffling,
            }
        limit = resolve_max_positions(task.max_positions(), self._model_limit, budget)
        iterator: RecipeIterator = task.get_batch_iterator(
            task.dataset(split),
            max_positions=limit,
            required_batch_size_multiple=data.required_batch_size_multiple,
            seed=seed,
            num_shards=cfg.distributed_training.distributed_world_size,
            **options,
        )
        iterator.show_stage(update)
        return iterator

    def _load_held_out(self) -> list[str]:
        """Load training's validation splits and the recipe's test splits."""
        task, data = self._task, self._cfg.dataset
        recipe = task.ext_schema.settings.recipe
        names = [] if data.disable_validation else data.valid_subset.split(",")
        if recipe:
            names += [name for name in recipe.splits if split_kind(name) == "test"]
        loaded = []
        for split in dict.fromkeys(names):
            try:
                task.load_dataset(split, combine=bool(data.combine_valid_subsets))
                loaded.append(split)
            except FileNotFoundError as error:
                if split != "valid" or task.ext_splits.node_of(split):
                    raise
                print(
                    f"training will need a validation split: {error}", file=sys.stderr
                )
        return loaded

    def _count_leaks(
        self, training: list[RecipeCorpus], held_out: list[RecipeCorpus]
    ) -> int | None:
        """Return None for a stock loader's finished samples."""
        schema = self._task.ext_schema
        corpora = *training, *held_out
        if any(c.is_finished and not c.pair and c.clips is None for c in corpora):
            return None
        root = self._task.ext_splits.node_of(self._train)
        unused = set(root.switched_off()) if root else set()
        used = [corpus for corpus in training if corpus.node not in unused]
        ignore = root.filter.ignore if root else ()
        try:
            return count_shared(used, held_out, schema, ignore)
        except CacheError as error:  # A read-only cache may lack only the hashes.
            print(f"leaks are not counted: {error}", file=sys.stderr)
            return None
