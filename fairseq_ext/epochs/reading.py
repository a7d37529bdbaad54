"""Which epoch a ``BatchLoader`` reads next, and from where."""

from __future__ import annotations

import copy
from collections.abc import Generator
from functools import cached_property, partial
from typing import Any, NoReturn

from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs import resuming
from fairseq_ext.epochs.describing import describe
from fairseq_ext.epochs.epoch import Dealing, Saved
from fairseq_ext.epochs.plan import Order, Request
from fairseq_ext.epochs.planner import Planner
from fairseq_ext.epochs.rounds import RoundIterator
from fairseq_ext.epochs.steering.context import SteeringContext
from fairseq_ext.epochs.steering.epoch import SteeredEpoch
from fairseq_ext.epochs.streams import StreamEpoch
from fairseq_ext.epochs.versions import POSITION_VERSION
from fairseq_ext.workers import Workers


class Pass:
    """One iteration of a loader: a started epoch, of a sized dataset or of a stream."""

    def __init__(
        self, source: RoundIterator | StreamEpoch, number: int, view: DatasetView
    ) -> None:
        self.source, self.number, self.view = source, number, view
        self.is_running = self._is_exhausted = False

    @property
    def rows_done(self) -> int:
        return self.source.rows_done

    @property
    def is_finished(self) -> bool:
        """Whether the last batch is out. A stream only tells when asked for another."""
        if isinstance(self.source, StreamEpoch):
            return self._is_exhausted
        return self.source.steps_done == len(self.source.epoch.steps or ())

    def batches(self, workers: Workers) -> Generator[Any, None, None]:
        self.is_running = True
        try:
            yield from self.source.batches(workers)
            self._is_exhausted = True
        finally:
            self.is_running = False


