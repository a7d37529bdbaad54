"""Finding the turns that the numbers of ``--skip-updates`` stand for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TypedDict

from fairseq_ext.epochs.journal import Entry
from fairseq_ext.resume.changes import differences, listed

_MOST_UPDATES = 1_000_000
#: All that decides which rows a turn has, under names that a user knows.
Batching = dict[str, str]


class SavedTurns(TypedDict):
    """What a checkpoint holds of turns.py's count, and of its place in the journal."""

    launch: str | None
    update: int
    turn: int
    #: Each number that ``--skip-updates`` has been given, with its turn.
    skips: list[list[int]]
    batching: Batching


def update_numbers(text: str, flag: str) -> list[int]:
    """Return the numbers of a list such as ``55,60-64``, ascending."""
    numbers: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r" *([0-9]+) *(?:- *([0-9]+) *)?", part)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 1 <= first <= last:
            raise ValueError(
                f"{flag} takes numbers of updates, which count from 1, and ascending "
                f"ranges of them, as in 55,60-64. It cannot read {part!r}"
            )
        if len(numbers) + last - first >= _MOST_UPDATES:
            raise ValueError(f"{flag} takes at most {_MOST_UPDATES:,} updates")
        numbers.update(range(first, last + 1))
    return sorted(numbers)


def turns_to_skip(
    numbers: Sequence[int],
    saved: SavedTurns,
    entries: Sequence[Entry],
    batching: Batching,
) -> dict[int, int]:
    """Return the turn of each number, and of those that the run has skipped before.

    A new number is one of the run that wrote the checkpoint. Overflows need not recur
    at the same turns after a resume, so the journal is asked where that update was.

    Args:
        saved: Where the run stands now.
        batching: That of its turns from now on.
    """
    given = set(numbers)
    skips = {n: t for n, t in saved["skips"] if t <= saved["turn"] or n in given}
    new = [number for number in numbers if number not in skips]
    if new and new[0] <= saved["update"]:
        raise ValueError(
            f"--skip-updates cannot skip update {new[0]}, because the checkpoint has "
            f"been trained up to update {saved['update']}. Give an earlier one with "
            "--restore-file"
        )
    found = dict(zip(new, _counted_on(new, saved), strict=True))
    # For each number, what has changed since a run last came to it, or set out for it.
    waiting = [number for number, turn in skips.items() if turn > saved["turn"]]
    changes = dict.fromkeys([*new, *waiting], _changes(saved["batching"], batching))
    for entry, since in _going_on(entries, saved, batching):
        for turn, number in enumerate(entry.updates, entry.facts["at"]["turn"] + 1):
            if number in found and turn > saved["turn"]:
                found[number], changes[number] = turn, since
    if missed := [number for number, since in changes.items() if since]:
        raise ValueError(
            f"--skip-updates cannot find update {min(missed)}, because its number "
            f"would now stand for other rows:{listed(changes[min(missed)])}\n"
            "Resume as the run was, or drop that update's rows with the filter "
            "`exclude`"
        )
    return skips | found


def _changes(then: Batching, now: Batching) -> list[str]:
    return differences(then, now, ("then", "now"))


def _going_on(
    entries: Sequence[Entry], saved: SavedTurns, batching: Batching
) -> Iterator[tuple[Entry, list[str]]]:
    """Yield the entries of the checkpoint's launch, and of resumes with its skips.

    With each comes how the turns from the checkpoint up to it differ from ``batching``.
    """
    changes: dict[str | None, list[str]] = {}
    for entry in entries:
        launch = entry.launch
        own, parent = launch["id"], launch["parent"]
        is_related = saved["launch"] in (own, parent) or parent in changes
        if is_related and launch["skips"] == saved["skips"]:
            if own not in changes:
                is_from_checkpoint = entry.updates.start <= saved["update"] + 1
                earlier = [] if is_from_checkpoint else changes.get(parent, [])
                changes[own] = earlier or _changes(launch["batching"], batching)
            yield entry, changes[own]


def _counted_on(numbers: Sequence[int], saved: SavedTurns) -> list[int]:
    """Return the turns of ascending updates, if fairseq drops none from now on."""
    waiting = sorted((t for _, t in saved["skips"] if t > saved["turn"]), reverse=True)
    turns, ahead = [], saved["turn"] - saved["update"]
    for number in numbers:
        while waiting and waiting[-1] <= number + ahead:
            waiting.pop()
            ahead += 1
        turns.append(number + ahead)
    return turns
