"""``fairseq-ext setup``: installs fairseq if it is missing, and checks it."""

import argparse
import subprocess
import sys
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from .old_pip import old_pip

_FAIRSEQ = "fairseq==0.12.2"

# fairseq's requirements, without torch and torchaudio. This package already requires
# torch. Installing torchaudio would replace that torch with the one that torchaudio
# was built for, and fairseq needs torchaudio only to compute speech features.
_REQUIREMENTS = [
    "bitarray",
    "cffi",
    "cython",
    "hydra-core>=1.0.7,<1.1",
    "omegaconf<2.1",
    "regex",
    "sacrebleu>=1.4.12",
    "tqdm",
]
# fairseq needs these old versions. Other programs in the environment may need newer.
_OLD_SERIES = {"hydra-core": "1.0", "omegaconf": "2.0", "antlr4-python3-runtime": "4.8"}
_NEVER_REPLACED = ["numpy", "pip", "torch"]


def main(argv: list[str]) -> int:
    """Installs fairseq if it is missing, and raises if it does not work."""
    argparse.ArgumentParser(
        prog="fairseq-ext setup",
        description=f"Install {_FAIRSEQ} unless a fairseq is installed already, then "
        "check that it works. Your fairseq, torch, NumPy and pip are never replaced.",
    ).parse_args(argv)
    spec = find_spec("fairseq")
    with tempfile.TemporaryDirectory(prefix="fairseq-ext-") as scratch:
        # A spec with no origin is just a folder called fairseq, not the package.
        if spec is None or spec.origin is None:
            _install(Path(scratch))
        else:
            print(f"Keeping the fairseq in {Path(spec.origin).parent}", flush=True)
        _check(Path(scratch))
    return 0


def _install(scratch: Path) -> None:
    _refuse_downgrades()
    print(f"Installing {_FAIRSEQ}; compiling it takes about a minute.", flush=True)
    pins = scratch / "constraints.txt"
    versions = {name: _version(name) for name in _NEVER_REPLACED}
    pins.write_text("".join(f"{name}=={v}\n" for name, v in versions.items() if v))
    install = [*old_pip(scratch), "install", "--quiet", "--no-warn-conflicts"]
    # fairseq goes last, so that after any failure it is still missing and a second
    # run starts over.
    if subprocess.call([*install, "--constraint", str(pins), *_REQUIREMENTS]):
        raise OSError(
            "pip could not install fairseq's requirements; its reason is above. "
            "Check that it can reach a package index, and run this again."
        )
    # The build has to stay isolated: if fairseq's setup.py (0.12.2) can import torch,
    # it compiles files that its source package does not ship.
    if subprocess.call([*install, "--no-deps", _FAIRSEQ]):
        raise OSError(
            f"pip could not install {_FAIRSEQ}; its reason is above. Building it takes "
            "a C++ compiler and Python's headers (on Debian, g++ and python3-dev). "
            "Install those and run this again, or use conda-forge's fairseq."
        )


def _refuse_downgrades() -> None:
    clashes = {
        name: f"{name} {series} (you have {version})"
        for name, series in _OLD_SERIES.items()
        if (version := _version(name)) and not f"{version}.".startswith(f"{series}.")
    }
    if clashes:
        raise ValueError(
            f"{_FAIRSEQ} needs {', '.join(clashes.values())}, and changing that could "
            "break your other programs. Use a new virtual environment, or first run: "
            f"pip uninstall {' '.join(clashes)}"
        )


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _check(scratch: Path) -> None:
    # A new process runs the start-up hook, as fairseq's commands do. It runs in an
    # empty folder, so that it imports the installed packages and not a nearby clone.
    result = subprocess.run(
        [sys.executable, "-m", f"{__package__}.check"],
        cwd=scratch,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        details = "\n".join(result.stderr.splitlines()[-15:])
        raise ImportError(
            f"fairseq is installed for {sys.executable}, but does not work:\n\n"
            f"{details}\n\nRepair it, or run `pip uninstall fairseq` and then "
            f"`fairseq-ext setup` to get {_FAIRSEQ}."
        )
    print(result.stdout.splitlines()[-1])
