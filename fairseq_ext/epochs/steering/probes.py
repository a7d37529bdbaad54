"""How far a corpus's gradient agrees with the target's, without touching the run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fairseq_ext.samples.seeding import seeded

Gradient = list[torch.Tensor | None]


def agreements(
    trainer: Any, target: Iterable[Any], probes: Iterable[Iterable[Any]], key: int
) -> list[float]:
    """Return the cosine of each probe's gradient with the target's.

    The target and each probe are some batches. Under Adam, a parameter counts as much
    as Adam would move it. The cosine is NaN where a gradient is zero or overflows.
    """
    model, criterion = trainer.get_model(), trainer.get_criterion()
    parameters = [
        p for p in (*model.parameters(), *criterion.parameters()) if p.requires_grad
    ]
    moments = _second_moments(trainer.optimizer, parameters)

    def scaled(batches: Iterable[Any]) -> Gradient:
        return [
            grad if grad is None or v is None else grad.mul_((v.sqrt() + 1e-8).rsqrt())
            for grad, v in zip(
                _gradient(trainer, parameters, batches), moments, strict=True
            )
        ]

    with _untouched(trainer, parameters, key):
        goal = scaled(target)
        length = _dot(goal, goal).sqrt()
        return [
            float(_dot(own, goal) / _dot(own, own).sqrt() / length)
            for own in map(scaled, probes)
        ]


def _dot(first: Gradient, second: Gradient) -> torch.Tensor:
    pairs = zip(first, second, strict=True)
    parts = [(a * b).sum() for a, b in pairs if a is not None and b is not None]
    return torch.stack(parts or [torch.zeros(())]).double().sum().cpu()


def _gradient(
    trainer: Any, parameters: Sequence[Any], batches: Iterable[Any]
) -> Gradient:
    # Not torch.autograd.grad, which --checkpoint-activations cannot serve.
    for parameter in parameters:
        parameter.grad = None
    scale = getattr(getattr(trainer.optimizer, "scaler", None), "loss_scale", 1)
    for batch in filter(None, batches):
        sample, _ = trainer._prepare_sample(batch)
        with torch.autocast("cuda", enabled=trainer.cuda and trainer.cfg.common.amp):
            loss, *_ = trainer.get_criterion()(trainer.get_model(), sample)
        if loss.requires_grad:
            (loss * scale).backward()
    return [None if p.grad is None else p.grad.to_dense().float() for p in parameters]


@contextlib.contextmanager
def _untouched(trainer: Any, parameters: Sequence[Any], key: int) -> Iterator[None]:
    """Leave the gradients, the running statistics and the generators as they were."""
    roots = trainer.get_model(), trainer.get_criterion()
    modes = [(module, module.training) for root in roots for module in root.modules()]
    gradients = [parameter.grad for parameter in parameters]
    devices = [torch.cuda.current_device()] if trainer.cuda else []
    for root in roots:
        root.eval()
    try:
        # cuDNN has no backward pass for a recurrent layer outside training.
        with (
            seeded(key),
            torch.random.fork_rng(devices),
            torch.backends.cudnn.flags(enabled=False),
        ):
            yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for module, was_training in modes:
            module.training = was_training


def _second_moments(optimizer: Any, parameters: Sequence[Any]) -> Gradient:
    """Return Adam's second moment of each parameter, where the optimiser has one."""
    state = getattr(optimizer.optimizer, "state", {})
    # Under --fp16 it steps copies in 32 bits: one for each, or one flat for all.
    copies = getattr(optimizer, "fp32_params", parameters)
    copies = list(copies.values()) if isinstance(copies, dict) else copies
    found = [state.get(copy, {}).get("exp_avg_sq") for copy in copies]
    sizes = [parameter.numel() for parameter in parameters]
    if len(found) == 1 and found[0] is not None:
        found = list(found[0].view(-1).split(sizes))
    if len(found) != len(parameters):
        return [None] * len(parameters)
    pairs = zip(found, parameters, strict=True)
    return [
        v if v is None else v.view_as(p).to(p.device, torch.float32) for v, p in pairs
    ]
