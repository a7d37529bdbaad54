"""Reading a released checkpoint: its weights, and the flags that trained it."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq_ext.compat.task_hooks import CARD_KEY, STATE_KEY
from fairseq_ext.tasks.checkpoint.reading import read_checkpoint
from fairseq_ext.tasks.checkpoint.vocabularies import unpack_symbols

#: The tensors of fairseq's models that have a row for each symbol.
_BY_SYMBOL = re.compile(
    r"\.((embed_tokens|output_projection|lm_head|fc_out|fc3)\.(weight(_[gv])?|bias)"
    r"|embed_out)$"
)
#: wav2vec, wav2vec 2.0 and HuBERT have these layers, fine-tuned or not.
_WAVEFORM_ENCODER = "feature_extractor.conv_layers."
_OWN_FILE_NEEDED = (
    "fairseq's own checkpoint is needed: the .pt file that the model's README in "
    "fairseq's repository links to"
)


@dataclass
class Released:
    """A checkpoint, without its optimizer.

    Attributes:
        settings: The options of its task and model, by the names of their flags.
        symbols: Its dictionaries by side. Only this package's checkpoints hold them.
        expects_bos: Whether its sources and targets begin with ``<s>``, as BART's do.
    """

    path: Path
    weights: dict[str, Any]
    settings: dict[str, Any]
    symbols: dict[str, list[str]]
    expects_bos: bool

    def by_symbol(self, side: str) -> list[str]:
        """Return the names of the tensors whose rows are a side's symbols."""
        names = [name for name in self.weights if _BY_SYMBOL.search(name)]
        encoder = [name for name in names if name.startswith("encoder.")]
        decoder = [name for name in names if name not in encoder]
        # A language model has only an encoder, or only a decoder.
        return (encoder or decoder) if side == "source" else (decoder or encoder)

    def rows(self, side: str) -> int:
        """Return the number of rows of a side's embedding."""
        counts = {len(self.weights[name]) for name in self.by_symbol(side)}
        if len(counts) != 1 or any("adaptive_softmax" in n for n in self.weights):
            raise ValueError(
                f"{self.path} has no plain embedding of its {side} symbols. `adopt` "
                "takes models of text, without adaptive inputs or an adaptive softmax"
            )
        return counts.pop()


def read_released(path: Path) -> Released:
    """Read a checkpoint of any age, whether or not this fairseq has its task."""
    state = _load(path)
    has_model = isinstance(state, dict) and "model" in state
    if not has_model or not (state.get("args") or state.get("cfg")):
        raise ValueError(
            f"{path} has no fairseq model and settings, so it was probably converted "
            f"for another library. {_OWN_FILE_NEEDED}"
        )
    if any(_WAVEFORM_ENCODER in name for name in state["model"]):
        raise ValueError(
            f"{path} is a speech model, such as wav2vec 2.0 or HuBERT, and `adopt` is "
            "for models of text. Give it to fairseq-train as it is, with the commands "
            "on the manual's speech page, docs/speech.md"
        )
    settings = _flat(state.get("args") or {})
    if not settings:  # Since Hydra, the options are in `cfg`.
        for group, key in (("task", "task"), ("model", "arch")):
            options = _flat(state["cfg"].get(group) or {})
            settings |= {key: options.get("_name"), **options}
    task_state = state.get("task_state") or {}
    card = task_state.get(CARD_KEY, {})
    symbols = {k: unpack_symbols(v) for k, v in card.get("dictionaries", {}).items()}
    expects_bos = str(settings.get("arch")).startswith("bart")
    if "language_tags" in task_state.get(STATE_KEY, {}):  # ext_translation trained it.
        expects_bos = task_state[STATE_KEY].get("prepend_bos", False)
    return Released(path, state["model"], settings, symbols, expects_bos)


def _is_safetensors(path: Path) -> bool:
    """That format begins with 8 bytes of length, and then a header in JSON."""
    with open(path, "rb") as file:
        return file.read(10)[8:] == b'{"'


def _load(path: Path) -> Any:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. {_OWN_FILE_NEEDED}")
    if _is_safetensors(path):
        raise ValueError(
            f"{path} is a safetensors file, as Hugging Face has them, with other names "
            f"for the weights and none of fairseq's settings. {_OWN_FILE_NEEDED}"
        )
    return read_checkpoint(
        path,
        f"{path} is not a checkpoint, or is cut short. Unpack an archive first, and "
        "give the .pt file in it",
    )


def _flat(section: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten ``encoder: {layers: 6}`` to ``encoder_layers``; skip unset options."""
    found: dict[str, Any] = {}
    entries = vars(section) if isinstance(section, argparse.Namespace) else section
    for key, value in entries.items():
        if isinstance(value, Mapping):
            found = _flat(value, f"{prefix}{key}_") | found
        elif value is not None:
            found[f"{prefix}{key}"] = value
    return found
