"""Lets ``fairseq-hydra-train`` save a model that has no dataclass, as ``transformer``.

In 0.12.2 and main, the trainer compares ``getattr(cfg.model, "base_layers", 0)`` with
0. omegaconf 2.0 gives None, and not that default, for a key that the config lacks.
"""

import functools
from typing import Any

from ..source import mentions


def default_base_layers() -> bool:
    """Put ``base_layers: 0`` in the config of such a model."""
    if not mentions("fairseq.trainer", '"base_layers", 0) > 0'):
        return False
    from fairseq import models
    from fairseq.dataclass import initialize
    from omegaconf import DictConfig, open_dict

    add_defaults = initialize.add_defaults

    @functools.wraps(add_defaults)
    def add_defaults_and_base_layers(cfg: Any) -> None:
        add_defaults(cfg)
        model = cfg.get("model")
        if isinstance(model, DictConfig) and "base_layers" not in model:
            name = models.ARCH_MODEL_NAME_REGISTRY.get(model.get("_name"))
            if name and name not in models.MODEL_DATACLASS_REGISTRY:
                with open_dict(model):
                    model.base_layers = 0

    initialize.add_defaults = add_defaults_and_base_layers
    return True
