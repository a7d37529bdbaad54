"""Checking a checkpoint against today's dictionaries, and growing it to fit them."""

from __future__ import annotations

import json
import logging
import zlib
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor

from fairseq_ext.corpus.foreign.layouts import first_difference

logger = logging.getLogger(__name__)

#: Tasks add this symbol after the file's last line, so its id moves as a file grows.
_MASK = "<mask>"


def pack_symbols(dictionary: Dictionary) -> bytes:
    """Return the symbols, compressed. A hash could not show which line has changed."""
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
    """Lengthen a checkpoint's embeddings, in place, for the symbols added since.

    The new rows take the values that the trainer's new model has for them.
    """
    if len(now) <= len(trained):
        return
    if trainer.is_fsdp:
        # There state_dict() is a collective, and only rank 0 has the checkpoint yet.
        raise ValueError(
            f"the dictionary has {len(now):,} symbols and the checkpoint "
            f"{len(trained):,}, but a model cannot grow under --ddp-backend "
            "fully_sharded. Run `fairseq-ext adopt` on the checkpoint, and start from "
            "the model that it writes"
        )
    fresh = trainer.get_model().state_dict()
    names = [
        name
        for name, old in state["model"].items()
        if name in fresh
        and old.shape[:1] == (len(trained),)
        and fresh[name].shape == (len(now), *old.shape[1:])
    ]
    if not names:
        return
    new_ids = torch.arange(len(trained))
    if trained[-1] == _MASK and _MASK in now:
        new_ids[-1] = now.index(_MASK)
    averages = [state["extra_state"].get(key) for key in ("ema", "ema_fp32_params")]
    for weights in filter(None, [state["model"], *averages]):
        for name in names:
            weights[name] = _lengthened(weights[name], fresh[name], new_ids)
    logger.info("added %d rows to %s", len(now) - len(trained), ", ".join(names))
    optimizer = state.get("last_optimizer_state")
    if isinstance(optimizer, dict) and "state" in optimizer:
        _lengthen_moments(optimizer, trainer.get_model(), names, new_ids, len(now))


def _lengthened(old: Tensor, fresh: Tensor, new_ids: Tensor) -> Tensor:
    """Return a copy of ``fresh`` that has the rows of ``old`` at ``new_ids``."""
    return fresh.to(old, copy=True).index_copy_(0, new_ids, old)


def _lengthen_moments(
    optimizer: dict[str, Any], model: Any, names: list[str], new_ids: Tensor, rows: int
) -> None:
    """Give the optimizer's state for the named parameters zeros in the new rows."""
    learned = [name for name, p in model.named_parameters() if p.requires_grad]
    if sum(len(group["params"]) for group in optimizer["param_groups"]) < len(learned):
        # It holds all parameters as one flat vector, as under --fp16.
        logger.warning("the optimizer's averages start again, as the model has grown")
        optimizer["state"] = {}
        return
    for number, name in enumerate(learned):
        moments = optimizer["state"].get(number, {}) if name in names else {}
        for key, old in moments.items():
            if torch.is_tensor(old) and old.shape[:1] == new_ids.shape:
                zeros = old.new_zeros(rows, *old.shape[1:])
                moments[key] = _lengthened(old, zeros, new_ids)
