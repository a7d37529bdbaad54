"""fairseq's ``--bpe`` and ``--tokenizer``, read as a recipe's ``tokenizer``."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from fairseq import file_utils

from fairseq_ext.recipe.building.tokenizing import TextFlags
from fairseq_ext.tasks import run
from fairseq_ext.tokenizers import schemes

#: The values of --bpe that a recipe can stand in for.
_SUPPORTED_BPE = ("sentencepiece", "subword_nmt", "fastbpe", "gpt2")


def choice(cfg: Any, flag: str) -> tuple[str | None, Any]:
    """Return the value of ``--bpe`` or ``--tokenizer``, and its own config."""
    group = run.group(cfg, flag)
    if group is not None:
        return getattr(group, "_name", None), group
    name = run.setting(cfg, "task", flag)  # A legacy task has every flag.
    return name if isinstance(name, str) else None, cfg


def text_flags(cfg: Any, translates: bool) -> TextFlags | None:
    """Return a run's ``--bpe`` and ``--tokenizer``; None if they change no text."""
    bpe, words = choice(cfg, "bpe")[0], choice(cfg, "tokenizer")[0]
    # Each flag that was given, and whether a recipe's `tokenizer` can do the same.
    given = {f"--bpe {bpe}": bpe in _SUPPORTED_BPE} if bpe else {}
    if words not in (None, "space"):
        given[f"--tokenizer {words}"] = words == "moses"
    if run.setting(cfg, "bpe", "sentencepiece_enable_sampling"):
        given["--sentencepiece-enable-sampling"] = False
    if run.setting(cfg, "bpe", "bpe_separator", "@@") != "@@":
        given["--bpe-separator"] = False
    if not given:
        return None
    return TextFlags(
        " ".join(given),
        schemes.BY_FLAG.get(bpe or words or ""),
        partial(_setting, cfg, translates),
        " ".join(flag for flag, is_known in given.items() if not is_known),
    )


def _setting(cfg: Any, translates: bool) -> dict[str, Any]:
    """Return the flags as a value of ``tokenizer``, downloading files if need be."""
    bpe = choice(cfg, "bpe")[0]

    def file(option: str) -> Path:
        flag, place = f"--{option.replace('_', '-')}", run.setting(cfg, "bpe", option)
        if place in (None, "???"):
            raise ValueError(f"--bpe {bpe} needs {flag}")
        try:
            is_url = "://" in place
            return Path(
                file_utils.cached_path(place) if is_url else run.absolute(place)
            )
        except OSError as error:
            raise FileNotFoundError(
                f"cannot fetch {place} ({error}). Give a file for {flag}"
            ) from error

    setting: dict[str, Any] = {}
    if bpe == "sentencepiece":
        setting = {"sentencepiece": file("sentencepiece_model"), "keep_unk": False}
    elif bpe == "gpt2":
        setting = {"gpt2": [file("gpt2_encoder_json"), file("gpt2_vocab_bpe")]}
    elif bpe:
        setting = {"bpe": file("bpe_codes")}
    words, moses = choice(cfg, "tokenizer")
    if words == "moses":
        setting["moses"] = {
            "language": None if translates else moses.source_lang,
            "escape": not moses.moses_no_escape,
            "split_dashes": not moses.moses_no_dash_splits,
        }
    return setting