class Reading:
    """The state of a loader between its iterations.

    Args:
        data: The dataset as the user gave it.
        view: The same, with the loader's collator.
        buffer: The number of rows held for shuffling a stream.

    Attributes:
        epoch: The epoch of the next iteration.
    """

    def __init__(
        self,
        data: DatasetView,
        view: DatasetView,
        dealing: Dealing,
        buffer: int,
        epoch: int,
    ) -> None:
        self._data, self.view, self.epoch = data, view, epoch
        self._dealing, self._buffer = dealing, buffer
        self._rows: tuple[int, int | None] = 0, None
        self._planner: Planner | None = None
        #: The latest iteration, and a loaded position from which none has started yet.
        self._latest: Pass | None = None
        self._loaded: Saved | None = None
        #: The cursors and the count of updates that a steered mix goes on from.
        self._steering: Saved = {"corpora": {}}

    def check(self, request: Request) -> None:
        """Refuse what a loader cannot do with a steered mix."""
        if not self.view.traits.steered:
            return
        if request.drop_last:
            raise ValueError(
                "drop_last cannot go with schedule_by='updates', whose batches are "
                "split to end each stage at its update. Remove it"
            )
        self._rounds(request)  # This refuses adapt, and a steered mix under a slice.

    def copy(self) -> Reading:
        other = copy.copy(self)
        other._steering, other._latest = self._next_steering(), None
        return other

    def sliced(self, start: int, stop: int) -> Reading:
        self.view.refuse_if_steered("a slice of a loader")
        (first, last), other = self._rows, self.copy()
        stop = first + stop if last is None else min(first + stop, last)
        other._rows, other._planner, other._loaded = (first + start, stop), None, None
        return other

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._steering = self._next_steering()
            self.epoch, self._latest, self._loaded = epoch, None, None

    def num_rows(self) -> int | None:
        try:
            rows = len(self.view)
        except TypeError:
            return None
        start, stop = self._rows
        return (rows if stop is None else min(rows, stop)) - start

    def num_steps(self, request: Request) -> int:
        traits, rows, ranks = self.view.traits, self.num_rows(), self._dealing.ranks
        needs_plan = request.max_tokens or traits.one_corpus or traits.steered
        if needs_plan and not traits.unsized:
            latest = self._latest
            if (
                latest
                and latest.is_running
                and isinstance(latest.source, RoundIterator)
            ):
                return len(latest.source.epoch)
            return len(self._rounds(request).epoch)
        if rows is None or request.max_rows is None or request.max_tokens is not None:
            raise TypeError("the number of batches in a stream is unknown")
        step = request.max_rows * ranks
        return rows // step if request.drop_last else -(-rows // step)

    def _next_steering(self) -> Saved:
        """Return where a steered mix stands, even if its epoch was left unfinished."""
        source = self._latest.source if self._latest else None
        if isinstance(source, RoundIterator) and isinstance(source.epoch, SteeredEpoch):
            return source.epoch.next_start()
        return self._steering

    @cached_property
    def _description(self) -> dict[str, str]:
        return describe(self._data)

    def _settings(self, request: Request) -> dict[str, str]:
        options = {
            "batch_size": request.max_rows,
            "max_tokens": request.max_tokens,
            "seed": None if request.order is Order.GIVEN else request.seed,
            "drop_last": request.drop_last,
            "one_corpus_batches": request.one_corpus,
            "the loader's slice": self._rows,
            **({"shuffle_buffer": self._buffer} if self.view.traits.unsized else {}),
        }
        return {name: str(value) for name, value in options.items()} | self._description

    def _rounds(self, request: Request) -> RoundIterator:
        """Return an iterator that is at the start of the next epoch."""
        if self._planner is None:
            start, rows = self._rows[0], None
            if self._rows != (0, None):
                rows = range(start, start + (self.num_rows() or 0))
            self._planner = Planner(self.view, request, rows=rows)
        starts = {self.epoch: self._next_steering()}
        context = SteeringContext(_refuse_adapt, starts=starts)
        settings = partial(self._settings, request)
        return RoundIterator(
            self._planner, request, self._dealing, context, settings, self.epoch
        )

    def _pass(self, request: Request, saved: Saved | None) -> Pass:
        """Start the next epoch, at a saved position if one is given."""
        if self.view.traits.unsized:
            self.view.enter_epoch(self.epoch)
            parts = request, self._dealing, self.epoch, self._rows, self._buffer
            stream = StreamEpoch(self.view, *parts, saved and saved.get("position"))
            return Pass(stream, self.epoch, self.view)
        rounds, shuffle = self._rounds(request), request.order is not Order.GIVEN
        if saved is not None:
            rounds.load(self.epoch, saved, shuffle, allows_changes=False)
            rounds.rows_done = saved["rows"]
        if rounds.epoch.steps is None:
            rounds.begin(self.epoch, shuffle)
        return Pass(rounds, self.epoch, rounds.planner.view)

    def start(self, request: Request) -> Pass:
        self._latest = self._pass(request, self._loaded)
        self.epoch, self._loaded = self.epoch + 1, None
        return self._latest

    def state(self, request: Request) -> Saved:
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        latest = self._latest
        is_within = latest is not None and not latest.is_finished
        state: Saved = {
            "epoch": latest.number if latest and is_within else self.epoch,
            "rows": latest.rows_done if latest and is_within else 0,
        }
        if self.view.traits.unsized:
            state.update(version=POSITION_VERSION, settings=self._settings(request))
            if latest and is_within and isinstance(latest.source, StreamEpoch):
                state["position"] = latest.source.state()
            return state
        if latest and isinstance(latest.source, RoundIterator):
            return state | latest.source.state(is_finished=not is_within)
        return state | self._rounds(request).state(is_finished=False)

    def load(self, request: Request, saved: Saved) -> None:
        if not {"version", "settings", "epoch", "rows"} <= set(saved):
            raise ValueError("this is not the state_dict of a BatchLoader")
        if saved["version"] > POSITION_VERSION:
            raise ValueError(
                f"the state has version {saved['version']}, and this release reads up "
                f"to {POSITION_VERSION}. Upgrade fairseq-ext"
            )
        labels = "in the state", "now"
        changes = resuming.differences(
            saved["settings"], self._settings(request), labels
        )
        if changes:
            raise _other_loader(f"of what has changed:{resuming.listed(changes)}")
        # A copy tries the state, so that a refusal leaves this loader as it was.
        trial = self.copy()
        trial.epoch, trial._planner = saved["epoch"], None
        try:
            trial._latest = trial._pass(request, saved)
        except resuming.ChangedError as error:
            raise _other_loader(
                f"its rows are not those of today: {error.changes}"
            ) from None
        self._planner, self._steering = trial._planner, trial._next_steering()
        self.epoch, self._latest, self._loaded = trial.epoch, None, copy.deepcopy(saved)


def _other_loader(cause: str) -> ValueError:
    return ValueError(
        f"the state cannot be loaded, because {cause}\nUse the same data and settings, "
        "or go on with set_epoch in place of the state"
    )


def _refuse_adapt(toward: str) -> NoReturn:
    raise ValueError(
        "BatchLoader cannot follow a mix with adapt, which needs fairseq's trainer to "
        "probe the model. Use fairseq-train, or give the mix fixed or scheduled weights"
    )
