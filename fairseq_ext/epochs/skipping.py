"""Finding the turns that the numbers of ``--skip-updates`` stand for."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from typing import TypedDict

from fairseq_ext.epochs.journal import Entry

logger = logging.getLogger(__name__)

_MOST_UPDATES = 1_000_000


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
    dealing: tuple[int, Sequence[int]],
) -> dict[int, int]:
    """Return the turn of each number, and of those that the run has skipped before.

    A new number is one of the run that wrote the checkpoint. Overflows need not recur
    at the same turns after a resume, so the journal is asked where that update was.

    Args:
        saved: Where the run stands now.
        dealing: Its number of ranks, and its ``--update-freq``.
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
    for entry in _going_on(entries, saved) if new else ():
        first_turn, launch = entry.facts["at"]["turn"] + 1, entry.launch
        is_alike = (launch["ranks"], launch["update_freq"]) == dealing
        for turn, number in enumerate(entry.updates, first_turn):
            if number in found and is_alike and turn > saved["turn"]:
                found[number] = turn
                missed.discard(number)
            elif number in found:
                missed.add(number)
    if missed:
        logger.warning(
            "update %d was trained with another number of ranks or --update-freq, so "
            "other rows are skipped than it had. To drop its rows, use `exclude`",
            min(missed),
        )
    return skips | found


def _going_on(entries: Sequence[Entry], saved: SavedTurns) -> Iterator[Entry]:
    """Yield the entries of the checkpoint's launch, and of resumes with its skips."""
    family = {saved["launch"]}
    for entry in entries:
        launch = entry.launch
        if family & {launch["id"], launch["parent"]} and (
            launch["skips"] == saved["skips"]
        ):
            family.add(launch["id"])
            yield entry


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
