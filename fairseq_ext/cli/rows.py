"""``fairseq-ext rows``: show the lines that some updates trained on."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from fairseq import tasks

from fairseq_ext.cli.user_dir import import_user_dir
from fairseq_ext.cli.verify import add_run_argument, changed_files, read_run
from fairseq_ext.core.errors import printable
from fairseq_ext.core.files import full_path
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.epochs.journal import Entry
from fairseq_ext.epochs.replay import replayed
from fairseq_ext.epochs.skipping import update_numbers
from fairseq_ext.planning.plan import Request
from fairseq_ext.recipe.nodes import Function
from fairseq_ext.recipe.nodes.contents import values_in
from fairseq_ext.resume.changes import listed
from fairseq_ext.tasks import run
from fairseq_ext.tasks.checkpoint import trust
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.row_text import batch_texts
from fairseq_ext.tasks.settings import RECIPE_TEXT, RunSettings
from fairseq_ext.tasks.splits import corpus_names

Row = dict[str, Any]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext rows",
        description="Show the file, the line and the text of each row that some "
        "updates trained on. It needs neither the model nor a GPU.",
    )
    add_run_argument(parser)
    parser.add_argument(
        "--update",
        required=True,
        action="append",
        metavar="LIST",
        help="the updates, by their numbers in the log, as in 55,60-64",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, a row a line")
    parser.add_argument(
        "--user-dir",
        metavar="DIR",
        help="your own task's plugin, if the run was copied",
    )
    return parser


def _entries_of(
    entries: Sequence[Entry], updates: Sequence[int]
) -> list[tuple[Entry, list[int]]]:
    """Return the entries that have some ascending updates, each with its own."""
    starts = [entry.updates.start for entry in entries]
    found: dict[int, list[int]] = {}
    numbers = np.searchsorted(starts, updates, "right") - 1
    for update, number in zip(updates, numbers.tolist(), strict=True):
        if number >= 0 and "round" not in entries[number].facts:
            raise ValueError(
                f"update {update} cannot be traced, because its task formed its own "
                "batches. Give the task a recipe, for later updates to be"
            )
        if number < 0 or update not in entries[number].updates:
            raise ValueError(
                f"the journal has no update {update}. Its first is {starts[0]}, and "
                f"its last is {entries[-1].updates[-1]}"
            )
        found.setdefault(number, []).append(update)
    return [(entries[number], own) for number, own in found.items()]


def _loaded_task(entry: Entry, user_dir: str | None) -> RecipeTask:
    """Set up the task as the entry's launch did, and load its training split.

    A journal may be a stranger's, so the code that it names runs only if this user's
    own training wrote it, or if the user allows that.
    """
    launch, is_trusted = entry.launch, entry.is_own or trust.is_trusted()
    cfg = run.config_from(launch["flags"])
    settings = RunSettings(cfg)
    settings.remember("common", RECIPE_TEXT, launch["recipe"])
    own_dir = settings.get("common", "user_dir", "")
    import_user_dir(
        user_dir or (own_dir if is_trusted and os.path.exists(own_dir) else None)
    )
    name = settings.get("task", "_name")
    if not issubclass(tasks.TASK_REGISTRY.get(name, object), RecipeTask):
        raise ValueError(
            f"the run's task {name} came from the plugin {own_dir or 'of a program'}. "
            "If you trust that plugin, give it with --user-dir"
        )
    function = next(values_in(settings.recipe, Function), None)
    if function and not is_trusted:
        raise ValueError(
            f"this journal was copied or edited, and its recipe would run "
            f"{function.name}. If you trust it, set {trust.TRUST_SWITCH}=1"
        )
    task: RecipeTask = tasks.setup_task(cfg)
    task.ext_schema.restore_planning_state(launch["schema"])
    task.load_dataset(
        task.ext_splits.training_name,
        epoch=entry.facts["data"]["epoch"],
        combine=True,
        data_selector=None,
        tpu=False,
    )
    return task


def _rows_of(task: RecipeTask, entry: Entry, updates: Sequence[int]) -> Iterator[Row]:
    facts, ranks = entry.facts, entry.launch["ranks"]
    dataset = task.dataset(task.ext_splits.training_name)
    request = Request.from_dict(facts["request"])
    planner = task.ext_iterators.planner(dataset, request)
    round_, update_freq = replayed(planner, facts), facts["round"]["update_freq"]
    plan, view, names = round_.plan, planner.view, corpus_names(dataset)
    dealt = [round_.batches_of(rank, ranks, update_freq) for rank in range(ranks)]
    for update, rank in itertools.product(updates, range(ranks)):
        step = facts["at"]["step"] + entry.updates.index(update) * update_freq
        for span in dealt[rank][step : step + update_freq]:
            if not len(rows := plan.rows(span[None])):
                continue
            texts = batch_texts(task, view, rows, plan.epoch, request.seed)
            places = _places(view, rows, plan.epoch)
            corpora = view.corpus_of(rows, plan.epoch).tolist()
            for corpus, (first, *others), text in zip(
                corpora, places, texts, strict=True
            ):
                clip = {"audio": first.pop("audio")} if "audio" in first else {}
                yield {
                    "update": update,
                    "rank": rank,
                    "corpus": names[corpus],
                    **first,
                    **({"others": others} if others else {}),
                    "text": clip | text,
                }


def _places(view: DatasetView, rows: np.ndarray, epoch: int) -> Iterator[list[Row]]:
    """Yield the lines that each row is made of, without repeats."""
    places = view.places(rows, Uses(epoch))
    entries = zip(places.files, places.lines.tolist(), places.clips, strict=True)
    for count in places.counts.tolist():
        own = dict.fromkeys(itertools.islice(entries, count))
        yield [_place(*entry) for entry in own]


def _place(file: str | None, line: int, clip: str | None) -> Row:
    if file is None:
        return {"file": None, "line": None, "row": line}
    place: Row = {"file": full_path(file), "line": line}
    return place if clip is None else {**place, "audio": clip}


def _as_text(row: Row) -> str:
    def where(place: Row) -> str:
        if place["file"] is None:
            return f"row {place['row']} of a source that names no file"
        return f"{place['file']}, line {place['line']}"

    head = f"update {row['update']}, rank {row['rank']}, {row['corpus']}: {where(row)}"
    if others := row.get("others"):
        head += f", and {len(others)} more up to {where(others[-1])}"
    return printable(head) + listed([f"{f}: {text}" for f, text in row["text"].items()])


def _as_json(row: Row) -> str:
    """Keep the letters of every script, but spell out what a terminal would obey."""
    line = json.dumps(row, ensure_ascii=False)
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)


def traced_rows(
    entries: Sequence[Entry], updates: Sequence[int], user_dir: str | None = None
) -> Iterator[Row]:
    """Yield the rows of some ascending updates: by update, then rank, then batch."""
    wanted = _entries_of(entries, updates)
    if changed := changed_files([entry for entry, _ in wanted]):
        raise ValueError(
            f"the rows cannot be found again in other data:{listed(changed)}\nPut back "
            "the files that training read"
        )
    loads = itertools.groupby(wanted, lambda w: (w[0].launch["id"], w[0].facts["data"]))
    for _, group in loads:
        own = list(group)
        with _working_in(own[0][0].launch["folder"]):
            task = _loaded_task(own[0][0], user_dir)
            for entry, numbers in own:
                yield from _rows_of(task, entry, numbers)


@contextlib.contextmanager
def _working_in(folder: str) -> Iterator[None]:
    """Let the run's relative paths mean what they did."""
    before = os.getcwd()
    os.chdir(folder if os.path.isdir(folder) else before)
    try:
        yield
    finally:
        os.chdir(before)


def main(argv: list[str]) -> int:
    args, output = _parser().parse_args(argv), sys.stdout
    updates = update_numbers(",".join(args.update), "--update")
    entries = read_run(args.run)
    user_dir = args.user_dir and run.absolute(args.user_dir)
    logging.disable(logging.WARNING)  # Training has said all that there is to say.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for row in traced_rows(entries, updates, user_dir):
                print(_as_json(row) if args.json else _as_text(row), file=output)
    finally:
        logging.disable(logging.NOTSET)
    return 0
