"""Reading the keys ``tokenizer`` and ``sampling``."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

from fairseq_ext.recipe.nodes.values import (
    Reader,
    read_function,
    read_mapping,
    read_paths,
    read_positive,
)
from fairseq_ext.recipe.nodes.yaml_reader import Value
from fairseq_ext.tokenizers import Tokenizer
from fairseq_ext.tokenizers.spec import fault_in

#: "space", a model's path, a mapping for ``make_tokenizer``, or a checkpoint's own.
TokenizerSetting = str | Path | dict[str, Any] | Tokenizer


def read_tokenizer(value: Value) -> TokenizerSetting:
    if not value.is_mapping:
        return "space" if value.text().strip().lower() == "space" else value.path()
    options = read_mapping(value, _TOKENIZER)
    if fault := fault_in(options):
        raise value.error(fault)
    return options


def read_sampling(value: Value) -> dict[str, float]:
    return read_mapping(value, {"alpha": read_positive, "variants": Value.integer})


def _read_moses(value: Value) -> bool | str | dict[str, Any]:
    if value.is_mapping:
        flags = dict.fromkeys(("escape", "split_dashes"), Value.flag)
        return read_mapping(value, {"language": Value.text, **flags}) or True
    with contextlib.suppress(ValueError):
        return value.flag()
    if not re.fullmatch(r"[a-zA-Z]{2,3}([_-]\w+)?", value.text().strip()):
        raise value.error("`moses` must be true, false or a language such as de")
    return value.text().strip()


def _read_gpt2(value: Value) -> Path | list[Path]:
    if value.is_list and len(value.items()) != 2:
        raise value.error("`gpt2` takes a folder, or [encoder.json, vocab.bpe]")
    return read_paths(value) if value.is_list else value.path()


def _read_side(value: Value) -> TokenizerSetting:
    setting = read_tokenizer(value)
    if isinstance(setting, dict) and "source" in setting:
        raise value.error("`source` and `target` cannot stand within a side")
    return setting


_TOKENIZER: dict[str, Reader] = {
    "sentencepiece": Value.path,
    "keep_unk": Value.flag,
    "bpe": Value.path,
    "gpt2": _read_gpt2,
    "moses": _read_moses,
    "delimiter": Value.text,
    "python": read_function,
    "source": _read_side,
    "target": _read_side,
}
