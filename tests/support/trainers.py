"""fairseq's trainer in this process, for tests that look inside an update."""

import torch
from fairseq import tasks
from fairseq.trainer import Trainer

from fairseq_ext.epochs.steering import probes
from support.corpora import config


def transformer(width, layers):
    return "--arch transformer --share-all-embeddings " + " ".join(
        f"--{side}-layers {layers} --{side}-embed-dim {width} "
        f"--{side}-ffn-embed-dim {4 * width} --{side}-attention-heads 4"
        for side in ("encoder", "decoder")
    )


def trained(folder, flags, updates=2, bf16=False):
    """Return a trainer after some updates on a folder, and the batches that follow."""
    cfg = config(
        f"{folder} --task ext_translation --batch-size 2 --optimizer adam --lr 1e-4 "
        f"--num-workers 0 --distributed-world-size 1 --fp16-init-scale 4 {flags}"
    )
    # As fairseq-hydra-train sets it. The flag --bf16 would also ask for a TPU.
    cfg.common.bf16 = bf16
    torch.manual_seed(0)
    task = tasks.setup_task(cfg.task)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    trainer = Trainer(cfg, task, model, criterion)
    batches = list(trainer.get_train_iterator(epoch=1).next_epoch_itr())
    for batch in batches[:updates]:
        trainer.train_step([batch])
    assert trainer.get_num_updates() == updates
    return trainer, batches[updates:]


def probe(trainer, batches):
    """Probe three members: the target's own batches, another two, and one."""
    target = batches[:2]
    return probes.agreements(trainer, target, [target, batches[2:4], batches[4:5]], 1)


def parameters_of(trainer):
    """Count the parameters that train. 0.12.2 has unused copies in its encoder."""
    used = (p for p in trainer.get_model().parameters() if p.grad is not None)
    return sum(parameter.numel() for parameter in used)
