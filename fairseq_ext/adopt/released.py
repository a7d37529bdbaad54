"""Reading someone else's checkpoint: its weights, and the flags that trained it."""

from __future__ import annotations

import argparse
import errno
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.compat.task_hooks import CARD_KEY
from fairseq_ext.tasks.checkpoint.vocabularies import unpack_symbols

#: The tensors of fairseq's models that have a row for each symbol.
_BY_SYMBOL = re.compile(
    r"\.((embed_tokens|output_projection|lm_head|fc_out|fc3)\.(weight(_[gv])?|bias)"
    r"|embed_out)$"
)


@dataclass
class Released:
    """A checkpoint, without its optimizer.

    Attributes:
        settings: Those of its task and model, by the names of their flags.
        symbols: Its dictionaries by side, if it is one of ours and so holds them.
    """

    path: Path
    weights: dict[str, Any]
    settings: dict[str, Any]
    symbols: dict[str, list[str]]

    def by_symbol(self, side: str) -> list[str]:
        """Return the names of the tensors whose rows are a side's symbols."""
        names = [name for name in self.weights if _BY_SYMBOL.search(name)]
        encoder = [name for name in names if name.startswith("encoder.")]
        decoder = [name for name in names if name not in encoder]
        # A language model has only one of the two.
        return (encoder or decoder) if side == "source" else (decoder or encoder)

    def rows(self, side: str) -> int:
        counts = {len(self.weights[name]) for name in self.by_symbol(side)}
        if len(counts) != 1 or any("adaptive_softmax" in n for n in self.weights):
            raise ValueError(
                f"{self.path} has no plain embedding of its {side} symbols. `adopt` "
                "takes models of text, without adaptive inputs or an adaptive softmax"
            )
        return counts.pop()


def read_released(path: Path) -> Released:
    """Read a checkpoint of any age, whether or not this fairseq has its task."""
    try:
        state = torch.load(path, map_location="cpu")
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, OSError) as error:
        # Looking for the end of a short archive, torch may seek to before its start.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        if unknown := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{path} holds a {unknown[1]}, and torch loads only plain data. If you "
                "trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
            ) from error
        raise ValueError(
            f"{path} is not a checkpoint, or is cut short. Unpack an archive first, "
            "and give the .pt file in it"
        ) from error
    has_model = isinstance(state, dict) and "model" in state
    if not has_model or not (state.get("args") or state.get("cfg")):
        raise ValueError(
            f"{path} has no fairseq model and settings. Give fairseq's checkpoint, and "
            "not one that was converted for another library"
        )
    settings = _flat(state.get("args") or {})
    for group, key in (("task", "task"), ("model", "arch")) if not settings else ():
        own = _flat(state["cfg"].get(group) or {})
        settings |= {key: own.get("_name"), **own}
    card = (state.get("task_state") or {}).get(CARD_KEY, {})
    symbols = {k: unpack_symbols(v) for k, v in card.get("dictionaries", {}).items()}
    return Released(path, state["model"], settings, symbols)


def _flat(section: Any, prefix: str = "") -> dict[str, Any]:
    """Name ``encoder: {layers: 6}`` as its flag does, and leave out what is unset."""
    found: dict[str, Any] = {}
    entries = vars(section) if isinstance(section, argparse.Namespace) else section
    for key, value in entries.items():
        if isinstance(value, Mapping):
            found = _flat(value, f"{prefix}{key}_") | found
        elif value is not None:
            found[f"{prefix}{key}"] = value
    return found
