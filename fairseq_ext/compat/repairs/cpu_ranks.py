"""Lets several ranks train on the CPU with fairseq's default flags.

fairseq assumes a GPU for each rank in four places, which the functions here patch.
"""

import functools
import pickle
from typing import Any

import torch
import torch.distributed as dist

from ..overlay import Overlay
from ..source import mentions

_UTILS = "fairseq.distributed.utils"
_WRAPPING = "fairseq.models.distributed_fairseq_model"
#: all_gather_list puts the length of each rank's data before the data.
_HEADER_BYTES = 4


def start_ranks_on_cpu() -> bool:
    """With ``--cpu``, start ``--distributed-world-size`` ranks and join them by gloo.

    call_main (0.12.2 and main) starts one process for each GPU, and uses NCCL.
    """
    if not mentions(_UTILS, "torch.cuda.device_count()"):
        return False
    from fairseq.distributed import utils

    call_main = utils.call_main

    @functools.wraps(call_main)
    def call_main_on_any_device(cfg: Any, main: Any, **kwargs: Any) -> Any:
        ranks, original_torch = cfg.distributed_training, utils.torch
        if cfg.common.cpu and ranks.distributed_backend == "nccl":
            ranks.distributed_backend = "gloo"
        # With an address or a port, the ranks may be on several machines.
        is_local = ranks.distributed_init_method is None and ranks.distributed_port <= 0
        count = ranks.distributed_world_size
        if cfg.common.cpu and is_local and count > 1:
            cuda = {"device_count": lambda: count, "set_device": lambda device: None}
            utils.torch = Overlay(original_torch, {"cuda": Overlay(torch.cuda, cuda)})
        try:
            return call_main(cfg, main, **kwargs)
        finally:
            utils.torch = original_torch

    utils.call_main = call_main_on_any_device
    return True


def allow_torchrun_without_gpu() -> bool:
    """Let torchrun start ranks on a machine with no GPU.

    _infer_torch_distributed_launch_init (main) picks a device by taking the rank modulo
    the number of GPUs, and so divides by zero, even with ``--cpu``.
    """
    if not mentions(_UTILS, "% torch.cuda.device_count()"):
        return False
    from fairseq.distributed import utils

    infer = utils._infer_torch_distributed_launch_init

    @functools.wraps(infer)
    def infer_with_or_without_gpu(cfg: Any) -> None:
        try:
            infer(cfg)
        except ZeroDivisionError:
            cfg.device_id = 0  # For any other id, the caller selects a CUDA device.
            cfg.distributed_no_spawn = True

    utils._infer_torch_distributed_launch_init = infer_with_or_without_gpu
    return True


def wrap_models_on_cpu() -> bool:
    """Name no device to torch's DistributedDataParallel for a model on the CPU.

    DistributedFairseqModel (0.12.2 and main) always names a GPU, which torch refuses.
    """
    if not mentions(_WRAPPING, "device_ids=[args.device_id]"):
        return False
    from fairseq.models import distributed_fairseq_model as wrapping

    wrapper_class = wrapping.DistributedDataParallel

    def wrap(module: torch.nn.Module, **options: Any) -> torch.nn.Module:
        if all(parameter.is_cpu for parameter in module.parameters()):
            options.update(device_ids=None, output_device=None)
        return wrapper_class(module, **options)

    wrapping.DistributedDataParallel = wrap
    return True


def gather_without_gpu() -> bool:
    """Exchange the logs that cannot be summed, as wav2vec's, through torch.

    all_gather_list (0.12.2 and main) keeps its buffer in CUDA memory. The buffer's size
    limit is kept, so that a trial on the CPU fails where a run on GPUs would.
    """
    if not mentions(_UTILS, "torch.cuda.ByteTensor"):
        return False
    from fairseq.distributed import utils

    on_gpu = utils.all_gather_list

    @functools.wraps(on_gpu)
    def all_gather_list(data: Any, group: Any = None, max_size: int = 16384) -> Any:
        # Checked on each call: at import, the check could start CUDA before a fork.
        if torch.cuda.is_available():
            return on_gpu(data, group, max_size)
        size = _HEADER_BYTES + len(pickle.dumps(data))
        if size > max_size:
            raise ValueError(
                f"encoded data size ({size}) exceeds max_size ({max_size}). Raise "
                "--all-gather-list-size"
            )
        group = utils.get_global_group() if group is None else group
        gathered = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, data, group=group)
        return gathered

    utils.all_gather_list = all_gather_list
    return True
