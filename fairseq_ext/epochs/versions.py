"""Reading the data positions that earlier releases saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fairseq_ext.epochs.saved import SavedAdapt, SavedPosition

#: 1 has the settings and the steps taken. 2 adds rounds, batches of one corpus, and
#: cursors for mixes by tokens. 3 names each corpus's cursor and weight, in every mix.
POSITION_VERSION = 3

_NEW_CLEANING = (
    "the checkpoint is from release 0.2.0 or earlier. Since then `unique` and `not_in` "
    "compare text by language, in any Unicode form, and documents line by line, so "
    "they may keep other rows. If that is the only change, add --restart-epoch"
)


def upgraded(saved: SavedPosition) -> SavedPosition:
    """Return a position of any version in today's form. ``saved`` is not changed."""
    version = saved["version"]
    if version > POSITION_VERSION:
        raise ValueError(
            f"the saved position has version {version}, and this release reads up to "
            f"{POSITION_VERSION}. Upgrade fairseq-ext, or give fairseq-train "
            "--reset-dataloader"
        )
    if version == POSITION_VERSION:
        return saved
    saved = {**saved, "version": POSITION_VERSION}
    filters = [v for k, v in saved["settings"].items() if k.startswith("`filter`")]
    if any("unique" in text or "not_in" in text for text in filters):
        saved["notes"] = [_NEW_CLEANING]
    if "steering" in saved:
        corpora, adapt = saved["steering"]["corpora"], saved["steering"]["adapt"]
        saved["steering"] = {
            **saved["steering"],
            "corpora": {name: {**own, "key": None} for name, own in corpora.items()},
            "adapt": {
                path: _named_weights(own, path, list(corpora))
                for path, own in adapt.items()
            },
        }
    return saved


def _named_weights(
    saved: Mapping[str, Any], path: str, corpora: list[str]
) -> SavedAdapt:
    """Name the weights of the mix at ``path``, which version 2 has as lists.

    ``corpora`` are the names of all corpora in the order of that time, and so they
    give the order of the mix's members.
    """
    below = [name.removeprefix(path) for name in corpora if name.startswith(path)]
    names = list(dict.fromkeys(name.partition("/")[0] for name in below))
    if len(names) != len(saved["weights"]):  # The members' own names have slashes.
        names = below
    rows = zip(names, saved["start"], saved["weights"], strict=False)
    return {
        "members": {name: {"start": start, "weight": now} for name, start, now in rows},
        "basis": None,
        "variance": saved["variance"],
        "decided": saved["decided"],
    }
