"""The mixes of a run that have ``adapt``: when each decides, and on which rows."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from fairseq.logging import metrics

from fairseq_ext.core.errors import printable
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.quotas import Branch, Leaf, When
from fairseq_ext.core.rules import Adapt, Weights
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.epochs.ranks import are_one_job, gathered
from fairseq_ext.epochs.steering import probes, weights
from fairseq_ext.epochs.steering.context import Target
from fairseq_ext.epochs.steering.drawing import Drawing
from fairseq_ext.epochs.steering.rule import MOST_UPSAMPLING, Adapted
from fairseq_ext.planning.plan import plan_of
from fairseq_ext.resume.changes import Carryover
from fairseq_ext.resume.saved import SavedAdapt
from fairseq_ext.workers import Job, make_batches

logger = logging.getLogger(__name__)

_TARGET_ROWS = 2  # The target's probe has this many times the rows of a member's.
_MOST_LOGGED = 20


@dataclasses.dataclass
class _AdaptingMix:
    #: What its members' names begin with, such as "german/"; "" for the outermost mix.
    path: str
    branch: Branch
    rule: Weights
    settings: Adapt
    target: Target
    state: Adapted

    @property
    def weights(self) -> dict[str, float]:
        names = (f"{self.path}{name}" for name in self.rule.names)
        return dict(zip(names, self.state.weights, strict=True))


class Adapting:
    """Holds the weights of each mix that has ``adapt``, and sets new ones when due.

    Args:
        carryover: Is told what becomes of each saved weight.
    """

    def __init__(
        self,
        drawing: Drawing,
        target_of: Callable[[str], Target],
        saved: dict[str, SavedAdapt],
        carryover: Carryover,
    ) -> None:
        self._drawing = drawing
        self._mixes: list[_AdaptingMix] = []
        for path, branch in drawing.mix.quota_tree.adapting():
            rule = branch.rule
            if not isinstance(rule, Weights) or rule.adapt is None:
                continue
            given = branch.weights(rule, self._sizes(branch).tolist(), When(1))
            total = sum(given)
            start = [float(weight / total) for weight in given]
            target, state = target_of(rule.adapt.toward), Adapted(start, start)
            self._mixes.append(
                _AdaptingMix(path, branch, rule, rule.adapt, target, state)
            )
            if path in saved:
                self._restore(self._mixes[-1], saved[path], carryover)

    def _restore(
        self, mix: _AdaptingMix, saved: SavedAdapt, carryover: Carryover
    ) -> None:
        mix.state, kept = weights.restored(mix.rule, mix.state.start, saved)
        for name, weight in zip(mix.rule.names, mix.state.weights, strict=True):
            note = f"keeps adapt's weight {weight:.3f}"
            if name not in kept:
                note = f"starts from the recipe's weight {weight:.3f}"
                carryover.is_reweighed |= weight > 0
            elif (was := saved["members"][name]["weight"]) != weight:
                note = (
                    f"keeps adapt's weight {was:.3f}, which is {weight:.3f} in this mix"
                )
            carryover.weights[f"{mix.path}{name}"] = note

    def state(self) -> dict[str, SavedAdapt]:
        return {
            mix.path: weights.saved_form(mix.rule, mix.state) for mix in self._mixes
        }

    def when(self, update: int) -> When:
        adapted = {mix.branch: mix.state.weights for mix in self._mixes}
        return When(self._drawing.epoch, update, adapted)

    @property
    def intervals(self) -> list[int]:
        """The ``every`` of each mix."""
        return [mix.settings.every for mix in self._mixes]

    def _sizes(self, branch: Branch) -> np.ndarray:
        estimate = self._drawing.mix.windows.estimate
        return np.array(branch.sizes(When(1), estimate), float)

    def log_metrics(self) -> None:
        with metrics.aggregate("train_inner"):
            for mix in self._mixes:
                for name, weight in mix.weights.items():
                    key = f"weight/{printable(name)}"
                    metrics.log_scalar(key, weight, 0, 2200, round=6)

    def decide(self, trainer: Any, update: int, ranks: int) -> None:
        """Set new weights for each mix that is due. All ranks must call this."""
        for mix in self._mixes:
            every, last = mix.settings.every, mix.state.decided
            if update // every == last // every:
                continue
            # The count of updates goes back after --reset-optimizer.
            state = (
                self._decided(trainer, mix, update, ranks) if update > last else None
            )
            mix.state = dataclasses.replace(state or mix.state, decided=update)
            if state is not None:
                found = sorted(mix.weights.items(), key=lambda pair: -pair[1])
                shown = [f"{printable(n)} {w:.3f}" for n, w in found[:_MOST_LOGGED]]
                if len(found) > len(shown):
                    shown.append(f"{len(found) - len(shown)} more")
                logger.info(
                    "update %d: adapt set the weights: %s", update, ", ".join(shown)
                )

    def _decided(
        self, trainer: Any, mix: _AdaptingMix, update: int, ranks: int
    ) -> Adapted | None:
        """Probe the members. Return the new state, or None to leave the weights."""
        drawing, branch, state = self._drawing, mix.branch, mix.state
        quotas, sizes = drawing.epoch_quotas(self.when(update)), self._sizes(branch)
        if not quotas[branch.leaves].any():
            return None  # A mix above has switched this one off.
        caps = MOST_UPSAMPLING * sizes / sizes.sum()
        if mix.rule.max_passes is not None:
            # Weight beyond the cap must not pile up, so start from the real shares.
            passes = [quotas[c.leaves].sum() / max(c.rows, 1) for c in branch.children]
            shares = np.maximum(passes * sizes / (passes @ sizes), 1e-9)
            state = dataclasses.replace(state, weights=shares.tolist())
            caps = float(mix.rule.max_passes) * sizes / (passes @ sizes)
        key, count = key_of(drawing.request.seed, mix.path, update), mix.settings.rows
        probed = [number for number, weight in enumerate(state.start) if weight]
        rows = np.random.default_rng(key).permutation(mix.target.rows)
        scores = np.full(len(sizes), np.nan)
        scores[probed] = probes.agreements(
            trainer,
            self._batches(mix.target.view, rows[: _TARGET_ROWS * count], 1),
            [
                self._probe(branch.children[n], quotas, count, key_of(key, n))
                for n in probed
            ],
            key,
        )
        if np.isnan(scores).all():
            return None
        # All take rank 0's result, since another kind of CPU may round differently.
        own = state.after(scores, caps, mix.settings)
        decided: Adapted = gathered(own, ranks if are_one_job(ranks) else 1)[0]
        return decided

    def _probe(
        self, member: Branch | Leaf, quotas: np.ndarray, count: int, key: int
    ) -> Iterator[Any]:
        """Return batches of random rows of a member, mixed as the member mixes them."""
        drawing, rng = self._drawing, np.random.default_rng(key)
        odds = quotas[member.leaves] + 1e-9 * drawing.sizes[member.leaves]
        corpora = rng.choice(member.leaves, count, p=odds / odds.sum())
        rows = drawing.starts[corpora] + rng.integers(drawing.sizes[corpora])
        return self._batches(drawing.view, rows, drawing.epoch)

    def _batches(
        self, view: DatasetView, rows: np.ndarray, epoch: int
    ) -> Iterator[Any]:
        request = dataclasses.replace(self._drawing.request, row_multiple=1)
        plan = plan_of(view, rows, request, epoch)
        if view.supports_prefetch:
            view.prefetch_rows(plan.indices, epoch)
        for number in range(len(plan)):
            yield from make_batches(
                view, Job(epoch, request.seed, [plan.batch(number)])
            )
