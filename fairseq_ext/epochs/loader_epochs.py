"""Which epoch a ``BatchLoader`` reads next, and from where."""

from __future__ import annotations

import ast
import copy
import dataclasses
from collections.abc import Generator
from functools import cached_property, partial
from typing import Any, NoReturn, cast

from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.epochs.epoch import Dealing
from fairseq_ext.epochs.rounds import RoundIterator
from fairseq_ext.epochs.steering.context import SteeringContext
from fairseq_ext.epochs.steering.epoch import SteeredEpoch
from fairseq_ext.epochs.stream import StreamEpoch
from fairseq_ext.planning.plan import Order, Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.resume.changes import ChangedError, differences, listed
from fairseq_ext.resume.describing import describe
from fairseq_ext.resume.saved import SavedMix, SavedPosition
from fairseq_ext.resume.versions import POSITION_VERSION, upgraded
from fairseq_ext.workers import Workers

_SIZES = ("batch_size", "max_tokens")


class Iteration:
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


class LoaderEpochs:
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
        self._latest: Iteration | None = None
        self._loaded: SavedPosition | None = None
        #: The cursors and the count of updates that a steered mix goes on from.
        self._steering: SavedMix = {"corpora": {}}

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

    def copy(self) -> LoaderEpochs:
        other = copy.copy(self)
        other._steering, other._latest = self._next_steering(), None
        return other

    def sliced(self, start: int, stop: int) -> LoaderEpochs:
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

    @property
    def _steered(self) -> SteeredEpoch | None:
        """The epoch of the latest iteration, if it is steered."""
        source = self._latest.source if self._latest else None
        if isinstance(source, RoundIterator) and isinstance(source.epoch, SteeredEpoch):
            return source.epoch
        return None

    def _next_steering(self) -> SavedMix:
        """Return where a steered mix stands, even if its epoch was left unfinished."""
        return self._steering if self._steered is None else self._steered.next_start()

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

    def _iteration(
        self, request: Request, saved: SavedPosition | None, *, restarts: bool = False
    ) -> Iteration:
        """Start the next epoch, at a saved position if one is given."""
        if self.view.traits.unsized:
            self.view.enter_epoch(self.epoch)
            parts = request, self._dealing, self.epoch, self._rows, self._buffer
            stream = StreamEpoch(self.view, *parts, (saved or {}).get("position"))
            return Iteration(stream, self.epoch, self.view)
        rounds, shuffle = self._rounds(request), request.order is not Order.GIVEN
        if saved is not None:
            rounds.load(
                self.epoch, saved, shuffle, allows_changes=restarts, restarts=restarts
            )
        if saved is not None and rounds.epoch.steps is not None:
            rounds.rows_done = saved["rows"]
        else:
            rounds.begin(self.epoch, shuffle)
        return Iteration(rounds, self.epoch, rounds.planner.view)

    def start(self, request: Request) -> Iteration:
        self._latest = self._iteration(request, self._loaded)
        self.epoch, self._loaded = self.epoch + 1, None
        return self._latest

    def state(self, request: Request) -> SavedPosition:
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        latest = self._latest
        is_within = latest is not None and not latest.is_finished
        state: SavedPosition = {
            "epoch": latest.number if latest and is_within else self.epoch,
            "rows": latest.rows_done if latest and is_within else 0,
        }
        if self.view.traits.unsized:
            state |= {"version": POSITION_VERSION, "settings": self._settings(request)}
            if latest and is_within and isinstance(latest.source, StreamEpoch):
                state["position"] = latest.source.state()
            return state
        if latest and isinstance(latest.source, RoundIterator):
            return state | latest.source.state(is_finished=not is_within)
        return state | self._rounds(request).state(is_finished=False)

    def load(self, request: Request, saved: SavedPosition, *, restarts: bool) -> None:
        if not {"version", "settings", "epoch", "rows"} <= set(saved):
            raise ValueError("this is not the state_dict of a BatchLoader")
        now = self._settings(request)
        saved = upgraded(saved, saved["epoch"], now)
        before = saved["settings"]
        changes = differences(before, now, ("in the state", "now"))
        resized = before | {name: now[name] for name in _SIZES}
        is_same_mix = self.view.traits.steered and not differences(resized, now)
        if changes and is_same_mix:
            saved = self._resized(request, saved)
        elif changes and not restarts:
            raise _other_loader(f"of what has changed:{listed(changes)}")
        elif changes and self.view.traits.unsized:
            saved = {"epoch": saved["epoch"]}
        trial = self._at(request, saved, restarts=restarts)
        self._planner, self._steering = trial._planner, trial._next_steering()
        self.epoch, self._latest = trial.epoch, None
        self._loaded = trial.state(request) if restarts else copy.deepcopy(saved)

    def _at(
        self, request: Request, saved: SavedPosition, *, restarts: bool = False
    ) -> LoaderEpochs:
        """Return a copy that has started at a state, so a refusal changes nothing."""
        trial = self.copy()
        trial.epoch, trial._planner, trial._loaded = saved["epoch"], None, None
        try:
            trial._latest = trial._iteration(request, saved, restarts=restarts)
        except ChangedError as error:
            raise _other_loader(
                f"its rows are not those of today: {error.changes}"
            ) from None
        return trial

    def _resized(self, request: Request, saved: SavedPosition) -> SavedPosition:
        """Return a steered mix's state, with the rest of the epoch in today's batches.

        A fixed epoch has no such state, as it is drawn and divided all at once.
        """
        sizes = (ast.literal_eval(saved["settings"][name]) for name in _SIZES)
        trial = self._at(with_sizes(request, *sizes), saved)
        trial._steering, part = cast(SteeredEpoch, trial._steered).rest()
        trial._planner = trial._latest = None
        rounds = trial._rounds(request)
        cast(SteeredEpoch, rounds.epoch).begin(request.order is not Order.GIVEN, part)
        state = rounds.state(is_finished=False)
        return state | {"epoch": saved["epoch"], "rows": saved["rows"]}


def with_sizes(request: Request, rows: int | None, tokens: int | None) -> Request:
    """Return a request for such batches. Under a budget, shuffled rows go by length."""
    order = Order.SHUFFLED if tokens is None else Order.BY_LENGTH
    if request.order is Order.GIVEN:
        order = Order.GIVEN
    return dataclasses.replace(request, max_rows=rows, max_tokens=tokens, order=order)


def _other_loader(cause: str) -> ValueError:
    return ValueError(
        f"the state cannot be loaded, because {cause}\nUse the same data and settings, "
        "or pass restart_epoch=True, to begin the state's epoch as things are now"
    )


def _refuse_adapt(toward: str) -> NoReturn:
    raise ValueError(
        "BatchLoader cannot follow a mix with adapt, which needs fairseq's trainer to "
        "probe the model. Use fairseq-train, or give the mix fixed or scheduled weights"
    )
