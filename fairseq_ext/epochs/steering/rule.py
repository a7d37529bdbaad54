"""The rule by which ``adapt`` turns its members' scores into their next weights."""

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
    """The state of ``adapt`` for one mix. Each list of weights adds up to 1."""

    #: The weights that the recipe gives, and those that are in force.
    start: list[float]
    weights: list[float]
    #: The running variance of the scores. They are divided by its square root.
    variance: float = 0.0
    #: The update of the last decision.
    decided: int = 0

    def after(self, scores: np.ndarray, caps: np.ndarray, settings: Adapt) -> Adapted:
        """Return the state after moving weight to the members that score above average.

        Args:
            scores: NaN counts as the average.
            caps: The greatest weight that each member may rise to.
        """
        start, weights = np.array(self.start), np.array(self.weights)
        known = np.isfinite(scores) & (weights > 0)
        if known.sum() < 2:
            return self
        average = np.average(scores[known], weights=weights[known])
        leads = np.where(known, scores - average, 0)
        spread = float(np.mean(leads[known] ** 2))
        variance = _VARIANCE_DECAY * (self.variance or spread)
        variance += (1 - _VARIANCE_DECAY) * spread
        if variance:
            weights *= np.exp((settings.rate * leads / variance**0.5).clip(-20, 20))
        # With many members, one floor for all could add up to the whole weight.
        floors = np.minimum(settings.floor, start / 10)
        ceilings = np.where(start > 0, np.maximum(caps, start), 0)
        weights = _bounded(weights, floors, ceilings)
        return dataclasses.replace(self, weights=weights.tolist(), variance=variance)


def _bounded(weights: np.ndarray, floors: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Scale the weights so that, clipped to their bounds, they add up to 1."""
    # A bisection on the logarithm of the factor.
    low, high = -100.0, 100.0
    for _ in range(64):
        middle = (low + high) / 2
        bounded: np.ndarray = (weights * np.exp(middle)).clip(floors, caps)
        low, high = (middle, high) if bounded.sum() < 1 else (low, middle)
    return bounded
