"""Lets fairseq read its checkpoints with torch's safety check left on.

Since torch 2.6, ``torch.load`` refuses any class that is not on an allow-list.
load_checkpoint_to_cpu (0.12.2 and 0.12.3) and _broadcast_object_slow rely on the old
default. We list the plain data types that fairseq saves, for those calls only.
"""

import argparse
from typing import Any

import numpy as np
import torch

from .overlay import overlay
from .source import mentions

_LOADING_MODULES = ("fairseq.checkpoint_utils", "fairseq.distributed.utils")


def allow_checkpoint_types() -> bool:
    """Extends the allow-list wherever fairseq leaves ``weights_only`` to torch."""
    if torch.__version__ < "2.6":  # A TorchVersion, which compares as a version.
        return False
    modules = [name for name in _LOADING_MODULES if not mentions(name, "weights_only")]
    for name in modules:
        overlay(name, "torch", load=_load)
    return bool(modules)


def _load(*args: Any, **kwargs: Any) -> Any:
    # safe_globals forgets its entries on exit, even those that the user had added.
    allowed = torch.serialization.get_safe_globals()
    extra = [entry for entry in _checkpoint_types() if entry not in allowed]
    with torch.serialization.safe_globals(extra):
        return torch.load(*args, **kwargs)


def _checkpoint_types() -> list[Any]:
    from fairseq.data import Dictionary

    return [
        argparse.Namespace,  # The options of tasks and models with no dataclass.
        Dictionary,  # In the task state of speech fine-tuning.
        *_numpy_types(),  # In the meters of --eval-bleu.
    ]


def _numpy_types() -> list[Any]:
    """What it takes to rebuild numeric arrays and scalars, but not object arrays."""
    codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    types: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(c)) for c in codes}]
    for value in (np.zeros(1), np.float64(0)):
        rebuild: Any = value.__reduce__()[0]
        # NumPy 2 renamed the module, and a checkpoint may be from either side.
        for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            types.append((rebuild, f"{module}.{rebuild.__name__}"))
    return types
