"""Inner products of gradients, with each parameter weighted as Adam weights it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

#: One tensor for each parameter, or None where the loss does not depend on it.
Gradient = list[torch.Tensor | None]

_EPSILON = 1e-8
# Tensors are converted to float32 in chunks, which bounds the memory that this takes.
_MOST_CHUNKS, _LEAST_CHUNK = 128, 1 << 12


class _Moment(NamedTuple):
    values: torch.Tensor
    #: Under --fp16-adam-stats, the values are stored divided by this.
    scale: float


class AdamMoments:
    """Views of Adam's second moments, wherever fairseq's optimizer wrappers keep them.

    Under an optimizer that has none, every parameter has the weight 1.
    """

    def __init__(self, optimizer: Any, parameters: Sequence[torch.Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self._chunk = max(sum(sizes) // _MOST_CHUNKS, _LEAST_CHUNK)
        # --fp16 steps float32 copies: one for each parameter, or a flat one for all.
        stepped = getattr(optimizer, "fp32_params", parameters)
        inner = optimizer.optimizer
        #: Whether each rank has only some parameters' moments (--zero-sharding os).
        self.is_sharded = hasattr(inner, "optim")
        #: For each parameter, whether this rank adds it to the products.
        self._is_own = [True] * len(parameters)
        if self.is_sharded:
            inner = inner.optim
            own = {id(p) for group in inner.param_groups for p in group["params"]}
            self._is_own = [id(parameter) in own for parameter in stepped]
        states = getattr(inner, "state", {})
        self._moments: list[_Moment | None] = [None] * len(parameters)
        if not isinstance(stepped, dict):
            self._moments = [_moment(states.get(parameter)) for parameter in stepped]
        elif flat := _moment(states.get(*stepped.values())):
            parts = flat.values.split(sizes)
            self._moments = [_Moment(part, flat.scale) for part in parts]

    def products(self, first: Gradient, second: Gradient) -> list[float]:
        """Return the weighted products first·second, first·first and second·second."""
        sums = []
        for a, b, moment, is_own in zip(
            first, second, self._moments, self._is_own, strict=True
        ):
            present = b if a is None else a
            if present is None or not is_own:
                continue
            zeros = present.new_zeros(1).expand(present.numel())
            a, b = (zeros if g is None else g.to_dense().reshape(-1) for g in (a, b))
            for start in range(0, len(a), self._chunk):
                sums.append(_products(a, b, moment, slice(start, start + self._chunk)))
        return torch.stack(sums).double().sum(0).tolist() if sums else [0.0] * 3


def _moment(state: dict[str, Any] | None) -> _Moment | None:
    if not state or "exp_avg_sq" not in state:
        return None
    return _Moment(state["exp_avg_sq"].view(-1), state.get("exp_avg_sq_scale", 1.0))


def _products(
    first: torch.Tensor, second: torch.Tensor, moment: _Moment | None, chunk: slice
) -> torch.Tensor:
    a, b = first[chunk].float(), second[chunk].float()
    if moment is not None:
        variance = moment.values[chunk].to(a.device, torch.float32) * moment.scale
        # Adam divides a step by the moment's root. Each factor takes the root of that.
        root_weight = variance.sqrt_().add_(_EPSILON).rsqrt_()
        a, b = a * root_weight, b * root_weight
    return torch.stack([(a * b).sum(), (a * a).sum(), (b * b).sum()])
