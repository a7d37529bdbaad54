"""What a task does at each step, and what steering needs to know of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from fairseq_ext.core.errors import errors_from
from fairseq_ext.datasets.foreign.adapter import as_view
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.steering.adapting import Target
from fairseq_ext.epochs.steering.iterator import Helm
from fairseq_ext.metrics import losses
from fairseq_ext.metrics.row_losses import listener_of
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checkpoint.card import Handover


def _names_of(dataset: Any) -> list[str]:
    """Return the names of a split's corpora, as whoever mixed them wrote them."""
    names = dataset.corpus_names if isinstance(dataset, DatasetView) else ["data"]
    own: Any = getattr(dataset, "stock", None)
    return list(own.corpus_names if getattr(own, "mixed", None) else names)


class Watching(Handover):
    """The part of :class:`~.mixin.RecipeTask` that the trainer calls at each step."""

    _ext_trainer: Callable[[], Any] = staticmethod(lambda: None)
    #: The dataset that an iterator was last made for: fairseq validates on it next.
    _ext_iterated: Any = None
    _ext_is_training = False

    def ext_meet_trainer(self, trainer: Any) -> None:
        self._ext_trainer = weakref.ref(trainer)
        if self._ext_wants_metrics:
            for dataset in self.datasets.values():
                self._ext_check_criterion(trainer.get_criterion(), dataset)

    @cached_property
    def _ext_helm(self) -> Helm:
        return Helm(self._ext_target, lambda: self._ext_trainer())

    def _ext_target(self, toward: str) -> Target:
        split, _, corpus = toward.partition("/")
        nodes = self.ext_recipe.walk() if self.ext_recipe else ()
        lines = (
            f"{node.lines['adapt']}: "
            for node in nodes
            if node.options.get("adapt", {}).get("toward") == toward
        )
        with errors_from(f"{next(lines, '')}adapt cannot steer toward {split!r}"):
            if self.datasets.get(split) is None:
                self.load_dataset(split, combine=False, epoch=1)
            dataset = self.datasets.get(split)
            if dataset is None:
                raise ValueError("there is no such split")
            return Target.of(as_view(dataset), _names_of(dataset), corpus)

    @property
    def _ext_wants_metrics(self) -> bool:
        return bool(getattr(self.ext_options, "corpus_metrics", False))

    def _ext_keeps_apart(self, dataset: Any) -> bool:
        """Say whether each batch of a dataset is of one corpus."""
        is_asked = getattr(self.ext_options, "one_corpus_batches", False)
        return isinstance(dataset, DatasetView) and bool(
            (is_asked and dataset.mixed) or dataset.traits.one_corpus
        )

    def _ext_check_criterion(self, criterion: Any, dataset: Any) -> None:
        is_mixed = len(_names_of(dataset)) > 1 and not self._ext_keeps_apart(dataset)
        if is_mixed and listener_of(criterion) is None:
            raise ValueError(
                f"--corpus-metrics cannot tell the rows of a batch apart under "
                f"{type(criterion).__name__}. Add --one-corpus-batches"
            )

    @property
    def _ext_watched(self) -> Any:
        split = run.setting(self.ext_options, "dataset", "train_subset", "train")
        return self.datasets.get(split) if self._ext_is_training else self._ext_iterated

    def _ext_counted(self, step: Callable[[], Any], sample: Any, criterion: Any) -> Any:
        if not self._ext_wants_metrics:
            return step()
        dataset, criterion = self._ext_watched, getattr(criterion, "module", criterion)
        corpora = len(_names_of(dataset))
        self._ext_check_criterion(criterion, dataset)
        is_mixed = corpora > 1 and not self._ext_keeps_apart(dataset)
        return losses.counted(step, sample, criterion, corpora, is_mixed=is_mixed)

    def train_step(
        self, sample: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = partial(super().train_step, sample, model, criterion, *args, **kwargs)  # type: ignore[misc]
        self._ext_is_training = True
        if not kwargs.get("ignore_grad"):
            return self._ext_counted(step, sample, criterion)
        # This is the stand-in of an empty batch. It has no gradient, so it counts for
        # nothing. It differs after a resume, so it must not move the dropout's noise.
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus):
            loss, size, log = step()
        counts = {
            k: v * 0
            for k, v in log.items()
            if isinstance(v, int | float | torch.Tensor)
        }
        if self._ext_wants_metrics:  # All ranks must send the same keys.
            corpora = len(_names_of(self._ext_watched))
            counts[losses.LOSSES] = torch.zeros(corpora, 2, device=loss.device)
        return loss, size * 0, {**log, **counts}

    def valid_step(
        self, sample: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = partial(super().valid_step, sample, model, criterion, *args, **kwargs)  # type: ignore[misc]
        self._ext_is_training = False
        return self._ext_counted(step, sample, criterion)

    def reduce_metrics(self, logging_outputs: Any, *args: Any, **kwargs: Any) -> None:
        super().reduce_metrics(logging_outputs, *args, **kwargs)  # type: ignore[misc]
        if any(losses.LOSSES in log for log in logging_outputs):
            names = _names_of(self._ext_watched)
            losses.log_metrics(logging_outputs, names, self._ext_is_training)
