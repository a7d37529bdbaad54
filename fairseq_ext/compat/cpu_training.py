"""Lets several ranks train on the CPU with fairseq's default flags.

In 0.12.2 and main, call_main starts one process for each GPU and joins them with NCCL,
and DistributedFairseqModel names a GPU to torch's DistributedDataParallel even for a
model on the CPU.
"""

import functools
from typing import Any

import torch

from .overlay import Overlay
from .source import mentions

_WRAPPING = "fairseq.models.distributed_fairseq_model"


def wrap_models_on_cpu() -> bool:
    """Leaves the device out where the model is on the CPU, as torch requires."""
    if not mentions(_WRAPPING, "device_ids=[args.device_id]"):
        return False
    from fairseq.models import distributed_fairseq_model as wrapping

    wrapper_class = wrapping.DistributedDataParallel

    def wrap(module: torch.nn.Module, **options: Any) -> Any:
        if all(parameter.is_cpu for parameter in module.parameters()):
            options.update(device_ids=None, output_device=None)
        return wrapper_class(module, **options)

    wrapping.DistributedDataParallel = wrap
    return True


def start_ranks_on_cpu() -> bool:
    """With ``--cpu``, starts ``--distributed-world-size`` ranks, joined by gloo."""
    if not mentions("fairseq.distributed.utils", "torch.cuda.device_count()"):
        return False
    from fairseq.distributed import utils

    call_main = utils.call_main

    @functools.wraps(call_main)
    def call_main_on_any_device(cfg: Any, main: Any, **kwargs: Any) -> Any:
        ranks, library = cfg.distributed_training, utils.torch
        if cfg.common.cpu and ranks.distributed_backend == "nccl":
            ranks.distributed_backend = "gloo"
        # With an address or a port, the world may span several machines.
        is_local = ranks.distributed_init_method is None and ranks.distributed_port <= 0
        count = ranks.distributed_world_size
        if cfg.common.cpu and is_local and count > 1:
            cuda = Overlay(
                torch.cuda, {"device_count": lambda: count, "set_device": _no_device}
            )
            utils.torch = Overlay(library, {"cuda": cuda})
        try:
            return call_main(cfg, main, **kwargs)
        finally:
            utils.torch = library

    utils.call_main = call_main_on_any_device
    return True


def _no_device(device: int) -> None:
    """A rank on the CPU has no GPU to select."""
