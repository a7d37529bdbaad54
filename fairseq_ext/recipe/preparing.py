"""The work of filling the cache for a recipe, divided into jobs by file."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.cache.sharing import CacheMode, NotReadyError, cache_mode
from fairseq_ext.core.errors import errors_from
from fairseq_ext.formats.tables.conditions import is_ranked
from fairseq_ext.formats.tables.table import TooManyBadRowsError
from fairseq_ext.recipe.building.columns import tests_of
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.building.sources import Sources
from fairseq_ext.recipe.nodes import FilesNode, Node, Recipe


class CorpusFiles(NamedTuple):
    """How one corpus reads the files of a job."""

    sources: Sources
    corpus: FilesNode
    #: The corpus with those files alone.
    shard: FilesNode
    #: The `ignore` of each filter that will compare its rows, and so needs hashes.
    comparisons: Sequence[tuple[str, ...]]

    def run(self) -> None:
        # The share of bad rows is judged later, over the whole corpus.
        with errors_from(self.corpus.context), contextlib.suppress(TooManyBadRowsError):
            original = self.sources.open_files(self.shard, labels=False).original
            if original is not None:
                for ignore in self.comparisons:
                    original.cache_hashes(ignore)

    def is_done(self) -> bool:
        try:
            with cache_mode(CacheMode.LOOK):
                self.run()
        except NotReadyError:
            return False
        return True


class CachingJob(NamedTuple):
    """Caching a table or a pair of files, for every corpus that reads it."""

    files: list[Path]
    readings: list[CorpusFiles]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def run(self) -> None:
        for reading in self.readings:
            reading.run()


def jobs_of(recipe: Recipe, schema: Schema) -> list[CachingJob]:
    """Return the jobs, alike in every process, however far the work has got."""
    comparisons = _comparisons(recipe)
    jobs: dict[frozenset[Path], CachingJob] = {}
    seen: set[str] = set()
    for split, root in recipe.splits.items():
        sources = Sources(schema, split)
        for node in (node for node in root.walk() if isinstance(node, FilesNode)):
            ignored = sorted(comparisons.get(node, ()))
            for shard, files in _shards(sources, node):
                # Files that two splits slice, or that a mix lists twice, are read once.
                key = repr((shard.set_keys(lambda key: key.cached), ignored))
                if key not in seen:
                    seen.add(key)
                    job = jobs.setdefault(frozenset(files), CachingJob(files, []))
                    job.readings.append(CorpusFiles(sources, node, shard, ignored))
    return list(jobs.values())


def _comparisons(recipe: Recipe) -> dict[Node, set[tuple[str, ...]]]:
    """Return the ``ignore`` of each filter that compares a corpus's rows, by corpus."""
    found: dict[Node, set[tuple[str, ...]]] = {}
    for node in (node for node in recipe.walk() if node.filter.compares_rows):
        held_out = [recipe.splits[s] for s in node.held_out if s in recipe.splits]
        for corpus in (c for root in (node, *held_out) for c in root.corpora()):
            found.setdefault(corpus, set()).add(tuple(node.filter.ignore))
    return found


def _shards(
    sources: Sources, node: FilesNode
) -> Iterator[tuple[FilesNode, list[Path]]]:
    with errors_from(node.context):
        shards = sources.reader.by_files(node)
        own_tests = tests_of(node, in_columns=False).values()
    if node.sampling is not None or any(map(is_ranked, own_tests)):
        # A row's sampled pieces, and its rank, depend on the whole corpus.
        yield node, [file for _, files in shards for file in files]
    else:
        yield from shards


def unfinished(jobs: Sequence[CachingJob]) -> list[CachingJob]:
    """Return the jobs that the cache lacks, each with only its missing readings."""
    left = []
    for job in jobs:
        if readings := [reading for reading in job.readings if not reading.is_done()]:
            left.append(CachingJob(job.files, readings))
    return left


def share_of(jobs: Sequence[CachingJob], shard: int, shards: int) -> list[CachingJob]:
    """Deal the jobs out, the largest first, each to the shard that has least so far."""
    loads, mine = [(0, number) for number in range(min(shards, len(jobs)))], []
    for size, job in sorted(((j.size, j) for j in jobs), key=lambda pair: -pair[0]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + size + 1, number))
        if number == shard:
            mine.append(job)
    return mine
