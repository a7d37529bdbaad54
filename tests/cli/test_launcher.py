import os
import subprocess
import sys
from pathlib import Path

import pytest

import fairseq_ext
from fairseq_ext.cli.launcher import path
from fairseq_ext.cli.launcher.main import main

PROGRAM = str(Path(sys.executable).with_name("fairseq-ext"))


def fail_with(monkeypatch, error):
    def command(argv):
        raise error

    monkeypatch.setattr(path, "main", command)


def test_path_prints_the_user_dir_without_importing_torch():
    result = subprocess.run(
        [PROGRAM, "path"],
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
    )
    assert Path(result.stdout.strip()).samefile(Path(fairseq_ext.__file__).parent)
    assert "argparse" in result.stderr and "torch" not in result.stderr


@pytest.mark.slow
def test_a_command_does_not_begin_with_what_importing_fairseq_prints(tmp_path):
    command = [PROGRAM, "demo", "--files-only", "--dir", tmp_path / "toy"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.startswith("Wrote toy corpora")
    assert "tensorboardX" not in result.stderr
    assert "fairscale" not in result.stderr


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("fairseq-ext 0.")


def test_with_no_command_all_are_listed(capsys):
    assert main([]) == 2
    listing = capsys.readouterr().err
    for command in ("setup", "path", "demo", "preview", "vocab", "vectors"):
        assert f"\n  {command} " in listing


def test_help_after_a_command_is_the_commands_own(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["setup", "--help"])
    assert "usage: fairseq-ext setup" in capsys.readouterr().out


def test_an_unknown_command_lists_the_choices(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["setpu"])
    assert "preview" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [ValueError, OSError, ImportError])
def test_a_users_error_is_one_message(monkeypatch, capsys, kind):
    fail_with(monkeypatch, kind("no such corpus"))
    assert main(["path"]) == 1
    assert capsys.readouterr() == ("", "fairseq-ext path: error: no such corpus\n")


def test_the_traceback_can_be_had(monkeypatch):
    fail_with(monkeypatch, ValueError("no such corpus"))
    monkeypatch.setenv("FAIRSEQ_EXT_TRACEBACK", "1")
    with pytest.raises(ValueError, match="no such corpus"):
        main(["path"])


def test_a_bug_keeps_its_traceback(monkeypatch):
    fail_with(monkeypatch, KeyError("source"))
    with pytest.raises(KeyError):
        main(["path"])


def test_a_reader_that_stops_early_is_no_error_message():
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run([PROGRAM, "path"], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (1, b"")
