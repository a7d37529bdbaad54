"""A tiny language model, and its rows and its loss on a recipe."""

import torch
from fairseq import tasks
from fairseq.logging import metrics

from support.corpora import config, iterator

LM = (
    "--task ext_language_modeling --arch transformer_lm --decoder-layers 1 "
    "--decoder-embed-dim 16 --decoder-input-dim 16 --decoder-output-dim 16 "
    "--decoder-ffn-embed-dim 16 --decoder-attention-heads 2 --tokens-per-sample 24"
)


def spelled(task, split="train"):
    words = task.source_dictionary
    return [
        tuple(" ".join(words[token] for token in row[f]) for f in ("source", "target"))
        for row in task.dataset(split)
    ]


def untrained(raw, recipe, flags=""):
    cfg = config(raw.arguments(recipe, f"{LM} {flags}"))
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(0)
    model = task.build_model(cfg.model).eval()
    return task, model, task.build_criterion(cfg.criterion)


def validated(task, model, criterion):
    with metrics.aggregate(new_root=True) as meters:
        logs = [
            task.valid_step(batch, model, criterion)[2]
            for batch in iterator(task, "valid").next_epoch_itr(shuffle=False)
        ]
        task.reduce_metrics(logs, criterion)
    return meters.get_smoothed_values()
