"""Lets rank 0 hand a checkpoint to the other ranks.

_broadcast_object_slow (0.12.2 and main) sends any object through ``torch.save`` and
``torch.load``, which since torch 2.6 refuses most objects. Turning that check off is
safe here. The message comes from the same job, as with torch's own
``broadcast_object_list``, and rank 0 has already checked the checkpoint file.
"""

import functools

import torch

from ..overlay import overlay
from ..source import mentions

_MODULE = "fairseq.distributed.utils"


def trust_own_ranks() -> bool:
    """Restore the old default of ``torch.load`` for messages between ranks."""
    if mentions(_MODULE, "weights_only"):
        return False
    overlay(_MODULE, "torch", load=functools.partial(torch.load, weights_only=False))
    return True
