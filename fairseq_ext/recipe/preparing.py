"""The work of filling the cache for a recipe, cut into jobs of one file each."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.cache.sharing import NotReadyError, Patience, with_patience
from fairseq_ext.core.errors import errors_from
from fairseq_ext.formats.streams import list_files
from fairseq_ext.formats.tables.table import TooManyBadRowsError
from fairseq_ext.recipe.build.schema import Schema
from fairseq_ext.recipe.build.sources import Sources
from fairseq_ext.recipe.nodes import Node, Recipe


class Job(NamedTuple):
    """Caching the files of ``part``, which is some or all of the corpus ``node``."""

    sources: Sources
    node: Node
    part: Node
    files: list[Path]
    #: Whether a filter will compare its rows.
    is_compared: bool

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def run(self) -> None:
        # The share of bad rows is judged later, over the whole corpus.
        with errors_from(self.node.context), contextlib.suppress(TooManyBadRowsError):
            original = self.sources.fill(self.part)
            if self.is_compared:
                _ = original.hashes

    def is_done(self) -> bool:
        try:
            with with_patience(Patience.LOOK):
                self.run()
        except NotReadyError:
            return False
        return True


def jobs_of(recipe: Recipe, schema: Schema) -> list[Job]:
    """Return the jobs, alike in every process, however far the work has got."""
    compared = set()
    for node in recipe.walk():
        if node.filter.compares_rows:
            names = [name for name in node.held_out if name in recipe.splits]
            roots = [node, *(recipe.splits[name] for name in names)]
            compared |= {id(below) for root in roots for below in root.walk()}
    jobs: dict[str, Job] = {}
    for split, root in recipe.splits.items():
        sources = Sources(schema, split)
        for node in (n for n in root.walk() if n.kind in ("text", "records")):
            with errors_from(node.context):
                for part, files in _parts(sources, node):
                    job = Job(sources, node, part, files, id(node) in compared)
                    # A file that two splits slice, or a mix lists twice, is one job.
                    key = repr(part.set_keys(lambda key: key.cached))
                    if job.is_compared or key not in jobs:
                        jobs[key] = job
    return list(jobs.values())


def _parts(sources: Sources, node: Node) -> Iterator[tuple[Node, list[Path]]]:
    if node.kind == "text":
        groups = sources.text_groups(node)
    else:
        groups = {file: [file] for file in list_files(node.options["records"])}
    # What is sampled depends on a row's number, so those files go in order.
    if node.options.get("sampling") is not None:
        yield node, [file for files in groups.values() for file in files]
        return
    for name, files in groups.items():
        yield (
            dataclasses.replace(node, paths=[name]),
            files,
        )


def share_of(jobs: Sequence[Job], shard: int, shards: int) -> list[Job]:
    """Deal the jobs out, the largest first, each to the shard that has least so far."""
    loads, mine = [(0, number) for number in range(min(shards, len(jobs)))], []
    for size, job in sorted(((j.size, j) for j in jobs), key=lambda pair: -pair[0]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + size + 1, number))
        if number == shard:
            mine.append(job)
    return mine


def whole_corpus(job: Job) -> Job:
    """Return the job for all of a corpus, which release 0.1.0 cached as one entry."""
    return job._replace(part=job.node, is_compared=False)
