"""From the corpora's scores to their next weights."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from fairseq_ext.core.rules import Adapt

#: Without ``max_passes``, a member gets at most this many times its share by size.
MOST_UPSAMPLING = 8
_VARIANCE_DECAY = 0.9


@dataclass(frozen=True)
class Adapted:
    """How far one mix has got. The weights add up to 1."""

    start: list[float]
    weights: list[float]
    #: The running variance of the scores, which sets their unit.
    variance: float = 0.0
    #: The update of the last decision.
    decided: int = 0

    def after(self, scores: np.ndarray, caps: np.ndarray, settings: Adapt) -> Adapted:
        """Move weight to the members that score above the mix. NaN is no opinion."""
        start, weights = np.array(self.start), np.array(self.weights)
        known = np.isfinite(scores) & (weights > 0)
        if known.sum() < 2:
            return self
        leads = np.where(
            known, scores - np.average(scores[known], None, weights[known]), 0
        )
        spread = float(np.mean(leads[known] ** 2))
        variance = _VARIANCE_DECAY * (self.variance or spread)
        variance += (1 - _VARIANCE_DECAY) * spread
        if variance:
            weights *= np.exp((settings.rate * leads / variance**0.5).clip(-20, 20))
        # Among many corpora, a floor the same for all would leave nothing to move.
        floors = np.minimum(settings.floor, start / 10)
        weights = _bounded(weights, floors, np.maximum(caps, start) * (start > 0))
        return dataclasses.replace(self, weights=weights.tolist(), variance=variance)


def _bounded(weights: np.ndarray, floors: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Scale the weights so that, held between their bounds, they add up to 1."""
    low, high = -100.0, 100.0
    for _ in range(64):
        middle = (low + high) / 2
        bounded: np.ndarray = (weights * np.exp(middle)).clip(floors, caps)
        low, high = (middle, high) if bounded.sum() < 1 else (low, middle)
    return bounded
