"""``fairseq-ext verify``: compare today's files with those that a run trained on."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

from fairseq_ext.core.errors import printable
from fairseq_ext.core.plain_text import plural
from fairseq_ext.epochs.journal import Entry, history, journal_name, read_journal
from fairseq_ext.tasks.training_files import hash_of


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, metavar="SAVE_DIR", help="training's --save-dir, or a journal"
    )


def read_run(path: Path) -> list[Entry]:
    """Return the updates of the run in a folder, as its latest launch left them."""
    if path.is_file() and path.suffix != ".journal":
        raise ValueError(f"{path} is no journal. Give the run's --save-dir")
    file = path if path.is_file() else path / journal_name()
    if not file.is_file():
        others = sorted(map(str, path.glob(journal_name("*"))))
        raise FileNotFoundError(
            f"{path} has only the journals of runs with --checkpoint-suffix. Give one "
            f"of {', '.join(others)}"
            if others
            else f"{file} does not exist. Give the --save-dir of a run whose task "
            "takes recipes. Releases before 0.4.0 kept no journal"
        )
    if not (entries := read_journal(file)):
        raise ValueError(f"{file} holds no update")
    return history(entries, entries[-1].launch["id"])


def changed_files(entries: Sequence[Entry]) -> list[str]:
    """Return a line for each file that is not as some of these updates read it."""
    hash_today = functools.cache(_hash_if_present)
    readers: dict[str, list[Entry]] = {}
    files, changed = None, list[str]()
    for entry in entries:
        if entry.facts["data"]["files"] is not files:
            files = entry.facts["data"]["files"]
            changed = [path for path, was in files.items() if hash_today(path) != was]
        for path in changed:
            readers.setdefault(path, []).append(entry)
    return [
        f"{printable(path)} {'has changed' if hash_today(path) else 'is missing'} "
        f"since update {own[-1].updates[-1]}"
        for path, own in readers.items()
    ]


def _hash_if_present(path: str) -> str | None:
    return hash_of(Path(path)) if Path(path).is_file() else None


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext verify",
        description="Name each file that is not as training read it, and exit with 1 "
        "if there is any.",
    )
    add_run_argument(parser)
    entries = read_run(parser.parse_args(argv).run)
    if changed := changed_files(entries):
        print("\n".join(changed))
        return 1
    files = {path for entry in entries for path in entry.facts["data"]["files"]}
    first = entries[0].updates.start
    since = f", from update {first} on; the journal begins there" if first > 1 else ""
    print(f"all is as training read it: {plural(len(files), 'file')}{since}")
    if any(entry.launch["has_clips"] for entry in entries):
        print("the audio clips that they list were not compared")
    return 0
