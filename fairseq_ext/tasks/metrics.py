"""``--corpus-metrics``: adds sums by corpus to the logging output of each step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fairseq_ext.metrics import losses
from fairseq_ext.metrics.row_losses import listener_of
from fairseq_ext.tasks.settings import Settings
from fairseq_ext.tasks.splits import corpus_names, has_one_corpus_batches

#: The stock task's ``train_step`` or ``valid_step``, with its arguments bound. It
#: returns the loss, the sample size and the logging output.
Step = Callable[[], tuple[Any, Any, dict[str, Any]]]


class Metrics:
    """Runs a task's steps, and logs their results by corpus if that was asked for.

    Args:
        datasets: Returns the splits that are loaded, by name.
    """

    def __init__(
        self, settings: Settings, datasets: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._settings, self._datasets = settings, datasets
        self._is_training = False
        #: The dataset that an iterator was last made for. fairseq does not tell
        #: ``valid_step`` its split, but makes that split's iterator just before.
        self.iterated: Any = None

    def check_criterion(self, criterion: Any) -> None:
        """Raise before training if the criterion cannot give losses by corpus."""
        if self._settings.corpus_metrics:
            for dataset in self._datasets().values():
                self._check(criterion, dataset)

    def train_step(
        self, step: Step, sample: Any, criterion: Any, *, is_dummy: bool
    ) -> Any:
        self._is_training = True
        if is_dummy:
            return self._dummy_step(step)
        return self._counted(step, sample, criterion)

    def valid_step(self, step: Step, sample: Any, criterion: Any) -> Any:
        self._is_training = False
        return self._counted(step, sample, criterion)

    def reduce(self, logging_outputs: list[dict[str, Any]]) -> None:
        if any(losses.LOSSES in log for log in logging_outputs):
            names = corpus_names(self._current)
            losses.log_metrics(logging_outputs, names, self._is_training)

    @property
    def _current(self) -> Any:
        """The dataset that the latest step's batch came from."""
        if not self._is_training:
            return self.iterated
        split = self._settings.get("dataset", "train_subset", "train")
        return self._datasets().get(split)

    def _mixes_corpora(self, dataset: Any) -> bool:
        is_apart = has_one_corpus_batches(dataset, self._settings)
        return len(corpus_names(dataset)) > 1 and not is_apart

    def _check(self, criterion: Any, dataset: Any) -> None:
        if self._mixes_corpora(dataset) and listener_of(criterion) is None:
            raise ValueError(
                f"--corpus-metrics cannot tell the rows of a batch apart under "
                f"{type(criterion).__name__}. Add --one-corpus-batches"
            )

    def _counted(self, step: Step, sample: Any, criterion: Any) -> Any:
        if not self._settings.corpus_metrics:
            return step()
        dataset, criterion = self._current, getattr(criterion, "module", criterion)
        self._check(criterion, dataset)
        corpora, is_mixed = len(corpus_names(dataset)), self._mixes_corpora(dataset)
        return losses.counted(step, sample, criterion, corpora, is_mixed=is_mixed)

    def _dummy_step(self, step: Step) -> Any:
        """Run the dummy batch that fairseq gives a rank whose own batch is empty.

        It has no gradient, so its counts are zeroed. It is another batch after a
        resume, so it must not advance the generator that dropout draws from.
        """
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus):
            loss, size, log = step()
        counts = {
            key: value * 0
            for key, value in log.items()
            if isinstance(value, int | float | torch.Tensor)
        }
        if self._settings.corpus_metrics:  # All ranks must send the same keys.
            corpora = len(corpus_names(self._current))
            counts[losses.LOSSES] = torch.zeros(corpora, 2, device=loss.device)
        return loss, size * 0, {**log, **counts}
