"""Who may read the cache.

It holds the text of users' corpora, whose own files may be private. So it is its
owner's alone, whatever the umask, unless its folder is a group's.
"""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path


def is_groups(folder: Path) -> bool:
    """Say whether a folder is set up for the members of a group to work in."""
    mode = folder.stat().st_mode
    # In a sticky folder, such as /tmp, users may not touch each other's files.
    if not mode & stat.S_IWGRP or mode & stat.S_ISVTX:
        return False
    # One that anyone may write to is nobody's, unless it hands its group down.
    return not mode & stat.S_IWOTH or bool(mode & stat.S_ISGID)


def set_permissions(path: Path) -> None:
    """Keep a new file or folder to its owner, or to the group of the folder above."""
    own, shared = (0o700, 0o2770) if path.is_dir() else (0o600, 0o640)
    mode = own
    # Not every file system has permissions, and we may not be of that group.
    with contextlib.suppress(OSError):
        if is_groups(path.parent):
            # Our own group may be a far larger one, such as `users`.
            os.chown(path, -1, path.parent.stat().st_gid)
            mode = shared
    with contextlib.suppress(OSError):
        path.chmod(mode)
