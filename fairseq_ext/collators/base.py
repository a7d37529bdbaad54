"""The base of our collators, each of which is written for many batches at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from fairseq_ext.samples.joint import Cuts, can_join, divided
from fairseq_ext.samples.rows import Rows, Samples, as_rows


class JointCollator(ABC):
    """Makes a batch of some samples or, given ``cuts``, a joint batch of many."""

    @property
    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """The settings that shape its batches, by name."""

    @abstractmethod
    def joint(self, rows: Rows, cuts: Cuts) -> dict[str, Any]:
        """Return the joint batch of the rows: see ``samples/joint.py``."""

    def joins(self, samples: Samples) -> bool:
        """Say whether it may be called with ``cuts`` for these samples."""
        # A user's subclass that overrides the call expects one batch at a time.
        is_ours = type(self).__call__.__module__.startswith("fairseq_ext.")
        return is_ours and can_join(samples)

    def __call__(self, samples: Samples, *, cuts: Cuts | None = None) -> dict[str, Any]:
        return collated(self.joint, samples, cuts)


def collated(
    joint: Callable[[Rows, Cuts], dict[str, Any]], samples: Samples, cuts: Cuts | None
) -> dict[str, Any]:
    """Return the samples' joint batch or, without ``cuts``, their one batch."""
    if not len(samples):
        return {}
    if cuts:
        return joint(as_rows(samples), cuts)
    whole = Cuts([len(samples)])
    batch: dict[str, Any] = next(divided(joint(as_rows(samples), whole), whole))
    return batch
