"""The journal: a file from which the batches of any update can be planned again.

It is only ever appended to. A line of JSON says which facts have changed, and is
followed by a dot for each update that was handed out from there on. So a run that is
killed loses nothing, and a plain mix needs little more than a byte for each update.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairseq_ext.cache.fingerprint import digest

JOURNAL_VERSION = 1

#: Plain values, in sections. Each launch begins with all of them:
#:
#: - ``launch``: its ``id``, its ``parent``, the flags, the recipe and the skips.
#: - ``data``: the epoch for which the split was loaded, and each file's hash.
#: - ``request`` and ``round``: what replay.py needs to plan a round again.
#: - ``at``: the ``update`` and the ``turn`` so far, and the next ``step`` of the round.
Facts = dict[str, dict[str, Any]]


def journal_name(suffix: str = "") -> str:
    """Return the file's name, for a run with this ``--checkpoint-suffix``."""
    return f"fairseq-ext{suffix}.journal"


@dataclass
class Entry:
    """Some updates that took consecutive steps of one round."""

    facts: Facts
    count: int
    #: Whether this user's training wrote it into this very file. See ``_seal``.
    is_own: bool

    @property
    def launch(self) -> dict[str, Any]:
        return self.facts["launch"]

    @property
    def updates(self) -> range:
        """Their numbers, as fairseq logs them."""
        first: int = self.facts["at"]["update"] + 1
        return range(first, first + self.count)


def _seal(launch: dict[str, Any], file: os.stat_result) -> str:
    """Return a hash that no longer holds once the launch is edited or copied."""
    return digest(json.dumps(launch, sort_keys=True), file.st_ino)


def read_journal(path: Path) -> list[Entry]:
    """Return all entries, even those that a resume has replaced since."""
    status, entries = path.stat(), list[Entry]()
    facts, is_own = Facts(), False
    for line in path.read_bytes().splitlines():
        if not line.strip(b"."):
            if facts and line:
                entries.append(Entry(facts, len(line), is_own))
            continue
        try:
            changes = {name: dict(own) for name, own in json.loads(line).items()}
        except (ValueError, TypeError, AttributeError):
            facts = {}  # The line was cut short. Only a new launch can be relied on.
            continue
        if launch := changes.get("launch"):
            if launch.get("version") != JOURNAL_VERSION:
                raise ValueError(f"{path} is from a later release. Upgrade fairseq-ext")
            is_own = launch.pop("seal", None) == _seal(launch, status)
            facts, is_own = changes, is_own and status.st_uid == os.geteuid()
        elif facts:
            facts = {name: own | changes.get(name, {}) for name, own in facts.items()}
    return entries


def history(entries: Sequence[Entry], launch: str) -> list[Entry]:
    """Return the updates that lead up to a launch's last one, in order.

    A launch's ``parent`` wrote the checkpoint that it resumed. What the parent trained
    after that is left out, and so are the updates that fairseq dropped.
    """
    kept, wanted, stop = [], [launch], sys.maxsize
    for entry in reversed(entries):
        if entry.launch["id"] in wanted:
            wanted = [entry.launch["id"], entry.launch["parent"]]
            if (first := entry.updates.start) < stop:
                kept.append(replace(entry, count=min(entry.count, stop - first)))
                stop = first
    return kept[::-1]


class Journal:
    """Appends to a journal.

    Raises:
        BlockingIOError: Another process is writing to it.
    """

    def __init__(self, path: Path) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            # Unlike flock's, this lock is not held on by a killed run's workers.
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems have no locks at all.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise BlockingIOError(f"another run is writing to {path}") from None
        self._written: Facts = {}

    def write(self, entry: Entry) -> None:
        """Begin an entry. Only the facts that have changed take room."""
        before, changes = self._written, entry.facts
        if entry.launch == before.get("launch"):
            each = {
                name: {k: v for k, v in own.items() if before[name].get(k) != v}
                for name, own in entry.facts.items()
            }
            changes = {name: own for name, own in each.items() if own}
        elif entry.is_own:
            seal = _seal(entry.launch, os.fstat(self._file.fileno()))
            changes = {**changes, "launch": {**entry.launch, "seal": seal}}
        line = json.dumps(changes, separators=(",", ":"))
        self._file.write(f"\n{line}\n{'.' * entry.count}".encode())
        self._written = entry.facts

    def add_update(self) -> None:
        self._file.write(b".")
