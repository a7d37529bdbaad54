"""Lets ranks without a GPU exchange statistics that cannot be summed.

all_gather_list (0.12.2 and main) keeps its buffer in CUDA memory. The trainer calls it
for criteria such as wav2vec's.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from .source import mentions


def gather_without_gpu() -> bool:
    """Hands the exchange to torch whenever there is no GPU."""
    if not mentions("fairseq.distributed.utils", "torch.cuda.ByteTensor"):
        return False
    from fairseq.distributed import utils

    on_gpu = utils.all_gather_list

    @functools.wraps(on_gpu)
    def all_gather_list(data: Any, group: Any = None, max_size: int = 16384) -> Any:
        # Asked now and not at import, where it could start CUDA before a fork.
        if torch.cuda.is_available():
            return on_gpu(data, group, max_size)
        group = utils.get_global_group() if group is None else group
        gathered = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, data, group=group)
        return gathered

    utils.all_gather_list = all_gather_list
    return True
