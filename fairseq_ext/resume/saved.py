"""What a saved position holds, in a checkpoint or in a ``BatchLoader``'s state.

All of it is plain values and tensors, which ``torch.load`` reads with ``weights_only``.
Users have stored these keys, so a change of their meaning needs a step in versions.py.
"""

from __future__ import annotations

from typing import Any, TypedDict

import torch
from typing_extensions import NotRequired


class SavedCursor(TypedDict):
    """One corpus's entry in :class:`~.cursors.Cursors`."""

    #: The corpus's size and the key of its permutation: a cursor holds for no other.
    #: Positions of version 2 have no key.
    rows: int
    key: int | None
    cursor: int
    #: The passes that it has ended, and the rows that it has given to this epoch. They
    #: decide each use's variant and noise.
    passes: int
    drawn: int
    credit: float
    owed: torch.Tensor | list[int]


class SavedWeight(TypedDict):
    #: The member's share in the recipe, and the one that ``adapt`` has given it.
    start: float
    weight: float


class SavedAdapt(TypedDict):
    members: dict[str, SavedWeight]
    #: How the recipe arrived at the shares. Positions of version 2 do not say.
    basis: str | None
    variance: float
    decided: int


class SavedMix(TypedDict, total=False):
    """Where a mix stands. Corpora and inner mixes go by their names."""

    corpora: dict[str, SavedCursor]
    adapt: dict[str, SavedAdapt]
    updates: int


class SavedInnerCursors(TypedDict):
    """The cursors of the mixes by tokens that are under a slice or a zip."""

    epoch: int
    mixes: list[list[int]]


class SavedAccount(TypedDict):
    """What a steered epoch has handed out so far, for the table at its end."""

    batches: int
    since: int | None
    counts: dict[str, list[int]]
    #: For each stream, a bit for each of this epoch's rows.
    read: dict[str, torch.Tensor]
    #: The rows and tokens among ``counts`` that ``--skip-updates`` has passed over.
    skipped: NotRequired[dict[str, list[int]]]


class SavedEpoch(TypedDict, total=False):
    """An epoch's part of a position. Between epochs it has no ``position``."""

    #: The fields of the class that counts this kind of epoch's steps: ``Position``,
    #: ``EvenPosition``, a steered epoch's ``_Progress``, or a stream's rows.
    position: dict[str, Any]
    #: The fingerprint of the round in progress.
    plan: str | None

    # A ``FixedEpoch`` has these.
    corpora: dict[str, SavedCursor]
    cursors: SavedInnerCursors
    stock_seed: int

    # A steered epoch has these.
    steering: SavedMix
    account: SavedAccount
    #: Whether overdue rows go first. An epoch that 0.3.0 or earlier began lacks this,
    #: and so ends with the batches that it would have had.
    evens_out: bool


class SavedStreams(TypedDict):
    epoch: int
    #: By corpus, a hash of the rows that its streams gave in that epoch.
    rows: dict[str, str]


class SavedSlice(TypedDict):
    """A held-out slice of files that training reads too."""

    keys: str
    #: The rows that it was taken from: their number, and a hash of the last.
    rows: int
    last_row: str
    #: A hash of its own first and last rows.
    ends: str


class SavedHeldOut(TypedDict):
    #: A hash of the split by which ``checkpoint_best`` is chosen, if it is loaded.
    scored: str | None
    slices: dict[str, SavedSlice]


class SavedPosition(SavedEpoch, total=False):
    version: int
    #: What the plans follow from, under the names that a user knows.
    settings: dict[str, str]
    streams: SavedStreams
    #: Added by ``upgraded``: possible causes, to name if the rows have changed.
    notes: list[str]
    #: Added by ``upgraded``: the epoch began under an earlier release's noise.
    is_before_version_4: bool

    # Only a checkpoint has this.
    held_out: SavedHeldOut

    # Only a loader's state has these: its epoch, and the rows handed out in that.
    epoch: int
    rows: int


def saved_mix(saved: SavedEpoch) -> SavedMix:
    """Return where the mix stood, whether or not it was steered."""
    if "steering" in saved:
        return saved["steering"]
    return {"corpora": saved["corpora"]} if "corpora" in saved else {}
