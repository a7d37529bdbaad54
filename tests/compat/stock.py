"""Runs fairseq's own commands, with no --user-dir and no import of fairseq_ext.

Each run is forked from a server that has imported fairseq through the start-up hook:
as clean as a new process, without the seconds that the import takes.
"""

import gc
import multiprocessing
import os
import runpy
import shlex
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
# Building an optimizer imports torch._dynamo, which is as slow as fairseq itself.
_CONTEXT.set_forkserver_preload(["fairseq", "torch._dynamo"])

TRAIN = (
    "--cpu --optimizer adam --lr 1e-3 --num-workers 0 --log-format simple "
    # fairseq main drops a last batch that misses the multiple, even the only one.
    "--no-epoch-checkpoints --required-batch-size-multiple 1"
)
TRANSFORMER = (
    "--encoder-layers 1 --encoder-embed-dim 8 --encoder-ffn-embed-dim 8 "
    "--encoder-attention-heads 2 --decoder-layers 1 --decoder-embed-dim 8 "
    "--decoder-ffn-embed-dim 8 --decoder-attention-heads 2"
)


def run(command, arguments, *, cwd, **environment):
    """Runs `fairseq-COMMAND ARGUMENTS`, which must succeed; returns its output."""
    with tempfile.NamedTemporaryFile() as log:
        process = _CONTEXT.Process(
            target=_run,
            args=(command, shlex.split(arguments), cwd, environment, log.name),
        )
        process.start()
        process.join(timeout=120)
        process.kill()
        output = Path(log.name).read_text()
    assert process.exitcode == 0, output[-4000:]
    return output


def train_and_resume(arguments, *, cwd):
    """Takes one update, then another from the checkpoint in cwd/checkpoints."""
    run("train", f"{arguments} {TRAIN} --max-update 1", cwd=cwd)
    output = run("train", f"{arguments} {TRAIN} --max-update 2", cwd=cwd)
    assert_resumed(output)
    return output


def train_on_two_ranks(arguments, *, cwd):
    """Starts two ranks as torch.distributed.launch does; returns the first's output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])

    def start(rank):
        return run(
            "train",
            f"--local-rank={rank} {arguments} --distributed-world-size 2",
            cwd=cwd,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            WORLD_SIZE="2",
            RANK=rank,
        )

    with ThreadPoolExecutor() as pool:
        first, _ = pool.map(start, "01")
    return first


def assert_resumed(output):
    loaded = [line for line in output.splitlines() if "Loaded checkpoint" in line]
    assert loaded and "@ 1 updates" in loaded[0], output[-4000:]
    assert "num_updates: 2 >= max_update: 2" in output


def _run(command, arguments, cwd, environment, log):
    gc.disable()  # A collection would copy every page of the forked heap.
    os.environ.update(environment)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # Importing fairseq set up logging; the command has to be able to do so again.
    sys.modules["logging"].root.handlers.clear()
    sys.argv = [command, *arguments]
    runpy.run_module(f"fairseq_cli.{command}", run_name="__main__", alter_sys=True)
    assert "fairseq_ext" not in sys.modules
