"""Turns off the Transformer encoder's inference shortcut.

TransformerEncoderLayerBase.forward (0.12.2) calls the private
``torch._transformer_encoder_layer_fwd``, which has since come to need a mask type,
and raises "Mask Type should be defined". fairseq itself dropped the shortcut after
that release. The ordinary path computes the same function.
"""

import functools
from typing import Any

from .source import mentions


def disable_encoder_fast_path() -> bool:
    """Makes every encoder layer built from now on take the ordinary path."""
    if not mentions("fairseq.modules.transformer_layer", "can_use_fastpath"):
        return False
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    initialize = TransformerEncoderLayerBase.__init__

    @functools.wraps(initialize)
    def initialize_without_fast_path(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self.can_use_fastpath = False

    TransformerEncoderLayerBase.__init__ = initialize_without_fast_path
    return True
