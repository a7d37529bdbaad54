"""The probes of ``adapt``: the cosine between a corpus's gradient and the target's.

A probe changes no weight, optimizer state or random generator. It holds two gradients
at a time, both in the model's own precision, and makes no copy of the moments.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fairseq_ext.epochs.ranks import gathered
from fairseq_ext.epochs.steering.moments import Gradient, SecondMoments
from fairseq_ext.samples.seeding import seeded

logger = logging.getLogger(__name__)

Batches = Iterable[Any]

#: Probes that overflow are made again, with the loss times the next of these.
_LOSS_FACTORS = (1.0, 2.0**-5, 2.0**-10)
#: A run stops when so many decisions in a row have had nothing to go by.
_MOST_FAILURES = 3
#: For each trainer, the number of such decisions since the last that worked.
_failures: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def check_supported(setting: Callable[[str, str, Any], Any]) -> None:
    """Raise if the run splits its model over ranks, as a rank probes on its own.

    Args:
        setting: Returns one of the run's settings, given its group, name and default.
    """
    backend = str(setting("distributed_training", "ddp_backend", ""))
    flags = {
        "--ddp-backend fully_sharded": backend == "fully_sharded",
        "--base-layers": setting("model", "base_layers", 0) > 0,
        "--model-parallel-size": setting("common", "model_parallel_size", 1) > 1,
        "--pipeline-model-parallel": setting(
            "distributed_training", "pipeline_model_parallel", False
        ),
    }
    for flag, is_given in flags.items():
        if is_given:
            raise ValueError(
                f"`adapt` cannot run with {flag}, because each probe needs the whole "
                "model on one device. Find the weights with a smaller model, and paste "
                "them from `fairseq-ext report` in place of `adapt`"
            )


def agreements(
    trainer: Any, target: Batches, members: Sequence[Batches], key: int
) -> list[float]:
    """Return the cosine of each member's gradient with the target's.

    All ranks must call this between two updates, with the same arguments. They share
    the work, and each gets the same result. A parameter counts as much as the second
    moments let the optimizer move it. A cosine is NaN if a gradient is zero or not
    finite, and all are if any rank runs out of memory.

    Args:
        members: The batches of each member. A rank reads only those that it probes.
        key: Seeds any noise that the model makes outside training.

    Raises:
        RuntimeError: If there was no cosine several times in a row.
    """
    target = list(target)
    member = functools.cache(lambda number: list(members[number]))
    for factor in _LOSS_FACTORS:
        try:
            products = _own_products(trainer, target, member, len(members), key, factor)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # fairseq's trainer tests it so too.
                raise
            products = None
        if products is None and trainer.cuda:
            torch.cuda.empty_cache()
        by_rank = gathered(products, trainer.data_parallel_world_size)
        for rank, part in enumerate(by_rank):
            if part is None:
                advice = "Lower its `rows`, or --max-tokens"
                _note_failure(trainer, f"ran out of memory on rank {rank}", advice)
                return [math.nan] * len(members)
        if np.isfinite(by_rank).all():
            break
    with np.errstate(invalid="ignore", divide="ignore"):
        mixed, own, goal = np.sum(by_rank, axis=0).T
        cosines = mixed / np.sqrt(own * goal)
    if np.isnan(cosines).all():
        advice = "Check that the rows of its `toward` have a finite loss above 0"
        _note_failure(trainer, "found no finite gradient to go by", advice)
    else:
        _failures[trainer] = 0
    return list(cosines.tolist())


def _note_failure(trainer: Any, cause: str, advice: str) -> None:
    """Warn of a decision that is skipped, or stop a run that has ceased to adapt."""
    _failures[trainer] = _failures.get(trainer, 0) + 1
    what = f"update {trainer.get_num_updates()}: adapt {cause}"
    if _failures[trainer] >= _MOST_FAILURES:
        raise RuntimeError(
            f"{what}. That makes {_MOST_FAILURES} decisions in a row that failed, so "
            f"the weights are not being adapted. {advice}"
        )
    logger.warning("%s, so the weights stay until its next decision. %s", what, advice)


def _own_products(
    trainer: Any,
    target: Batches,
    member: Callable[[int], Batches],
    count: int,
    key: int,
    factor: float,
) -> np.ndarray:
    """Return this rank's part of `SecondMoments.products`, a row for each member."""
    rank, ranks = trainer.data_parallel_rank, trainer.data_parallel_world_size
    parameters = [
        parameter
        for module in (trainer.get_model(), trainer.get_criterion())
        for parameter in module.parameters()
        if parameter.requires_grad
    ]
    moments = SecondMoments(trainer.optimizer, parameters)
    products, numbers = np.zeros((count, 3)), range(count)
    # A rank that has only some parameters' moments must probe every member.
    mine = numbers if moments.is_sharded else numbers[rank::ranks]
    if not mine:
        return products
    with _probing(trainer, parameters, key):
        goal = _gradient(trainer, parameters, target, factor)
        for number in mine:
            products[number] = moments.products(
                _gradient(trainer, parameters, member(number), factor), goal
            )
    return products


def _gradient(
    trainer: Any, parameters: Sequence[torch.Tensor], batches: Batches, factor: float
) -> Gradient:
    """Return the gradient of the batches' loss, times a factor and the loss scale."""
    # Not torch.autograd.grad, which fails under --checkpoint-activations.
    _free_gradients(parameters)
    is_amp, scaler = trainer.cfg.common.amp, getattr(trainer.optimizer, "scaler", None)
    scale = factor
    if scaler is not None:
        scale *= scaler.get_scale() if is_amp else scaler.loss_scale
    for batch in filter(None, batches):
        sample, _ = trainer._prepare_sample(batch)
        with torch.autocast("cuda", enabled=trainer.cuda and is_amp):
            loss, *_ = trainer.get_criterion()(trainer.get_model(), sample)
        if loss.requires_grad:
            (loss * scale).backward()
    return [parameter.grad for parameter in parameters]


def _free_gradients(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


@contextlib.contextmanager
def _probing(
    trainer: Any, parameters: Sequence[torch.Tensor], key: int
) -> Iterator[None]:
    """Turn off dropout and running statistics, and restore the generators afterwards.

    The last update's gradients are not restored: the next one begins by freeing them.
    """
    roots = trainer.get_model(), trainer.get_criterion()
    modes = [(module, module.training) for root in roots for module in root.modules()]
    devices = [torch.cuda.current_device()] if trainer.cuda else []
    for root in roots:
        root.eval()
    try:
        with (
            seeded(key),
            torch.random.fork_rng(devices),
            # cuDNN has no backward pass for a recurrent layer outside training.
            torch.backends.cudnn.flags(enabled=False),
        ):
            yield
    finally:
        _free_gradients(parameters)
        for module, was_training in modes:
            module.training = was_training
