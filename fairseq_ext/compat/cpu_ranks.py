"""Lets torchrun start ranks on a machine with no GPU.

_infer_torch_distributed_launch_init (main) picks a device by taking the rank modulo
the number of GPUs, and so divides by zero, even with ``--cpu``.
"""

import functools
from typing import Any

from .source import mentions


def allow_ranks_without_gpu() -> bool:
    """Finishes the function's work where it finds no GPU to pick."""
    if not mentions("fairseq.distributed.utils", "% torch.cuda.device_count()"):
        return False
    from fairseq.distributed import utils

    infer = utils._infer_torch_distributed_launch_init

    @functools.wraps(infer)
    def infer_with_or_without_gpu(cfg: Any) -> None:
        try:
            infer(cfg)
        except ZeroDivisionError:
            cfg.device_id = 0  # For any other, the caller would select a CUDA device.
            cfg.distributed_no_spawn = True

    utils._infer_torch_distributed_launch_init = infer_with_or_without_gpu
    return True
