"""The folders in which entries are built, and removing those of killed builds.

Some shared file systems keep locks on each machine alone, so a free lock does not show
that a builder is gone. A folder's name therefore says whose it is:
``KEY.MACHINE.PROCESS.RANDOM.partial``.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import time
import uuid
from pathlib import Path

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.cache.folder import locked
from fairseq_ext.cache.sharing import NotReadyError

# Another machine's build counts as killed once it has written nothing for so long.
_ABANDONED_SECONDS = 86_400


def partial_folder(entry: Path) -> Path:
    """Return a name beside ``entry`` that no other process will use."""
    owner = f"{_machine()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
    return entry.with_name(f"{entry.name}.{owner}.partial")


def discard(entry: Path) -> None:
    """Remove an entry in such a way that no run finds only some of its files."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(entry.rename(partial_folder(entry)), ignore_errors=True)


def remove_leftovers(folder: Path, idle_seconds: float = _ABANDONED_SECONDS) -> None:
    """Remove the folders of killed builds. A build that is running holds its lock."""
    for name in os.listdir(folder):
        if name.endswith(".partial"):
            lock = locked(folder / name.partition(".")[0], wait=False)
            with contextlib.suppress(OSError, NotReadyError), lock:
                if _has_ended(name) or _idle_time(folder / name) > idle_seconds:
                    shutil.rmtree(folder / name, ignore_errors=True)


def _machine() -> str:
    return digest(socket.gethostname())[:8]


def _has_ended(name: str) -> bool:
    """Say whether a folder's builder is known to be gone."""
    match name.split("."):
        case [_, machine, process, _, _] if process.isdecimal():
            return machine == _machine() and not _is_running(int(process))
    return True  # The name is of no builder.


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # Signal 0 only asks whether it exists.
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _idle_time(folder: Path) -> float:
    times = [path.stat().st_mtime for path in (folder, *folder.iterdir())]
    return time.time() - max(times)
