"""A --user-dir under which fairscale's sharded models run on the CPU, over gloo.

Only their calls to CUDA are replaced. Every collective still runs, so ranks that get
out of step hang or fail here as they would on GPUs. It records batches too.
"""

import contextlib
from types import SimpleNamespace

import torch
from fairscale.internal import reduce_scatter_bucketer
from fairscale.nn.data_parallel import fully_sharded_data_parallel as sharded

import support.recorder  # noqa: F401
from fairseq_ext.compat.overlay import overlay

_STREAM = SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)
_CUDA = SimpleNamespace(
    is_available=lambda: True,
    synchronize=lambda: None,
    Stream=lambda: _STREAM,
    current_stream=lambda: _STREAM,
    stream=contextlib.nullcontext,
)

overlay(sharded.__name__, "torch", cuda=_CUDA)
sharded._get_default_cuda_device = lambda module: torch.device("cpu")
# gloo, unlike NCCL, takes the parts to scatter only as a list.
reduce_scatter_bucketer.enable_nccl_base_collectives = False
torch.Tensor.record_stream = lambda self, stream: None
torch.Tensor.cuda = lambda self, *args, **kwargs: self
# fairscale gathers each of Adam's moments into one buffer, and counts on this to copy.
torch.Tensor.cpu = torch.Tensor.clone
