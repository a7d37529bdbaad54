"""``fairseq-ext prepare``: fill the cache, so that training starts at once."""

from __future__ import annotations

import argparse
import contextlib
import sys

from fairseq import tasks
from tqdm import tqdm

from fairseq_ext.cache.entries import progress_bar
from fairseq_ext.cli.preview import training_config
from fairseq_ext.cli.shards import add_shard_flag
from fairseq_ext.core.errors import errors_from, printable
from fairseq_ext.recipe.nodes import Recipe
from fairseq_ext.recipe.preparing import CachingJob, jobs_of, share_of, unfinished
from fairseq_ext.tasks.checks.verdict import Checks, stop_for
from fairseq_ext.tasks.mixin import RecipeTask


def _own_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext prepare",
        usage="%(prog)s DATA --task TASK --recipe FILE [--shard I/N] [options]",
        description="Read and tokenise a recipe's files into the cache. It takes the "
        "arguments of fairseq-train; the model and the batch size may be left out.",
        allow_abbrev=False,
    )
    add_shard_flag(parser, "files")
    return parser


def _say(text: str) -> None:
    tqdm.write(printable(text) + "\n", end="")  # One write: shards share stdout.
    sys.stdout.flush()


def _count(jobs: list[CachingJob]) -> int:
    return len({file for job in jobs for file in job.files})


def _prepare(task: RecipeTask, recipe: Recipe, shard: int, shards: int) -> None:
    jobs = jobs_of(recipe, task.ext_schema)
    mine = share_of(jobs, shard, shards)
    pending, name = unfinished(mine), f"shard {shard}/{shards}: " * (shards > 1)
    total = sum(job.size for job in pending)
    with progress_bar(f"{name}preparing", "", total) as bar:
        for number, job in enumerate(pending, 1):
            job.run()
            bar.update(job.size)
            more = f" and {len(job.files) - 1:,} more" * (len(job.files) > 1)
            _say(f"{name}[{number}/{len(pending)}] {job.files[0]}{more}")
    _say(
        f"{name}prepared {_count(pending):,} files; "
        f"{_count(mine) - _count(pending):,} were in the cache already"
    )
    if uncached := unfinished(pending):
        corpus = uncached[0].readings[0].corpus
        _say(
            f"corpus {corpus.name!r} will be tokenised again in every run: its "
            "tokenizer, `preprocess` or `augment` function needs a `cache_key`"
        )
    # The shard that ends last builds the entries that need all the files.
    if shards > 1 and (left := unfinished(jobs)):
        _say(f"{name}{_count(left):,} files are left to the other shards")
        return
    for split in recipe.splits:
        corpora = task.load_dataset(split).corpora.values()
        for loaded in task.ext_splits.loaded_corpora(split):
            if loaded.clips is not None:  # Training checks only a sample of a manifest.
                with errors_from(loaded.node.context):
                    loaded.clips.check_all()
        _say(f"{name}{split} is ready: {sum(map(len, corpora)):,} rows")
    _check(task, recipe)


def _check(task: RecipeTask, recipe: Recipe) -> None:
    """Run training's checks, which caches their results, and then on all corpora."""
    splits = task.ext_splits
    if splits.training_name not in recipe.splits:
        return
    is_combined = bool(splits.settings.get("dataset", "combine_valid_subsets"))
    for split in splits.validation_names:
        if is_combined or split not in recipe.splits:
            with contextlib.suppress(FileNotFoundError):  # It may be made later.
                task.load_dataset(split, combine=is_combined)
    checks = Checks(splits, recipe, splits.training_name)
    stop_for(checks.faults() or checks.faults(of_any_size=True), recipe)


def main(argv: list[str]) -> int:
    own, rest = _own_parser().parse_known_args(argv)
    cfg = training_config(rest, "fairseq-ext prepare", needs_batch_size=False)
    task = tasks.setup_task(cfg.task)
    recipe = task.ext_schema.settings.recipe if isinstance(task, RecipeTask) else None
    if recipe is None:
        raise ValueError(
            "give --recipe, and a --task that takes one, such as ext_translation"
        )
    _prepare(task, recipe, *own.shard)
    return 0
