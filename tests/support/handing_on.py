"""Checkpoints of untrained models, and their use, without a process of their own."""

import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq_cli.interactive import make_batches

from fairseq_ext.adopt.writing import write_checkpoint
from support.commands import TRANSFORMER
from support.corpora import config


def training_task(folder, flags="--task ext_translation -s de -t en", arch=TRANSFORMER):
    """Return the task for the folder's mix.yaml and vocab, and its config."""
    cfg = config(f"{folder / 'vocab'} {flags} --recipe {folder / 'mix.yaml'} {arch}")
    return tasks.setup_task(cfg.task), cfg


def save_model(folder, *args):
    """Write vocab/model.pt, as training would before its first update."""
    task, cfg = training_task(folder, *args)
    task.load_dataset("train")
    weights = task.build_model(cfg.model).state_dict()
    write_checkpoint(task, cfg, weights, folder / "vocab/model.pt")
    return task


def read_state(folder):
    return torch.load(folder / "vocab/model.pt", weights_only=True)


def interactive(folder, flags="", task="ext_translation"):
    """Do what fairseq-interactive does; return a function from a line to symbols."""
    data, path = folder / "vocab", folder / "vocab/model.pt"
    line = f"{data} --task {task} --path {path} --batch-size 1 {flags}"
    parser = options.get_interactive_generation_parser()
    args = options.parse_args_and_arch(parser, line.split())
    cfg = convert_namespace_to_omegaconf(args)
    task = tasks.setup_task(cfg.task)
    task.load_state_dict(checkpoint_utils.load_checkpoint_to_cpu(path)["task_state"])
    steps = task.build_tokenizer(cfg.tokenizer), task.build_bpe(cfg.bpe)

    def encode(line):
        for step in filter(None, steps):
            line = step.encode(line)
        return line

    def read(line):
        [batch] = make_batches([line], cfg, task, None, encode)
        return symbols(task, batch.src_tokens[0])

    read.task = task
    return read


def symbols(task, ids):
    return " ".join(task.source_dictionary[index] for index in ids.tolist())
