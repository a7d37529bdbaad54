"""Lets rank 0 hand a checkpoint to the other ranks.

_broadcast_object_slow (0.12.2 and main) sends any object through ``torch.save`` and
``torch.load``, which since torch 2.6 refuses most objects. What arrives comes from
this same job, like the pickles of torch's own ``broadcast_object_list``, and rank 0
has already put the checkpoint file through the safety check.
"""

import functools

import torch

from .overlay import overlay
from .source import mentions

_MODULE = "fairseq.distributed.utils"


def trust_own_ranks() -> bool:
    """Restores the old default of ``torch.load`` for messages between ranks."""
    if torch.__version__ < "2.6" or mentions(_MODULE, "weights_only"):
        return False
    overlay(_MODULE, "torch", load=functools.partial(torch.load, weights_only=False))
    return True
