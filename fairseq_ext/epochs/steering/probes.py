"""The probes of ``adapt``: the cosine between a corpus's gradient and the target's.

A probe changes no weight, optimizer state or random generator. It holds two gradients
at a time, both in the model's own precision, and makes no copy of Adam's moments.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fairseq_ext.epochs.ranks import gathered
from fairseq_ext.epochs.steering.moments import AdamMoments, Gradient
from fairseq_ext.samples.seeding import seeded

logger = logging.getLogger(__name__)

Batches = Iterable[Any]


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
    the work, and each gets the same result. Under Adam, a parameter counts as much as
    Adam would move it. A cosine is NaN if a gradient is zero or overflows, and all are
    if any rank runs out of memory.

    Args:
        members: The batches of each member. A rank reads only those that it probes.
        key: Seeds any noise that the model makes outside training.
    """
    rank, ranks = trainer.data_parallel_rank, trainer.data_parallel_world_size
    try:
        products = _own_products(trainer, target, members, key, rank, ranks)
    except RuntimeError as error:
        if "out of memory" not in str(error):  # fairseq's trainer tests it so too.
            raise
        products = None
    if products is None and trainer.cuda:
        torch.cuda.empty_cache()
    by_rank, update = gathered(products, ranks), trainer.get_num_updates()
    failed = [rank for rank, part in enumerate(by_rank) if part is None]
    if failed:
        logger.warning(
            "update %d: adapt ran out of memory on rank %d, so the weights stay as "
            "they are. If this recurs, lower its `rows`, or --max-tokens",
            update,
            failed[0],
        )
        return [math.nan] * len(members)
    mixed, own, goal = np.sum(by_rank, axis=0).T
    with np.errstate(invalid="ignore", divide="ignore"):
        cosines = mixed / np.sqrt(own * goal)
    if np.isnan(cosines).all():
        logger.warning("update %d: adapt found no finite gradient to go by", update)
    return list(cosines.tolist())


def _own_products(
    trainer: Any,
    target: Batches,
    members: Sequence[Batches],
    key: int,
    rank: int,
    ranks: int,
) -> np.ndarray:
    """Return this rank's part of `AdamMoments.products`, with a row for each member."""
    parameters = [
        parameter
        for module in (trainer.get_model(), trainer.get_criterion())
        for parameter in module.parameters()
        if parameter.requires_grad
    ]
    moments = AdamMoments(trainer.optimizer, parameters)
    products, numbers = np.zeros((len(members), 3)), range(len(members))
    # A rank that has only some parameters' moments must probe every member.
    mine = numbers if moments.is_sharded else numbers[rank::ranks]
    if not mine:
        return products
    with _probing(trainer, parameters, key):
        goal = _gradient(trainer, parameters, target)
        for number in mine:
            products[number] = moments.products(
                _gradient(trainer, parameters, members[number]), goal
            )
    return products


def _gradient(
    trainer: Any, parameters: Sequence[torch.Tensor], batches: Batches
) -> Gradient:
    """Return the gradient of the batches' loss, times the run's loss scale."""
    # Not torch.autograd.grad, which fails under --checkpoint-activations.
    _free_gradients(parameters)
    is_amp, scaler = trainer.cfg.common.amp, getattr(trainer.optimizer, "scaler", None)
    scale = 1.0
    if scaler is not None:
        scale = scaler.get_scale() if is_amp else scaler.loss_scale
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
