"""Reading the data positions that earlier releases saved."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import evenly
from fairseq_ext.corpus.steps import Step
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.mix.record import Mix
from fairseq_ext.resume.changes import changed
from fairseq_ext.resume.saved import SavedAdapt, SavedPosition, saved_mix
from fairseq_ext.samples.rows import as_rows, token_column
from fairseq_ext.samples.seeding import seeded
from fairseq_ext.samples.trees import digest

#: 1 has the settings and the steps taken. 2 adds rounds, batches of one corpus, and
#: cursors for mixes by tokens. 3 names each corpus's cursor and weight, in every mix.
#: 4 counts each corpus's passes, and has a hash of the whole of a large text.
POSITION_VERSION = 4
# A release's checksum was hashed once more for each wrapper around a corpus.
_MOST_WRAPPERS = 64
_COMPARED_ROWS = 1024

_NEW_CLEANING = (
    "the checkpoint is from release 0.2.0 or earlier. Since then `unique` and `not_in` "
    "compare text by language, in any Unicode form, and documents line by line, so "
    "they may keep other rows. If that is the only change, add --restart-epoch"
)


def upgraded(
    saved: SavedPosition, epoch: int, settings: Mapping[str, str]
) -> SavedPosition:
    """Return a position of any version in today's form. ``saved`` is not changed.

    Args:
        epoch: The epoch that it goes on in.
        settings: Today's, which give the new form of each hash that still holds.
    """
    version = saved["version"]
    if version > POSITION_VERSION:
        raise ValueError(
            f"the saved position has version {version}, and this release reads up to "
            f"{POSITION_VERSION}. Upgrade fairseq-ext, or give fairseq-train "
            "--reset-dataloader"
        )
    if version == POSITION_VERSION:
        return saved
    saved = {
        **copy.deepcopy(saved),
        "version": POSITION_VERSION,
        "is_before_version_4": True,
    }
    if version < 3:
        _to_version_3(saved)
    for own in saved_mix(saved).get("corpora", {}).values():
        own["passes"], own["drawn"] = epoch - 1, 0
    for name, before in saved["settings"].items():
        if name.startswith("the data of") and _is_same(before, settings.get(name, "")):
            saved["settings"][name] = settings[name]
    return saved


def _is_same(before: str, now: str) -> bool:
    """Say whether an old and a new ``data_hash`` are of the same rows."""
    rows, _, old = before.partition("#")
    rows_now, _, new = now.partition(", files")[0].partition("#")
    return rows == rows_now and not _rehashed(old).isdisjoint(_rehashed(new))


def _rehashed(checksum: str) -> set[str]:
    found = [checksum]
    for _ in range(_MOST_WRAPPERS):
        found.append(f"{key_of(found[-1]):x}")
    return set(found)


def check_uses(mix: Mix, epoch: int, cursors: np.ndarray, quotas: np.ndarray) -> None:
    """Raise if an epoch's rows differ now that noise and variants go by use."""
    for number, corpus in enumerate(mix.children):
        places = cursors[number] + evenly(int(quotas[number]), _COMPARED_ROWS)
        uses = mix.windows.uses_at(number, places, epoch, cursors[number])
        # Masked LM and denoising go on with the same blocks, under other masks.
        transforms = (step.transform for step in _steps(corpus))
        if uses.are_usual or any(hasattr(t, "is_task_noise") for t in transforms):
            continue
        rows, hashes = mix.windows.drawn(number, places), set()
        for own in (uses, Uses(epoch)):
            with seeded(0):
                hashes.add(digest(corpus.fetch_uses(rows, own)))
        if len(hashes) > 1:
            cause = (
                f"the noise of corpus {mix.names[number]!r}. The checkpoint is from "
                "release 0.3.0 or earlier. Since then each use of a row gets new "
                "noise, and variants take turns by pass"
            )
            raise changed(epoch, [cause])


def check_words(dataset: DatasetView, epoch: int) -> None:
    """Raise if an epoch's noise differs now that each piece of Chinese is a word."""
    for step in _steps(dataset):
        words, rows = getattr(step.transform, "words", None), step.before
        if words is None or rows.traits.unsized or not len(rows):
            continue
        with seeded(0):
            table = as_rows(rows.fetch(evenly(len(rows), _COMPARED_ROWS), epoch))
        field = getattr(step.transform, "field", "source")
        if words.has_unspaced(token_column(table, field)):
            cause = (
                "the noise on text in a script without spaces. The checkpoint is from "
                "release 0.3.0 or earlier. Since then each piece of such text is a word"
            )
            raise changed(epoch, [cause])


def _steps(dataset: DatasetView) -> Iterator[Step]:
    """Yield the steps of a dataset, and of all that it is made of."""
    for part in dataset.descendants():
        yield from getattr(part.own_record, "steps", ())


def _to_version_3(saved: SavedPosition) -> None:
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
