"""Lets fairseq read its checkpoints with torch's safety check left on.

Since torch 2.6, ``torch.load`` refuses any class that is not on an allow-list.
fairseq 0.12.2 relies on the old default throughout, main in all but two calls, and so
do their scripts, such as average_checkpoints.py. We list the plain data types that
fairseq saves.
"""

import argparse
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from .overlay import overlay
from .source import mentions

_LOADING_MODULES = (
    "fairseq.checkpoint_utils",  # load_checkpoint_to_cpu, load_ema_from_checkpoint.
    "fairseq.models.speech_to_text.xm_transformer",  # Its pretrained decoder.
)


def allow_checkpoint_types() -> bool:
    """Extends the allow-list of any process that imports fairseq."""
    if torch.__version__ < "2.6":  # A TorchVersion, which compares as a version.
        return False
    torch.serialization.add_safe_globals(_checkpoint_types())
    for name in _LOADING_MODULES:
        if mentions(name, "torch.load("):
            overlay(name, "torch", load=_load)
    return True


def _load(*args: Any, **kwargs: Any) -> Any:
    # safe_globals forgets its entries on exit, even those that were listed before. So
    # a user's block may have taken ours off the list, and we must not take theirs.
    allowed = torch.serialization.get_safe_globals()
    extra = [entry for entry in _checkpoint_types() if entry not in allowed]
    with torch.serialization.safe_globals(extra):
        return torch.load(*args, **kwargs)


def _checkpoint_types() -> list[Any]:
    from fairseq.data import Dictionary
    from fairseq.logging.meters import AverageMeter, StopwatchMeter, TimeMeter

    meters = (AverageMeter, StopwatchMeter, TimeMeter)
    return [
        argparse.Namespace,  # The options of tasks and models with no dataclass.
        Dictionary,  # In the task state of speech fine-tuning.
        *_numpy_types(),  # In the meters of --eval-bleu.
        *_config_types(),  # Options that were saved as they were, not as a dict.
        # Old releases saved the meters themselves, from a module that has moved.
        *meters,
        *[(meter, f"fairseq.meters.{meter.__name__}") for meter in meters],
    ]


def _config_types() -> list[Any]:
    from omegaconf import DictConfig, ListConfig, base, nodes

    return [
        *(DictConfig, ListConfig, base.ContainerMetadata, base.Metadata),
        *(nodes.AnyNode, nodes.BooleanNode, nodes.FloatNode),
        *(nodes.IntegerNode, nodes.StringNode),
        # What the metadata of those nodes refers to.
        *(bool, dict, float, int, list, str, defaultdict, (Any, "typing.Any")),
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
