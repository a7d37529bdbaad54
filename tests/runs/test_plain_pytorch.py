"""The walk-through of docs/pytorch.md, with its own commands."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support.commands import ROOT, TIMEOUT, free_port, run

# A thread of gloo's that outlives the script may abort Python's exit, but seldom does.
# Linux lists a thread for a moment after it has been joined, so this asks many times.
CHECK_THREADS = """
import subprocess

listing = f"cat /proc/{os.getpid()}/task/*/comm"
assert any("gloo" not in subprocess.getoutput(listing) for _ in range(1000))
"""


def torchrun(command):
    arguments = shlex.split(command.removeprefix("torchrun "))
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return subprocess.Popen(
        [*launcher, "--master-port", str(free_port()), *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def kill(process):
    """Kill torchrun and its ranks, which it starts in sessions of their own."""
    if process.poll() is None:
        files = Path(f"/proc/{process.pid}/task").glob("*/children")
        ranks = [int(pid) for file in files for pid in file.read_text().split()]
        for pid in [process.pid, *ranks]:
            os.kill(pid, signal.SIGKILL)


def output_of(command, kill_at=None):
    """Run to the end, or to the first line that has ``kill_at``."""
    lines = []
    with torchrun(command) as process:
        watchdog = threading.Timer(TIMEOUT, kill, [process])
        watchdog.start()
        for line in process.stdout:
            lines.append(line)
            if kill_at and kill_at in line:
                kill(process)
                break
        watchdog.cancel()
    output = "".join(lines)
    assert process.returncode == (-signal.SIGKILL if kill_at else 0), output[-4000:]
    return output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc")
def test_killed_on_two_ranks_and_resumed_on_three(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = (ROOT / "scripts/examples/plain_pytorch/train.py").read_text()
    Path("train.py").write_text(script + CHECK_THREADS)
    page, names, launches = (ROOT / "docs/pytorch.md").read_text(), {}, []
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if language == "yaml":
            Path(code.split()[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "text":
            shown = code
        elif code.startswith("torchrun"):
            launches.append(code.strip())
        else:
            run(code.strip())

    first = output_of(launches[0], kill_at="saved")
    second = output_of(launches[1])
    assert "epoch 1:" not in first
    assert re.search(r"resuming after update [24]0, on 3 ranks", second)
    assert shown in second
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", first + second)]
    assert losses[-1] < losses[0] < 3  # An untrained model has over 4.
