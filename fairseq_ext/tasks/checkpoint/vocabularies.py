"""Holding a model to the dictionaries that it was trained with."""

from __future__ import annotations

import json
import logging
import zlib
from typing import Any

import torch
from fairseq.data import Dictionary

from fairseq_ext.datasets.foreign.layouts import first_difference

logger = logging.getLogger(__name__)

#: Tasks put it after the file's last line, wherever that is.
_MASK = "<mask>"


def pack_symbols(dictionary: Dictionary) -> bytes:
    """Return a fingerprint from which the symbols can be read, to show a difference."""
    return zlib.compress(json.dumps(dictionary.symbols).encode(), 1)


def unpack_symbols(packed: bytes) -> list[str]:
    return list(json.loads(zlib.decompress(packed)))


def check_meanings(trained: list[str], dictionary: Dictionary, name: str) -> None:
    """Raise if ``dictionary`` gives an id another meaning than it had in training."""
    before = Dictionary()
    before.symbols = trained[:-1] if trained[-1] == _MASK else trained
    at = first_difference(dictionary, before)
    if at is not None:
        found = repr(dictionary[at]) if at < len(dictionary) else "nothing"
        raise ValueError(
            f"{name}, line {at - dictionary.nspecial + 1}: the checkpoint was trained "
            f"with {trained[at]!r} here (id {at}), but this dictionary has {found}. "
            "Use the checkpoint's own dictionary; new symbols can go at its end, or in "
            "place of a madeupword"
        )


def add_rows(
    state: dict[str, Any], trainer: Any, trained: list[str], now: Dictionary
) -> None:
    """Lengthen a checkpoint's embeddings for the symbols added since, in place.

    The new rows start as those of a new model do.
    """
    fresh = trainer.get_model().state_dict()
    names = [
        name
        for name, old in state["model"].items()
        if name in fresh
        and old.shape[:1] == (len(trained),)
        and fresh[name].shape == (len(now), *old.shape[1:])
    ]
    if len(now) <= len(trained) or not names:
        return
    places = torch.arange(len(trained))
    if trained[-1] == _MASK and _MASK in now:
        places[-1] = now.index(_MASK)

    def lengthened(old: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        return start.to(old, copy=True).index_copy_(0, places, old)

    averages = [state["extra_state"].get(key) for key in ("ema", "ema_fp32_params")]
    for weights in filter(None, [state["model"], *averages]):
        weights.update({name: lengthened(weights[name], fresh[name]) for name in names})
    logger.info("added %d rows to %s", len(now) - len(trained), ", ".join(names))

    optimizer = state.get("last_optimizer_state")
    if not isinstance(optimizer, dict) or "state" not in optimizer:
        return
    learned = [n for n, p in trainer.get_model().named_parameters() if p.requires_grad]
    if sum(len(group["params"]) for group in optimizer["param_groups"]) < len(learned):
        # As under --fp16, it holds all parameters as one vector.
        logger.warning("the optimizer's averages start again, as the model has grown")
        optimizer["state"] = {}
        return
    for number, name in enumerate(learned):
        moments = optimizer["state"].get(number, {}) if name in names else {}
        for key, old in moments.items():
            if torch.is_tensor(old) and old.shape[:1] == (len(trained),):
                moments[key] = lengthened(old, old.new_zeros(len(now), *old.shape[1:]))
