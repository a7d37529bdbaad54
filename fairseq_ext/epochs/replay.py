"""Planning a round again, from what the journal says of it."""

from __future__ import annotations

import dataclasses

import numpy as np

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.epochs.epoch import Dealing, Round
from fairseq_ext.epochs.journal import Facts
from fairseq_ext.epochs.steering.drawing import Drawing, RoundQuotas
from fairseq_ext.epochs.steering.epoch import planned_round
from fairseq_ext.planning.plan import Plan, Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.resume.cursors import Cursors
from fairseq_ext.resume.describing import replays
from fairseq_ext.resume.position import Position


def check_of(planner: Planner, plan: Plan) -> str:
    """Return a hash of a round's batches, and of the data that they are read from."""
    view, epoch = planner.view, plan.epoch
    data = planner.dataset.split_settings or view.checksum(epoch)
    return digest(plan.fingerprint, data, replays(view, epoch))[:12]


def replayed(planner: Planner, facts: Facts) -> Round:
    """Return the round, from the step on at which its launch took it up."""
    saved, ranks = facts["round"], facts["launch"]["ranks"]
    request, epoch = Request.from_dict(facts["request"]), saved["epoch"]
    planner.enter(epoch)
    if planner.mix is not None and "quotas" in saved:
        cursors = Cursors(planner.mix, np.array(saved["cursors"]))
        cursors.firsts = np.array(saved["firsts"])
        cursors.owed = [np.array(rows, np.int64) for rows in saved["owed"]]
        plan, spans, steps = planned_round(
            Drawing(planner.mix, planner.view, request, epoch, cursors),
            RoundQuotas(saved["quotas"], [], saved["batches"], saved["key"]),
            Dealing(ranks=ranks, grouped=saved["grouped"]),
            saved["shuffle"],
        )
        _check(planner, plan, saved["check"])
        done = saved["steps_done"]
        return Round(plan, spans[done * ranks :], steps - done)
    if "cursors" in saved:
        planner.start_at(epoch, np.array(saved["cursors"]))
    names = (field.name for field in dataclasses.fields(Position))
    position = Position.from_dict({name: saved[name] for name in names})
    plan = planner.plan(request, epoch)
    if plan.owners is not None:
        plan = plan.split(position.ranks)
    _check(planner, plan, saved["check"])
    spans = position.remaining_spans(plan, ranks)
    return Round(plan, spans, -(-len(spans) // ranks))


def _check(planner: Planner, plan: Plan, expected: str) -> None:
    if check_of(planner, plan) != expected:
        raise ValueError(
            f"epoch {plan.epoch} has other rows now than it had in training, though no "
            "file that the journal lists has changed. Use the versions of fairseq-ext, "
            "of fairseq and of your own code that training used, and seed any "
            "`python` source"
        )
