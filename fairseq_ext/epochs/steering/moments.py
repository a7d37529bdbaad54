"""Inner products of gradients, with each parameter weighted as the optimizer does."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

#: One tensor for each parameter, or None where the loss does not depend on it.
Gradient = list[torch.Tensor | None]

_EPSILON = 1e-8
# Tensors are converted to float32 in chunks, which bounds the memory that this takes.
_MOST_CHUNKS, _LEAST_CHUNK = 128, 1 << 12
#: The running squares of the gradient under Adam, Adagrad and Adadelta.
_SQUARES = ("exp_avg_sq", "sum", "square_avg")


class _Moment(NamedTuple):
    """Where an optimizer keeps the second moment of one parameter."""

    #: The optimizer's state for the tensor that it steps. It is empty if it has none.
    state: dict[str, Any]
    #: Where the parameter begins in that tensor, which may hold several.
    offset: int = 0

    def between(self, start: int, stop: int) -> torch.Tensor | None:
        """Return a stretch of the flattened moment, as a new float32 tensor."""
        state, chunk = self.state, slice(self.offset + start, self.offset + stop)
        if "exp_avg_sq_row" in state:
            return _unfactored(state["exp_avg_sq_row"], state["exp_avg_sq_col"], chunk)
        if "exp_inf" in state:  # Adamax keeps the size of the gradient, not its square.
            return torch.square(state["exp_inf"].view(-1)[chunk].float())
        for key in _SQUARES:
            if key in state:
                # Under --fp16-adam-stats, the values are stored divided by a scale.
                scale = state.get("exp_avg_sq_scale", 1.0)
                return torch.mul(state[key].view(-1)[chunk].float(), scale)
        return None


def _unfactored(
    by_row: torch.Tensor, by_column: torch.Tensor, chunk: slice
) -> torch.Tensor:
    """Return a stretch of the moment that Adafactor keeps as row and column means."""
    height, width = by_row.shape[-1], by_column.shape[-1]
    places = torch.arange(chunk.start, chunk.stop, device=by_row.device)
    rows, columns = places // width, places % width
    by_row = by_row.float()
    row_factors = (by_row / by_row.mean(-1, keepdim=True)).view(-1)
    # A parameter of over two dimensions is a stack of matrices, each with its means.
    return row_factors[rows] * by_column.view(-1, width)[rows // height, columns]


def _states(optimizer: Any) -> dict[torch.Tensor, dict[str, Any]]:
    """Return the state of each tensor that a torch optimizer steps."""
    if not hasattr(optimizer, "optimizers"):
        return dict(optimizer.state)
    states = {}
    for group in optimizer.optimizers.values():  # --optimizer composite
        states.update(_states(group.optimizer))
    return states


class SecondMoments:
    """Views of an optimizer's second moments, wherever fairseq's wrappers keep them.

    Under an optimizer that has none, such as SGD, every parameter has the weight 1.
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
        states = _states(inner)
        if isinstance(stepped, dict):
            [flat] = stepped.values()
            offsets = itertools.accumulate(sizes[:-1], initial=0)
            self._moments = [_Moment(states.get(flat, {}), at) for at in offsets]
        else:
            self._moments = [_Moment(states.get(tensor, {})) for tensor in stepped]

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
                stop = min(start + self._chunk, len(a))
                variance = moment.between(start, stop)
                sums.append(_products(a[start:stop], b[start:stop], variance))
        return torch.stack(sums).double().sum(0).tolist() if sums else [0.0] * 3


def _products(
    first: torch.Tensor, second: torch.Tensor, variance: torch.Tensor | None
) -> torch.Tensor:
    a, b = first.float(), second.float()
    if variance is not None:
        # A step is divided by the moment's root. Each factor takes the root of that.
        root_weight = variance.to(a.device).sqrt_().add_(_EPSILON).rsqrt_()
        a, b = a * root_weight, b * root_weight
    return torch.stack([(a * b).sum(), (a * a).sum(), (b * b).sum()])
