"""The loss and the score of each row of a batch, from criteria that return only sums.

Computing a loss again would cost a second softmax over the dictionary. So the criterion
runs unchanged, while the function that it calls to sum the losses is wrapped to record
them.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from fairseq import modules
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.ctc import CtcCriterion
from fairseq.criterions.masked_lm import MaskedLmLoss
from fairseq.criterions.sentence_prediction import SentencePredictionCriterion
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]
#: For each row of a batch, a numerator and its denominator. The shape is (rows, 2).
Ratios = Tensor


@contextlib.contextmanager
def wrapped(
    holder: object, name: str, wrap: Callable[[Function], Function]
) -> Iterator[None]:
    """Replace the function ``holder.name`` by ``wrap`` of it, for a while."""
    original = getattr(holder, name)
    setattr(holder, name, wrap(original))
    try:
        yield
    finally:
        setattr(holder, name, original)


class Recorder:
    """Records one step of a criterion, and then gives its results by row."""

    def __init__(self, criterion: Any, kind: _Kind) -> None:
        self._criterion, self._kind = criterion, kind
        #: The loss of each token or row, as the criterion was about to sum them.
        self._losses = torch.empty(0)
        self._is_correct = torch.empty(0)
        #: The reference and the result of each call of ``editdistance.eval``.
        self._distances: list[tuple[list[Any], int]] = []

    @classmethod
    def of(cls, criterion: Any) -> Recorder | None:
        """Return None for a criterion that sums its loss in an unknown way."""
        kind = _kind_of(criterion)
        return kind and cls(criterion, kind)

    @contextlib.contextmanager
    def recording(self, *, is_training: bool) -> Iterator[None]:
        kind = self._kind
        wrap = self._record_smoothed if kind.module is smoothed else self._record_summed
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrapped(kind.module, kind.function, wrap))
            if isinstance(self._criterion, CtcCriterion) and not is_training:
                import editdistance  # Optional, but fairseq needs it to validate CTC.

                stack.enter_context(wrapped(editdistance, "eval", self._record_edits))
            yield

    def _record_summed(self, loss_function: Function) -> Function:
        def record(*args: Any, **options: Any) -> Tensor:
            if options.get("reduction") != "sum":
                return loss_function(*args, **options)
            losses: Tensor = loss_function(*args, **{**options, "reduction": "none"})
            self._losses = losses.detach()
            if self._kind is _CLASSES:
                lprobs, labels = args
                self._is_correct = lprobs.argmax(1) == labels
            return losses.sum()

        return record

    def _record_smoothed(self, loss_function: Function) -> Function:
        def record(lprobs: Tensor, target: Tensor, *args: Any, **options: Any) -> Any:
            losses = -lprobs.detach().gather(-1, target.view(-1, 1)).view(-1)
            is_padding = target.view(-1) == options["ignore_index"]
            self._losses = losses.masked_fill(is_padding, 0)
            return loss_function(lprobs, target, *args, **options)

        return record

    def _record_edits(self, distance: Function) -> Function:
        def record(hypothesis: list[Any], reference: list[Any]) -> int:
            self._distances.append((reference, distance(hypothesis, reference)))
            return self._distances[-1][1]

        return record

    def losses(self, sample: Any) -> Ratios:
        """Return each row's loss, and the number of tokens that it is spread over."""
        losses, tokens = self._kind.by_row(self._criterion, sample, self._losses)
        return torch.stack([losses.float(), tokens.float()], 1)

    def correct_labels(self) -> Ratios:
        is_correct = self._is_correct.float()
        return torch.stack([is_correct, torch.ones_like(is_correct)], 1)

    def word_errors(self) -> Ratios:
        # For each row, CTC compares letters and then words. With a language model it
        # compares the same list of words twice, and WER is of the first comparison.
        groups = itertools.groupby(self._distances, key=lambda call: id(call[0]))
        calls = [next(group) for _, group in groups][1::2]
        return torch.tensor([[errors, len(words)] for words, errors in calls]).float()


def _by_target(criterion: Any, sample: Any, losses: Tensor) -> tuple[Tensor, Tensor]:
    is_counted = sample["target"] != criterion.padding_idx
    if isinstance(criterion, MaskedLmLoss) and losses.numel() != is_counted.numel():
        losses = losses.new_zeros(is_counted.shape).masked_scatter(is_counted, losses)
    rows = len(is_counted)
    return losses.view(rows, -1).float().sum(1), is_counted.view(rows, -1).sum(1)


def _by_input(criterion: Any, sample: Any, losses: Tensor) -> tuple[Tensor, Tensor]:
    lengths = sample["net_input"]["src_lengths"]
    return losses.view(len(lengths), -1).sum(1), lengths


def _by_letter(criterion: Any, sample: Any, losses: Tensor) -> tuple[Tensor, Tensor]:
    target = sample["target"]
    is_letter = (target != criterion.pad_idx) & (target != criterion.eos_idx)
    return losses, sample.get("target_lengths", is_letter.sum(1))


class _Kind(NamedTuple):
    """The function that a criterion sums with, and how to group its losses by row."""

    module: object
    function: str
    by_row: Callable[[Any, Any, Tensor], tuple[Tensor, Tensor]]


_CLASSES = _Kind(functional, "nll_loss", _by_input)
_REGRESSION = _Kind(functional, "mse_loss", _by_input)
_KINDS = {
    CrossEntropyCriterion: _Kind(functional, "nll_loss", _by_target),
    smoothed.LabelSmoothedCrossEntropyCriterion: _Kind(
        smoothed, "label_smoothed_nll_loss", _by_target
    ),
    MaskedLmLoss: _Kind(modules, "cross_entropy", _by_target),
    SentencePredictionCriterion: _CLASSES,
    CtcCriterion: _Kind(functional, "ctc_loss", _by_letter),
}
#: A subclass that overrides one of these may compute its loss in any way.
_LOSS_METHODS = ("forward", "compute_loss", "get_lprobs_and_target")


def _kind_of(criterion: Any) -> _Kind | None:
    if getattr(criterion, "rdrop_alpha", 0):  # R-Drop repeats the batch's rows.
        return None
    for stock, kind in _KINDS.items():
        if isinstance(criterion, stock) and all(
            getattr(type(criterion), name, None) is getattr(stock, name, None)
            for name in _LOSS_METHODS
        ):
            is_regression = kind is _CLASSES and criterion.regression_target
            return _REGRESSION if is_regression else kind
    return None
