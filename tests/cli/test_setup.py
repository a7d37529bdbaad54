"""`fairseq-ext setup`, as far as it goes without a package index."""

import os
import subprocess
import sys
import venv
from importlib import metadata, util
from pathlib import Path

import pytest

from fairseq_ext.cli.launcher.main import main

PACKAGE = Path(__file__).resolve().parents[2] / "fairseq_ext"


class BareEnvironment:
    """A virtual environment that holds only this project, and cannot download."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.packages,) = folder.glob("lib/python*/site-packages")
        (self.packages / "fairseq_ext").symlink_to(PACKAGE)
        (self.packages / "_fairseq_ext_launcher").symlink_to(PACKAGE / "cli/launcher")

    def record(self, name, version):
        """Lists a distribution as installed."""
        info = self.packages / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (info / "METADATA").write_text(text)

    def add_pip(self, version):
        """Links in the pip that is running the tests, listed as `version`."""
        spec = util.find_spec("pip") or pytest.skip("there is no pip to link")
        (self.packages / "pip").symlink_to(Path(spec.origin).parent)
        self.record("pip", version)

    def run(self, command):
        code = "from _fairseq_ext_launcher.main import main; raise SystemExit(main())"
        offline = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
        return subprocess.run(
            [self.folder / "bin/python", "-c", code, command],
            cwd=self.folder,
            env=offline,
            capture_output=True,
            text=True,
        )


@pytest.fixture
def bare(tmp_path):
    return BareEnvironment(tmp_path)


def installed():
    return {(d.name, d.version) for d in metadata.distributions()}


@pytest.mark.slow
def test_an_installed_fairseq_is_kept_and_checked(capsys):
    before = installed()
    assert main(["setup"]) == 0
    kept, ready = capsys.readouterr().out.splitlines()
    assert kept.startswith("Keeping the fairseq in")
    assert ready.startswith("Ready: fairseq 0.12") and sys.version[:4] in ready
    assert installed() == before


def test_a_fairseq_that_does_not_work_is_reported_and_kept(bare):
    # The real fairseq, with none of its requirements.
    for name in ("fairseq", "fairseq_cli"):
        (bare.packages / name).symlink_to(Path(util.find_spec(name).origin).parent)
    result = bare.run("setup")
    assert result.returncode == 1
    assert "does not work" in result.stderr and "No module named" in result.stderr
    assert (bare.packages / "fairseq").is_symlink()


def test_without_fairseq_path_works_and_other_commands_give_the_fix(bare):
    assert bare.run("path").stdout == f"{bare.packages / 'fairseq_ext'}\n"
    result = bare.run("demo")
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert message.endswith("run: fairseq-ext setup")


def test_a_newer_hydra_is_not_downgraded(bare):
    bare.record("hydra-core", "1.3.2")
    bare.record("omegaconf", "2.0.6")
    result = bare.run("setup")
    assert result.returncode == 1
    assert "needs hydra-core 1.0 (you have 1.3.2)" in result.stderr
    assert result.stderr.endswith("pip uninstall hydra-core\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pip", "step"),
    [
        ("24.0", "could not install fairseq's requirements"),
        ("24.1", "could not fetch pip==24.0"),
    ],
)
def test_only_a_strict_pip_borrows_another_and_a_failure_is_clean(bare, pip, step):
    bare.add_pip(pip)
    before = sorted(bare.packages.iterdir())
    result = bare.run("setup")
    assert result.returncode == 1
    assert step in result.stderr and "Traceback" not in result.stderr
    assert sorted(bare.packages.iterdir()) == before
