"""The mixes of a run that have ``adapt``: when each decides, and on which rows."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from fairseq.logging import metrics

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.quotas import Branch, When
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.epochs.ranks import are_one_job, gathered
from fairseq_ext.epochs.report import printable
from fairseq_ext.epochs.steering import probes
from fairseq_ext.epochs.steering.rounds import Rounds, plan_of
from fairseq_ext.epochs.steering.rule import MOST_UPSAMPLING, Adapted
from fairseq_ext.workers import Job, make_batches

logger = logging.getLogger(__name__)

_TARGET_ROWS = 2  # As a multiple of a corpus's.
_MOST_LOGGED = 20


class Target(NamedTuple):
    """The rows that a mix is steered toward."""

    view: DatasetView
    rows: np.ndarray

    @classmethod
    def of(cls, view: DatasetView, names: list[str], corpus: str) -> Target:
        """Return a split's rows; with ``corpus``, those of that corpus or inner mix."""
        rows = np.arange(len(view))
        if corpus:
            is_meant = np.array([f"{n}/".startswith(f"{corpus}/") for n in names])
            if not is_meant.any():
                raise ValueError(
                    f"it has no corpus {corpus!r}. Its corpora are {', '.join(names)}"
                )
            rows = rows[is_meant[view.corpus_of(rows, 1)]]
        if not len(rows):
            raise ValueError("it has no rows")
        return cls(view, rows)


class Adapting:
    """Holds the weights of each mix that has ``adapt``, by the prefix of its names."""

    def __init__(
        self, rounds: Rounds, target_of: Callable[[str], Target], saved: dict[str, Any]
    ) -> None:
        self._rounds, self._mixes = rounds, dict(rounds.mix.quota_tree.adapting())
        self._targets, self._states = {}, {}
        for path, mix in self._mixes.items():
            rule: Any = mix.rule
            self._targets[path] = target_of(rule.adapt.toward)
            given = mix.weights(rule, self._sizes(mix).tolist(), When(1))
            total = sum(given)
            start = [float(weight / total) for weight in given]
            state = Adapted(**saved.get(path, {"start": [], "weights": []}))
            # A user who has changed the weights or the corpora means them.
            is_same = len(state.start) == len(start) and np.allclose(state.start, start)
            self._states[path] = state if is_same else Adapted(start, start)

    def state(self) -> dict[str, Any]:
        return {path: dataclasses.asdict(own) for path, own in self._states.items()}

    def when(self, update: int) -> When:
        adapted = {self._mixes[p]: own.weights for p, own in self._states.items()}
        return When(self._rounds.epoch, update, adapted)

    def _every(self, path: str) -> int:
        return int(self._mixes[path].rule.adapt.every)  # type: ignore[union-attr]

    def next_decisions(self, update: int) -> list[int]:
        return [update - update % n + n for n in map(self._every, self._mixes)]

    def _sizes(self, mix: Branch) -> np.ndarray:
        return np.array(mix.sizes(When(1), self._rounds.mix.windows.estimate), float)

    def _weights(self, path: str) -> dict[str, float]:
        names = (f"{path}{name}" for name in self._mixes[path].rule.names)
        return dict(zip(names, self._states[path].weights, strict=True))

    def log_metrics(self) -> None:
        with metrics.aggregate("train_inner"):
            for path in self._mixes:
                for name, weight in self._weights(path).items():
                    metrics.log_scalar(f"weight/{name}", weight, 0, 2200, round=6)

    def decide(self, trainer: Any, update: int, rank: int, ranks: int) -> None:
        """Set new weights for each mix that is due. All ranks must call this."""
        for path, state in self._states.items():
            if update // self._every(path) == state.decided // self._every(path):
                continue
            if update > state.decided:  # Otherwise --reset-optimizer has gone back.
                state = self._decided(trainer, path, update, rank, ranks)
            self._states[path] = dataclasses.replace(state, decided=update)
            found = sorted(self._weights(path).items(), key=lambda pair: -pair[1])
            shown = [f"{printable(n)} {w:.3f}" for n, w in found[:_MOST_LOGGED]]
            shown += [f"{len(found) - len(shown)} more"] * (len(found) > len(shown))
            logger.info(
                "update %d: adapt set the weights: %s", update, ", ".join(shown)
            )

    def _decided(
        self, trainer: Any, path: str, update: int, rank: int, ranks: int
    ) -> Adapted:
        mix, state, rounds = self._mixes[path], self._states[path], self._rounds
        rule: Any = mix.rule
        quotas, sizes = rounds.epoch_quotas(self.when(update)), self._sizes(mix)
        if not quotas[mix.leaves].any():
            return state  # A mix above has switched it off.
        caps = MOST_UPSAMPLING * sizes / sizes.sum()
        if rule.max_passes is not None:
            # Weight that the cap refuses must not pile up, so start from what is had.
            passes = [quotas[c.leaves].sum() / max(c.rows, 1) for c in mix.children]
            had = np.maximum(passes * sizes / (passes @ sizes), 1e-9)
            state = dataclasses.replace(state, weights=had.tolist())
            caps = float(rule.max_passes) * sizes / (passes @ sizes)
        if not are_one_job(ranks):
            rank, ranks = 0, 1
        key = key_of(rounds.request.seed, path, update)
        mine = [n for n, weight in enumerate(state.start) if weight][rank::ranks]
        target, count = self._targets[path], rule.adapt.rows
        rows = np.random.default_rng(key).permutation(target.rows)
        found = probes.agreements(
            trainer,
            self._batches(target.view, rows[: _TARGET_ROWS * count], 1),
            (self._probe(mix.children[n], quotas, count, key_of(key, n)) for n in mine),
            key,
        )
        scores = np.full(len(sizes), np.nan)
        for part in gathered(dict(zip(mine, found, strict=True)), ranks):
            scores[list(part)] = list(part.values())
        if np.isnan(scores).all():
            logger.warning("update %d: adapt found no finite gradient to go by", update)
        # Rank 0's word holds: another kind of CPU may round differently.
        decided: Adapted = gathered(state.after(scores, caps, rule.adapt), ranks)[0]
        return decided

    def _probe(
        self, member: Any, quotas: np.ndarray, count: int, key: int
    ) -> Iterator[Any]:
        """Return batches of random rows of a member, mixed as it mixes them."""
        rounds, rng = self._rounds, np.random.default_rng(key)
        odds = quotas[member.leaves] + 1e-9 * rounds.sizes[member.leaves]
        corpora = rng.choice(member.leaves, count, p=odds / odds.sum())
        rows = rounds.starts[corpora] + rng.integers(rounds.sizes[corpora])
        return self._batches(rounds.view, rows, rounds.epoch)

    def _batches(
        self, view: DatasetView, rows: np.ndarray, epoch: int
    ) -> Iterator[Any]:
        request = dataclasses.replace(self._rounds.request, row_multiple=1)
        plan = plan_of(view, rows, request, epoch)
        if view.supports_prefetch:
            view.prefetch_rows(plan.indices, epoch)
        for number in range(len(plan)):
            yield from make_batches(
                view, Job(epoch, request.seed, [plan.batch(number)])
            )
