"""Running fairseq's real commands, each in a process of its own.

The processes are forked from a server that has imported fairseq, which saves seconds
for each. ``torchrun`` starts its own.
"""

import importlib
import json
import multiprocessing
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from fairseq import checkpoint_utils

ROOT = Path(__file__).resolve().parents[2]
PLUGIN = ROOT / "fairseq_ext"
RECORDER = Path(__file__).parent / "recorder"
SCRIPTS = sysconfig.get_path("scripts")
TIMEOUT = 400

TRANSFORMER = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 "
    "--decoder-embed-dim 32 --encoder-ffn-embed-dim 64 --decoder-ffn-embed-dim 64 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2"
)
ROBERTA = (
    "--arch roberta --encoder-layers 1 --encoder-embed-dim 32 "
    "--encoder-ffn-embed-dim 64 --encoder-attention-heads 2"
)
OPTIMIZER = "--optimizer adam --lr 5e-3 --cpu --log-format json --no-epoch-checkpoints"

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["fairseq", "torch._dynamo", "pyarrow.compute"])


def _main(argv, environment, folder, log, start_method):
    os.environ.update(environment)
    os.chdir(folder)
    with open(log, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    multiprocessing.set_start_method(start_method, force=True)
    sys.argv = argv
    if argv[0] == "fairseq-ext":
        module = importlib.import_module(f"fairseq_ext.cli.{argv[1]}")
        sys.exit(module.main(argv[2:]))
    name = argv[0].removeprefix("fairseq-").replace("-", "_")
    import logging

    logging.basicConfig(
        level="INFO", stream=sys.stdout, force=True, format="| %(name)s | %(message)s"
    )
    importlib.import_module(f"fairseq_cli.{name}").cli_main()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(line, *, cwd=".", env=None, ranks=1, start_method="fork", fails=False):
    """Run a command line, or one for each rank, and return all that it printed."""
    lines = [line] * ranks if isinstance(line, str) else line
    port, jobs = free_port(), []
    with tempfile.TemporaryDirectory() as logs:
        for rank, text in enumerate(lines):
            environment = {**os.environ, **(env or {})}
            if len(lines) > 1:  # What torchrun sets.
                text += f" --distributed-world-size {len(lines)}"
                environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
                environment.update(RANK=str(rank), LOCAL_RANK=str(rank))
                environment.update(WORLD_SIZE=str(len(lines)))
            log = Path(logs, str(rank))
            args = shlex.split(text), environment, os.path.abspath(cwd), log
            process = _server.Process(target=_main, args=(*args, start_method))
            process.start()
            jobs.append((process, log))
        for process, _ in jobs:
            process.join(TIMEOUT)
            process.kill()
        output = "".join(log.read_text() for _, log in jobs)
    codes = [process.exitcode for process, _ in jobs]
    assert None not in codes, f"it hung:\n{output[-3000:]}"
    assert all(bool(code) == fails for code in codes), f"{codes}\n{output[-6000:]}"
    return output


def torchrun(line, *, nodes=1, per_node=2, env=None, fails=False):
    """Run a command under the real torchrun, on loopback."""
    port, world = free_port(), nodes * per_node
    line = f"{SCRIPTS}/{line} --distributed-world-size {world}"
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            subprocess.Popen(
                shlex.split(
                    f"{sys.executable} -m torch.distributed.run --nnodes {nodes} "
                    f"--node-rank {node} --nproc-per-node {per_node} --master-addr "
                    f"127.0.0.1 --master-port {port} --no-python {line}"
                ),
                env={**os.environ, **(env or {})},
                stdout=log,
                stderr=log,
            )
            for node in range(nodes)
        ]
        try:
            codes = [process.wait(TIMEOUT) for process in processes]
        finally:
            for process in processes:
                process.terminate()
        log.seek(0)
        output = log.read()
    assert all(bool(code) == fails for code in codes), output[-6000:]
    return output


def train(line, folder, *, launch=run, kill_after=None, **options):
    """Train, saving in ``folder``. Return the batches that the trainer received."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    record = folder / f"record{len(list(folder.glob('record*')))}"
    env = {"RECORD": str(record)}
    if kill_after is not None:
        env["KILL_AFTER"], options["fails"] = str(kill_after), True
    flags = f"--user-dir {RECORDER} --save-dir {folder} --num-workers 0 {OPTIMIZER}"
    data, _, rest = line.partition(" ")
    output = launch(f"fairseq-train {data} {flags} {rest}", env=env, **options)
    (folder / "log").write_text(output)
    batches = [
        json.loads(text)
        for path in folder.glob(f"{record.name}.*.jsonl")
        for text in path.read_text().splitlines()
    ]
    return sorted(batches, key=lambda batch: (batch["update"], batch["rank"]))


def rows_of(batches, epoch=None):
    return [r for b in batches for r in b["rows"] if epoch in (None, b["epoch"])]


def checkpoint(folder):
    return checkpoint_utils.load_checkpoint_to_cpu(f"{folder}/checkpoint_last.pt")


def updates(folder):
    return checkpoint(folder)["optimizer_history"][-1]["num_updates"]


def same_weights(first, second):
    ours, theirs = checkpoint(first)["model"], checkpoint(second)["model"]
    # 0.12.2 keeps copies for a fused path, which only loading fills in.
    names = [n for n in ours if n.endswith((".weight", ".bias"))]
    return bool(names) and all(torch.equal(ours[n], theirs[n]) for n in names)


def logged(output, tag="valid"):
    """Return the JSON statistics that fairseq logged under a tag."""
    marker = f"| {tag} | {{"
    lines = [line for line in output.splitlines() if marker in line]
    return [json.loads(line[line.index("{") :]) for line in lines]
