"""The loss of each row of a batch, from criteria that return only the sum.

Working it out again would cost another softmax over the dictionary. So the criterion
runs as it is, and the one function in it that adds up is listened to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from fairseq import modules
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.ctc import CtcCriterion
from fairseq.criterions.masked_lm import MaskedLmLoss
from fairseq.criterions.sentence_prediction import SentencePredictionCriterion
from torch.nn import functional

Heard = list[torch.Tensor]


@contextlib.contextmanager
def replaced(holder: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(holder, name)
    setattr(holder, name, wrap(original))
    try:
        yield
    finally:
        setattr(holder, name, original)


def _summing(original: Any, heard: Heard) -> Any:
    def listened(*args: Any, **options: Any) -> torch.Tensor:
        if options.get("reduction") != "sum":
            return original(*args, **options)
        losses: torch.Tensor = original(*args, **{**options, "reduction": "none"})
        heard.append(losses.detach())
        return losses.sum()

    return listened


def _smoothing(original: Any, heard: Heard) -> Any:
    def listened(lprobs: Any, target: Any, *args: Any, **options: Any) -> Any:
        losses = -lprobs.detach().gather(-1, target.view(-1, 1)).view(-1)
        heard.append(losses.masked_fill(target.view(-1) == options["ignore_index"], 0))
        return original(lprobs, target, *args, **options)

    return listened


def _by_token(criterion: Any, sample: Any, losses: Any) -> tuple[Any, Any]:
    is_real = sample["target"] != criterion.padding_idx
    if isinstance(criterion, MaskedLmLoss) and losses.numel() != is_real.numel():
        losses = losses.new_zeros(is_real.shape).masked_scatter(is_real, losses)
    return losses.view(len(is_real), -1).sum(1), is_real.view(len(is_real), -1).sum(1)


def _by_input(criterion: Any, sample: Any, losses: Any) -> tuple[Any, Any]:
    lengths = sample["net_input"]["src_lengths"]
    return losses.view(len(lengths), -1).sum(1), lengths


def _by_letters(criterion: Any, sample: Any, losses: Any) -> tuple[Any, Any]:
    target = sample["target"]
    is_real = (target != criterion.pad_idx) & (target != criterion.eos_idx)
    return losses.view(len(target), -1).sum(1), sample.get(
        "target_lengths", is_real.sum(1)
    )


class Listener(NamedTuple):
    """Where a criterion adds up, and how what it adds is told apart by row."""

    holder: Any
    name: str
    wrap: Callable[[Any, Heard], Any]
    by_row: Callable[[Any, Any, Any], tuple[Any, Any]]

    def listening(self, heard: Heard) -> contextlib.AbstractContextManager[None]:
        return replaced(self.holder, self.name, lambda found: self.wrap(found, heard))


def listener_of(criterion: Any) -> Listener | None:
    """Return how to hear each row's loss, or None if the criterion is not known."""
    is_regression = getattr(criterion, "regression_target", False)
    known = {
        CrossEntropyCriterion: Listener(functional, "nll_loss", _summing, _by_token),
        smoothed.LabelSmoothedCrossEntropyCriterion: Listener(
            smoothed, "label_smoothed_nll_loss", _smoothing, _by_token
        ),
        MaskedLmLoss: Listener(modules, "cross_entropy", _summing, _by_token),
        SentencePredictionCriterion: Listener(
            functional, "mse_loss" if is_regression else "nll_loss", _summing, _by_input
        ),
        CtcCriterion: Listener(functional, "ctc_loss", _summing, _by_letters),
    }
    steps = ("forward", "compute_loss", "get_lprobs_and_target")
    for kind, listener in known.items():
        if isinstance(criterion, kind) and all(
            getattr(type(criterion), s, None) is getattr(kind, s, None) for s in steps
        ):
            return None if getattr(criterion, "rdrop_alpha", 0) else listener
    return None
