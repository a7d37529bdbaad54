"""The one iterator over rounds, behind both fairseq's iterator and ``BatchLoader``."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import numpy as np

from fairseq_ext.core.plain_text import plural
from fairseq_ext.epochs.epoch import Dealing, Epoch, Round
from fairseq_ext.epochs.fixed import FixedEpoch
from fairseq_ext.epochs.journal import Facts
from fairseq_ext.epochs.replay import check_of
from fairseq_ext.epochs.steering.context import SteeringContext
from fairseq_ext.epochs.steering.epoch import SteeredEpoch
from fairseq_ext.epochs.turns import Turns
from fairseq_ext.planning.plan import Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.resume.changes import (
    Carryover,
    ChangedError,
    changed,
    check_streams,
    differences,
    listed,
)
from fairseq_ext.resume.describing import replays
from fairseq_ext.resume.saved import SavedMix, SavedPosition, saved_mix
from fairseq_ext.resume.versions import POSITION_VERSION, check_words, upgraded
from fairseq_ext.workers import Workers, jobs_of

logger = logging.getLogger(__name__)


class RoundIterator:
    """Hands out one rank's batches, round by round, and saves how far it has got.

    Args:
        settings: Returns what the plans follow from, under names that a user knows.

    Attributes:
        epoch: The epoch that is running, or is about to.
        steps_done: The steps that ``batches`` has handed out.
        rows_done: The rows of all ranks in those steps.
    """

    def __init__(
        self,
        planner: Planner,
        request: Request,
        dealing: Dealing,
        context: SteeringContext,
        settings: Callable[[], dict[str, str]],
        epoch: int,
    ) -> None:
        self.planner, self._request, self._dealing = planner, request, dealing
        self._context, self._settings = context, settings
        self.steps_done = self.rows_done = 0
        self.epoch = self._new_epoch(epoch)

    def _new_epoch(self, number: int) -> Epoch:
        planner, parts = self.planner, (self._request, self._dealing, number)
        planner.enter(number)
        if planner.is_steered and planner.mix is not None:
            return SteeredEpoch(planner, planner.mix, *parts, self._context)
        return FixedEpoch(planner, *parts)

    def enter(self, number: int, start: SavedMix | None = None) -> None:
        """Move to an epoch without starting it.

        Args:
            start: The cursors and weights with which a steered epoch begins. By default
                they are those with which the epoch before it ended.
        """
        if start is not None:
            self._context.starts = {number: start}
        self.epoch = self._new_epoch(number)

    def begin(self, number: int, shuffle: bool) -> None:
        """Start an epoch from its beginning."""
        if number != self.epoch.number or self.epoch.steps is not None:
            self.enter(number)
        self.epoch.begin(shuffle)

    def repeat(self, shuffle: bool) -> None:
        """Start the present epoch's whole plan as one round, as validation wants."""
        parts = self.planner, self._request, self._dealing, self.epoch.number
        self.epoch = FixedEpoch(*parts, self.epoch.plan)
        self.epoch.begin(shuffle)

    def batches(
        self, workers: Workers, turns: Turns | None = None
    ) -> Generator[Any, None, None]:
        """Yield this rank's batches, to the end of the epoch that has been started.

        Args:
            turns: Training's, which has updates skipped and the journal written.
        """
        epoch, ranks = self.epoch, self._dealing.ranks
        update_freq = self._dealing.update_freq(epoch.number)
        while (round_ := epoch.next_round()) is not None:
            sizes = np.diff(round_.spans).ravel()
            sizes = np.pad(sizes, (0, round_.steps * ranks - len(sizes)))
            rows_by_step = sizes.reshape(-1, ranks).sum(axis=1).tolist()
            is_skipped = np.zeros(round_.steps, bool)
            if turns is not None:
                is_skipped = turns.skipped_steps(round_.steps, update_freq)
                turns.begin_round(partial(self._round_facts, round_))
            with contextlib.closing(self._run(round_, is_skipped, workers)) as batches:
                for step, batch in enumerate(batches):
                    if turns is not None and step % update_freq == 0:
                        if turns.next_skip is not None:
                            self._count_skipped(
                                round_, is_skipped, step, turns.next_skip
                            )
                        turns.take(step)
                    self.steps_done += 1
                    self.rows_done += rows_by_step[step]
                    epoch.count_step()
                    if not is_skipped[step]:
                        yield batch

    def _run(
        self, round_: Round, is_skipped: np.ndarray, workers: Workers
    ) -> Generator[Any, None, None]:
        plan, dealing, view = round_.plan, self._dealing, self.planner.view
        update_freq = dealing.update_freq(plan.epoch)
        mine = round_.batches_of(dealing.rank, dealing.ranks, update_freq)
        mine[is_skipped] = 0  # Reading their rows may be just what fails.
        if view.supports_prefetch and len(rows := plan.rows(mine)):
            view.prefetch_rows(rows, plan.epoch)
        batches = (plan.indices[start:stop].astype(np.int64) for start, stop in mine)
        return workers.run(jobs_of(view, batches, plan.epoch, self._request.seed))

    def _count_skipped(
        self, round_: Round, is_skipped: np.ndarray, step: int, number: int
    ) -> None:
        """Count a stretch of skipped updates as dropped, if it begins at this step."""
        if step and is_skipped[step - 1]:
            return
        steps = int(np.append(is_skipped[step:], False).argmin())
        ranks, epoch = self._dealing.ranks, self.epoch
        rows = round_.plan.rows(round_.spans[step * ranks : (step + steps) * ranks])
        updates = -(-steps // self._dealing.update_freq(epoch.number))
        logger.info(
            "--skip-updates: skipping %s from update %d on, which drops %s",
            *(plural(updates, "update"), number, plural(len(rows), "row")),
        )
        epoch.count_skipped(rows)

    def _round_facts(self, round_: Round) -> Facts:
        facts, number = self.epoch.round_facts(), self.epoch.number
        facts["round"] |= {
            "epoch": number,
            "update_freq": self._dealing.update_freq(number),
            "check": check_of(self.planner, round_.plan),
        }
        return facts

    def facts(self) -> dict[str, str]:
        """Return the facts on which all ranks must agree."""
        hashes = replays(self.planner.view, self.epoch.number).items()
        streams = {f"the rows of stream {name}": f"#{rows}" for name, rows in hashes}
        return {**self._settings(), **streams, **self.epoch.facts()}

    def state(self, is_finished: bool) -> SavedPosition:
        """Return the position; that of the next epoch's start, if ``is_finished``."""
        number = self.epoch.number
        return {
            **self.epoch.state(is_finished),
            "version": POSITION_VERSION,
            "settings": self._settings(),
            "streams": {"epoch": number, "rows": replays(self.planner.view, number)},
        }

    def load(
        self,
        number: int,
        saved: SavedPosition,
        shuffle: bool,
        *,
        allows_changes: bool = True,
        restarts: bool = False,
    ) -> None:
        """Go to a saved position. If it is within an epoch, that epoch is started.

        Args:
            allows_changes: Whether data and settings may differ at an epoch's start.
            restarts: Whether a change within an epoch starts that epoch again. If not,
                it raises ``ChangedError``.
        """
        saved = upgraded(saved, number, self._settings())
        changes = differences(saved["settings"], self._settings())
        self._enter_saved(number, saved, is_unchanged=not changes)
        carryover = self.epoch.carryover
        notes = carryover.lines()
        causes = changes or [notes[name] for name in carryover.lost]
        try:
            if causes and not allows_changes:
                raise ChangedError(f"it differs in:{listed(causes)}")
            if causes and "position" in saved:
                # The checksums come last among the settings.
                is_data = not changes or changes[0].startswith("the data of")
                more = saved.get("notes", []) if is_data else []
                raise changed(number, causes + more)
            if not causes and saved["streams"]["rows"]:
                check_streams(
                    saved, replays(self.planner.view, saved["streams"]["epoch"])
                )
                self.planner.enter(number)
            if "position" in saved and saved.get("is_before_version_4"):
                check_words(self.planner.dataset, number)
            if "position" in saved:
                self.epoch.resume(saved, shuffle)
        except ChangedError as error:
            if not restarts:
                raise
            logger.warning("%s\n%s", error.changes, _restart(number, saved, carryover))
            self._enter_saved(number, saved, is_unchanged=not changes)
            return
        if causes or carryover.is_reweighed:
            lines = [*changes, *notes.values()]
            if not notes and self.planner.mix is not None:
                lines.append(
                    "this older checkpoint has no cursors, so each corpus goes on from "
                    "where today's recipe would have brought it"
                )
            logger.warning(
                "from epoch %d on, the data has changed:%s",
                *(number, listed(lines)),
            )

    def _enter_saved(
        self, number: int, saved: SavedPosition, *, is_unchanged: bool
    ) -> None:
        """Move to an epoch with each corpus's saved state, without starting it."""
        self.enter(number, start=saved_mix(saved))
        if isinstance(self.epoch, FixedEpoch):
            self.epoch.take_cursors(saved, is_unchanged)


def _restart(epoch: int, saved: SavedPosition, carryover: Carryover) -> str:
    """Say what starting an epoch again does. Cursors are saved as a round begins."""
    position, start = saved.get("position", {}), "the epoch"
    legs = position.get("legs", [])
    if "round" in position:
        legs, start = [(position["ranks"], position["steps"])], "the last round"
    lines, effect = carryover.lines(), ""
    if batches := sum(ranks * steps for ranks, steps in legs):
        lines = carryover.lines(f"goes back to where {start} began")
        effect = (
            f". The rows of the {plural(batches, 'batch')} since {start} began will "
            "be trained on once more"
        )
    return f"Starting epoch {epoch} again{effect}{listed([*lines.values()])}"
