"""A corpus whose noise can be read back, loaded by the stock tasks and by ours."""

from argparse import Namespace

import numpy as np
import torch
from fairseq import options, tasks
from fairseq.data import Dictionary

from support.corpora import config, write_recipe, write_rows

WORDS = 3000
#: Ids below this begin a word, and the others continue one.
FIRST_SUFFIX = 2000
FIRST_TAG = 4 + WORDS
MASK = FIRST_TAG + 2


def write_corpus(folder, lines, lengths):
    """Write folders de and zh, whose tokens seldom recur, with some blank lines."""
    dictionary, rng = Dictionary(), np.random.default_rng(0)
    for id in range(4, 4 + WORDS):
        symbol = f"{'▁' * (id < FIRST_SUFFIX)}{'wжλש'[id % 4]}{id}"
        dictionary.add_symbol(symbol, 100 if id < 104 else 1)
    for tag in "[de]", "[zh]":
        dictionary.add_symbol(tag, 0)
    for language in "de", "zh":
        rows = []
        for _ in range(lines):
            ids = 4 + rng.choice(WORDS, rng.integers(*lengths), replace=False)
            ids[0] = rng.integers(4, FIRST_SUFFIX)
            rows.append(torch.tensor([*ids, 2] if rng.random() > 0.05 else [2]))
        write_rows(folder / language / "train", rows, vocabulary=MASK + 1)
        dictionary.save(str(folder / language / "dict.txt"))
    dictionary.save(str(folder / "dict.txt"))
    return folder


def _task_config(name, folder, recipe):
    arch = "roberta" if "masked" in name else "bart_base"
    line = f"{folder} --task {name} --arch {arch}"
    if name == "multilingual_denoising":
        return options.parse_args_and_arch(options.get_training_parser(), line.split())
    if name.startswith("ext_"):
        line += f" --recipe {write_recipe(folder, recipe or 'train: {binarized: .}')}"
    return config(line).task


def task_of(name, folder, recipe=None, **flags):
    """Set up a task with its training split. Flags are given as their settings."""
    cfg = _task_config(name, folder, recipe)
    if "denoising" in name:
        flags = {"replace_length": 1, "rotate": 0.0, **flags}
    for setting, value in flags.items():
        setattr(cfg, setting, value)
    task = tasks.setup_task(cfg)
    if name == "masked_lm":
        task.args = Namespace()  # Stock reads it for whole words, but never sets it.
    task.load_dataset("train")
    return task


def pairs_of(dataset):
    """Return each row's source and target, as arrays."""
    dataset.set_epoch(1)
    rows = range(len(dataset))
    torch.manual_seed(0)
    if hasattr(dataset, "__getitems__"):
        samples = dataset.__getitems__(list(rows))
    else:
        samples = [dataset[row] for row in rows]
    field = "source" if "source" in samples[0] else "net_input.src_tokens"
    return [(sample[field].numpy(), sample["target"].numpy()) for sample in samples]
