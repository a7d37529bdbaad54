"""Accepts ``--local-rank``, which torch.distributed.launch passes since torch 2.0.

fairseq's DistributedTrainingConfig (0.12.2 and main) knows only ``--local_rank``.
torchrun passes neither: it sets LOCAL_RANK, which fairseq does read.
"""

import argparse
import functools
from typing import Any

from ..source import mentions


def accept_local_rank() -> bool:
    """Add the new spelling to every parser that has fairseq's distributed options."""
    configs = "fairseq.dataclass.configs"
    if mentions(configs, "--local-rank") or not mentions(configs, "--local_rank"):
        return False
    from fairseq import options

    add_options = options.add_distributed_training_args

    @functools.wraps(add_options)
    def add_options_and_alias(*args: Any, **kwargs: Any) -> Any:
        group = add_options(*args, **kwargs)
        group.add_argument(
            "--local-rank",
            dest="device_id",
            type=int,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )
        return group

    options.add_distributed_training_args = add_options_and_alias
    return True
