"""Describing a dataset that was built in Python, to notice that it has changed."""

from __future__ import annotations

from collections.abc import Iterator

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.quotas import Branch
from fairseq_ext.core.rules import Ratios, Schedule
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.mix.record import members, mix_in


def describe(dataset: DatasetView) -> dict[str, str]:
    """Return a dataset's checksums and the rules of its mix, each under a name."""
    if dataset.split_settings is not None:
        return dataset.split_settings
    if dataset.traits.unsized:
        return {}
    settings = {
        f"the data of {name}": f"{len(member):,} rows {data_hash(member)}"
        for name, member in members(dataset).items()
    }
    if (mix := mix_in(dataset)) is not None:
        settings["the order of the corpora"] = ", ".join(mix.names)
        settings.update(_rules(mix.quota_tree, ""))
    return settings


def data_hash(corpus: DatasetView) -> str:
    """Return a hash of its rows and, where that is only of a sample, of its files."""
    files = corpus.file_hashes()
    return f"#{corpus.checksum(1)}" + (f", files #{key_of(*files):x}" if files else "")


def replays(dataset: DatasetView, epoch: int) -> dict[str, str]:
    """Return a hash of the rows that each corpus's streams give in an epoch."""
    corpora = dataset.corpora.items()
    found = {name: ",".join(corpus.replays(epoch)) for name, corpus in corpora}
    return {name: digests for name, digests in found.items() if digests}


def _rules(mix: Branch, path: str) -> Iterator[tuple[str, str]]:
    rule, names = mix.rule, [f"{path}{name}" for name in mix.rule.names]
    if isinstance(rule, Ratios):
        for name, ratio in zip(names, rule.ratios, strict=True):
            yield f"the ratio of {name}", str(ratio)
    else:
        for name, weight in zip(names, rule.schedules or (), strict=False):
            yield f"the weight of {name}", _shown(weight)
        options = {
            "temperature": _shown(rule.temperature),
            "weight_by": "tokens" if rule.by_tokens else "rows",
            "schedule_by": "updates" if rule.by_updates else "epochs",
            "max_passes": str(rule.max_passes),
            "epoch_size": str(rule.epoch_size),
        }
        for option, value in options.items():
            yield f"{option} of {path.rstrip('/') or 'the mix'}", value
    for name, child in zip(names, mix.children, strict=True):
        if isinstance(child, Branch):
            yield from _rules(child, f"{name}/")


def _shown(steps: Schedule) -> str:
    if len(steps) == 1:
        return str(steps[0][1])
    return "{" + ", ".join(f"{at}: {value}" for at, value in steps) + "}"
