"""``--corpus-metrics``: connects a task's steps and decoding to scores by corpus."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fairseq_ext.metrics import generation, meters, sums
from fairseq_ext.metrics.criteria import Recorder
from fairseq_ext.metrics.sums import Log, Step
from fairseq_ext.tasks.corpus_languages import CorpusLanguages
from fairseq_ext.tasks.generating import Generation
from fairseq_ext.tasks.splits import Splits, corpus_names, has_one_corpus_batches


class Metrics:
    """Runs a task's steps, and reports their results by corpus if asked to."""

    def __init__(self, splits: Splits) -> None:
        self._splits, self._settings = splits, splits.settings
        self._task = splits.schema.task
        self._is_training = False
        self._iterated: Any = None
        self._languages: dict[str | None, CorpusLanguages] = {}
        #: Follows fairseq-generate through the split that it decodes.
        self.generation: Generation | None = None

    def languages(self, dataset: Any = None) -> CorpusLanguages:
        """Return the languages of a split; by default, of the one being iterated."""
        dataset = self._iterated if dataset is None else dataset
        split = self._splits.name_of(dataset)
        if (
            split not in self._languages
            or self._languages[split].dataset is not dataset
        ):
            self._languages[split] = CorpusLanguages(self._splits, dataset)
        return self._languages[split]

    def note_iterator(self, dataset: Any) -> None:
        """Note the dataset that an iterator is being made for.

        fairseq tells neither ``valid_step`` nor ``inference_step`` its split, but makes
        that split's iterator just before.
        """
        self._iterated = dataset
        if self._settings.get("common_eval", "path"):
            self.generation = Generation(self._splits, self.languages())
            generation.on_next_scorer(self.generation.meet_scorer)

    # Training and validation.

    def check_criterion(self, criterion: Any) -> None:
        """Raise before training if the criterion cannot give losses by corpus."""
        if self._settings.corpus_metrics:
            for dataset in self._task.datasets.values():
                self._check(criterion, dataset)

    def train_step(
        self, step: Step, sample: Any, criterion: Any, *, is_dummy: bool
    ) -> Any:
        self._is_training = True
        if is_dummy:
            return self._dummy_step(step, criterion)
        return self._counted_step(step, sample, criterion)

    def valid_step(self, step: Step, sample: Any, criterion: Any) -> Any:
        self._is_training = False
        return self._counted_step(step, sample, criterion)

    def without_sums(self, logs: Sequence[Log]) -> Sequence[Log]:
        """Return the logs for the stock task, which may average any key it finds."""
        if not self._settings.corpus_metrics:
            return logs
        return [{k: v for k, v in log.items() if k not in sums.WIDTHS} for log in logs]

    def reduce(self, logs: Sequence[Log]) -> None:
        if any(sums.LOSS in log for log in logs):
            names = corpus_names(self._current)
            meters.log_metrics(logs, names, is_training=self._is_training)

    @property
    def _current(self) -> Any:
        """The dataset that the latest step's batch came from."""
        if not self._is_training:
            return self._iterated
        split = self._settings.get("dataset", "train_subset", "train")
        return self._task.datasets.get(split)

    def _mixes_corpora(self, dataset: Any) -> bool:
        is_apart = has_one_corpus_batches(dataset, self._settings)
        return len(corpus_names(dataset)) > 1 and not is_apart

    def _check(self, criterion: Any, dataset: Any) -> None:
        if self._mixes_corpora(dataset) and Recorder.of(criterion) is None:
            raise ValueError(
                f"--corpus-metrics cannot tell the rows of a batch apart under "
                f"{type(criterion).__name__}. Add --one-corpus-batches"
            )

    def _counted_step(self, step: Step, sample: Any, criterion: Any) -> Any:
        if not self._settings.corpus_metrics:
            return step()
        dataset, criterion = self._current, _unwrapped(criterion)
        self._check(criterion, dataset)
        (loss, size, log), by_key = sums.run_step(
            step,
            sample,
            criterion,
            len(corpus_names(dataset)),
            is_mixed=self._mixes_corpora(dataset),
            is_training=self._is_training,
        )
        return loss, size, log | self._for_log(by_key, criterion)

    def _for_log(self, by_key: dict[str, torch.Tensor], criterion: Any) -> Log:
        if type(self._task).logging_outputs_can_be_summed(criterion):
            return by_key
        return {key: sums.packed(table) for key, table in by_key.items()}

    def _dummy_step(self, step: Step, criterion: Any) -> Any:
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
            zeros = torch.zeros(len(corpus_names(self._current)), 2, device=loss.device)
            counts |= self._for_log({sums.LOSS: zeros}, _unwrapped(criterion))
        return loss, size * 0, log | counts


def _unwrapped(criterion: Any) -> Any:
    """Return the criterion itself. On several ranks, one with parameters is wrapped."""
    while isinstance(getattr(criterion, "module", None), torch.nn.Module):
        criterion = criterion.module
    return criterion
