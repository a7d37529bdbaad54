"""Turns off the Transformer encoder's fused fast path for inference.

TransformerEncoderLayerBase (0.12.2) has a fast path through the private
``torch._transformer_encoder_layer_fwd``. fairseq itself dropped it after that release,
and the ordinary path computes the same function. The fast path has three faults:

- The torch function now needs a mask type: "Mask Type should be defined".
- Each layer holds eight parameters for it that never get a gradient, and torch's
  DistributedDataParallel waits for those gradients.
- fairseq parses torch's version as three integers, which fails on a pre-release.
"""

import functools
import re
import sys
from typing import Any

import torch

from ..overlay import overlay
from ..source import mentions

_LAYER = "fairseq.modules.transformer_layer"
_ENCODER = "fairseq.models.transformer.transformer_encoder"
_FAST_PATH_PARAMETERS = [
    f"{part}_{kind}"
    for part in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
]


def disable_encoder_fast_path() -> bool:
    """Make every encoder layer built from now on take the ordinary path."""
    if not mentions(_LAYER, "can_use_fastpath"):
        return False
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    initialize = TransformerEncoderLayerBase.__init__

    @functools.wraps(initialize)
    def initialize_without_fast_path(self: Any, *args: Any, **kwargs: Any) -> None:
        _show_plain_version()
        initialize(self, *args, **kwargs)
        self.can_use_fastpath = False

    TransformerEncoderLayerBase.__init__ = initialize_without_fast_path
    _hide_parameters_from_ddp(TransformerEncoderLayerBase)
    return True


def _show_plain_version() -> None:
    """Show a version such as 2.8.0a0+5228986 as 2.8.0 to the modules that parse it."""
    for name in (_LAYER, _ENCODER):
        version = sys.modules[name].torch.__version__
        if release := re.match(r"(\d+\.\d+\.\d+)[a-z]", version):
            overlay(name, "torch", __version__=release[1])


def _hide_parameters_from_ddp(layer_class: type) -> None:
    """Make DistributedDataParallel ignore the fast path's parameters.

    Freezing or removing them would change the optimizer's state in checkpoints.
    """
    from fairseq import models

    wrap = models.DistributedFairseqModel

    @functools.wraps(wrap)
    def wrap_without_unused(args: Any, model: Any, *more: Any, **kwargs: Any) -> Any:
        unused = [
            f"{name}.{parameter}"
            for name, module in model.named_modules()
            if isinstance(module, layer_class)
            for parameter in _FAST_PATH_PARAMETERS
        ]
        if unused:
            unused += getattr(model, "_ddp_params_and_buffers_to_ignore", [])
            ddp = torch.nn.parallel.DistributedDataParallel
            ddp._set_params_and_buffers_to_ignore_for_model(model, unused)
        return wrap(args, model, *more, **kwargs)

    models.DistributedFairseqModel = wrap_without_unused
