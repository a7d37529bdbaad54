"""Finding the turns that the numbers of ``--skip-updates`` stand for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TypedDict

from fairseq_ext.epochs.journal import Entry

_MOST_UPDATES = 1_000_000
#: A launch's number of ranks, and its ``--update-freq``.
UpdateSize = tuple[int, Sequence[int]]


class SavedTurns(TypedDict):
    """What a checkpoint holds of turns.py's count, and of its place in the journal."""

    launch: str | None
    update: int
    turn: int
    #: Each number that ``--skip-updates`` has been given, with its turn.
    skips: list[list[int]]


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
    size: UpdateSize,
) -> dict[int, int]:
    """Return the turn of each number, and of those that the run has skipped before.

    A new number is one of the run that wrote the checkpoint. Overflows need not recur
    at the same turns after a resume, so the journal is asked where that update was.

    Args:
        saved: Where the run stands now.
        size: That of its updates from now on.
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
    missed = set()
    for entry, is_alike in _going_on(entries, saved, size):
        if entry.launch["id"] == saved["launch"] and not is_alike:
            missed |= {n for n, turn in skips.items() if turn > saved["turn"]}
        for turn, number in enumerate(entry.updates, entry.facts["at"]["turn"] + 1):
            if number in found and is_alike and turn > saved["turn"]:
                found[number] = turn
                missed.discard(number)
            elif number in found:
                missed.add(number)
    if missed:
        raise ValueError(
            f"--skip-updates cannot find update {min(missed)}, because the run came to "
            "it with another number of ranks or --update-freq. Resume as it was, or "
            "drop that update's rows with the filter `exclude`"
        )
    return skips | found


def _going_on(
    entries: Sequence[Entry], saved: SavedTurns, size: UpdateSize
) -> Iterator[tuple[Entry, bool]]:
    """Yield the entries of the checkpoint's launch, and of resumes with its skips.

    With each comes whether all updates from the checkpoint up to it had ``size``.
    """
    is_alike: dict[str | None, bool] = {}
    for entry in entries:
        launch = entry.launch
        own, parent = launch["id"], launch["parent"]
        is_related = saved["launch"] in (own, parent) or parent in is_alike
        if is_related and launch["skips"] == saved["skips"]:
            is_from_checkpoint = entry.updates.start <= saved["update"] + 1
            was_alike = is_from_checkpoint or is_alike.get(parent, True)
            has_size = (launch["ranks"], launch["update_freq"]) == size
            yield entry, is_alike.setdefault(own, was_alike and has_size)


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
