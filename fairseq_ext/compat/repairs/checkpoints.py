"""Lets fairseq read its checkpoints with torch's safety check left on.

Since torch 2.6, ``torch.load`` refuses any class that is not on an allow-list.
fairseq 0.12.2 relies on the old default throughout, and so do its scripts, such as
average_checkpoints.py; main switches the check off in two calls. This patch adds the
plain data types that fairseq saves to that list, and leaves the check on.
"""

import argparse
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ..overlay import overlay
from ..source import mentions

_LOADING_MODULES = (
    "fairseq.checkpoint_utils",  # load_checkpoint_to_cpu, load_ema_from_checkpoint.
    "fairseq.models.speech_to_text.xm_transformer",  # Its pretrained decoder.
)


def allow_checkpoint_types() -> bool:
    """Extend the allow-list of any process that imports fairseq."""
    torch.serialization.add_safe_globals(_checkpoint_types())
    for name in _LOADING_MODULES:
        if mentions(name, "torch.load("):
            overlay(name, "torch", load=_load)
    return True


def _load(*args: Any, **kwargs: Any) -> Any:
    if kwargs.get("weights_only") is False:
        del kwargs["weights_only"]  # TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 still does it.
    # On exit, safe_globals removes its types even if they were listed before. So a
    # user's block may have removed ours, and only the missing ones may be added here.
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
        # Old versions of fairseq saved the meters themselves, from another module.
        *meters,
        *[(meter, f"fairseq.meters.{meter.__name__}") for meter in meters],
    ]


def _config_types() -> list[Any]:
    from omegaconf import DictConfig, ListConfig, base, nodes

    return [
        *(DictConfig, ListConfig, base.ContainerMetadata, base.Metadata),
        *(nodes.AnyNode, nodes.BooleanNode, nodes.FloatNode),
        *(nodes.IntegerNode, nodes.StringNode),
        # The types that the metadata of those nodes refers to.
        *(bool, dict, float, int, list, str, defaultdict, (Any, "typing.Any")),
    ]


def _numpy_types() -> list[Any]:
    """Return the types and functions that rebuild numeric arrays, but no others."""
    codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    types: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(c)) for c in codes}]
    for value in (np.zeros(1), np.float64(0)):
        rebuild: Any = value.__reduce__()[0]
        # NumPy 2 renamed the module, and a checkpoint may have either name.
        for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            types.append((rebuild, f"{module}.{rebuild.__name__}"))
    return types
