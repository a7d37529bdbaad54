"""Finds or borrows a pip that can install fairseq.

pip 24.1 and later reject omegaconf 2.0.5 and 2.0.6, the only ones that fairseq can
use, for the invalid requirement ``PyYAML>=5.1.*``.
"""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

_LAST_USABLE = (24, 0)
_QUIET = ["--disable-pip-version-check"]


def old_pip(scratch: Path) -> list[str]:
    """Returns a command that runs pip 24.0 or older on this environment.

    Args:
        scratch: A temporary folder. A borrowed pip goes there, never into the
            environment, and the command works for as long as the folder lasts.
    """
    own = _own_version()
    if own is not None and own <= _LAST_USABLE:
        return [sys.executable, "-m", "pip", *_QUIET]
    wanted = "pip=={}.{}".format(*_LAST_USABLE)
    target = scratch / "old-pip"
    install = _pip_install(sys.executable) if own else _install_without_pip(scratch)
    if subprocess.call([*install, "--quiet", "--target", str(target), wanted]):
        raise OSError(
            f"could not fetch {wanted}, which installs fairseq from a temporary "
            "folder; the reason is above. Check that you can reach a package index, "
            "and run this again."
        )
    # pip's own way to run one copy of itself without putting it on sys.path.
    return [sys.executable, str(target / "pip" / "__pip-runner__.py"), *_QUIET]


def _own_version() -> tuple[int, ...] | None:
    try:
        version = metadata.version("pip")
    except metadata.PackageNotFoundError:
        return None
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _pip_install(python: str) -> list[str]:
    # --no-user, because `user = true` in pip's settings cannot go with --target.
    return [python, "-m", "pip", *_QUIET, "install", "--no-user", "--no-warn-conflicts"]


def _install_without_pip(scratch: Path) -> list[str]:
    """An install command for an environment with no pip, such as uv makes."""
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    helper = scratch / "venv"
    if subprocess.call([sys.executable, "-m", "venv", str(helper)]):
        raise OSError(
            f"{sys.executable} has no pip and could not create an environment with "
            "one. Install pip or uv, and run this again."
        )
    return _pip_install(str(helper / "bin" / "python"))
