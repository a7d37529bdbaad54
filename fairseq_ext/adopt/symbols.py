"""Completing a released dictionary, so that each row of the embedding has a symbol.

A released dictionary is shorter than its model's embedding, because fairseq's tasks add
languages and other symbols in memory, each task in its own way.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from fairseq.data import Dictionary

from fairseq_ext.adopt.released import Released
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.formats.lines import read_lines
from fairseq_ext.recipe.tags import M2M, MBART, spelt
from fairseq_ext.tasks.checkpoint.vocabularies import check_meanings

MASK = "<mask>"
_NLLB_TAGS = ["<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>"]
_M2M_FILLERS = ["madeupwordforbt", *(f"madeupword{n:04d}" for n in range(7))]
_MBART_TASKS = ("multilingual_denoising", "translation_from_pretrained_bart")


def listed_languages(given: str) -> list[str]:
    """Read ``--langs``: a file or a list, separated by commas or white space."""
    is_file = "/" in given or given.endswith(".txt") or os.path.isfile(given)
    text = " ".join(read_lines(given)) if is_file else given
    languages = re.findall(r"[^\s,]+", text)
    for language in languages:
        if languages.count(language) > 1:
            raise ValueError(f"--langs names {language} twice. Remove one")
    return languages


def trained_languages(released: Released) -> list[str]:
    """Return the languages that the checkpoint's task added, if it recorded them."""
    settings = released.settings
    languages = settings.get("langs") or []
    is_inferred = settings.get("task") == "translation_multi_simple_epoch"
    if not languages and is_inferred and not settings.get("lang_dict"):
        pairs = settings.get("lang_pairs") or []
        pairs = pairs.split(",") if isinstance(pairs, str) else pairs
        # If the pairs were listed in a file, the checkpoint has only its path.
        if all(pair.count("-") == 1 and "." not in pair for pair in pairs):
            return sorted({name for pair in pairs for name in pair.split("-")})
    return languages.split(",") if isinstance(languages, str) else list(languages)


def trained_layout(released: Released) -> list[str] | None:
    """Return the ``language_tags`` that the checkpoint was trained with, if known."""
    settings = released.settings
    if settings.get("task") == "translation_from_pretrained_bart":
        return MBART
    is_m2m = (
        settings.get("decoder_langtok") and settings.get("encoder_langtok") == "src"
    )
    return M2M if is_m2m and not settings.get("lang_tok_replacing_bos_eos") else None


def completed(
    released: Released, side: str, path: Path, languages: list[str], layout: list[str]
) -> tuple[Dictionary, str]:
    """Return a dictionary with a symbol for each row, and a description of it."""
    dictionary, rows = load_dictionary(path), released.rows(side)
    settings, size = released.settings, len(dictionary)
    if side in released.symbols:
        known = released.symbols[side]
        for symbol in known[size:]:
            dictionary.add_symbol(symbol, 0)
        check_meanings(known, dictionary, str(path))
    is_mbart = settings.get("task") in _MBART_TASKS
    is_mbart = is_mbart or settings.get("lang_tok_style") == "mbart"
    style = MBART if is_mbart and layout != M2M else layout
    tags = [spelt(language, style, dictionary) for language in languages]
    tags = [tag for tag in tags if tag not in dictionary]
    endings = [[], [MASK], *([_NLLB_TAGS, _M2M_FILLERS] if languages else [])]
    if is_mbart:  # It always has <mask>, whose row a surplus language must not take.
        endings = [[] if MASK in dictionary else [MASK]]
    choices = [(tags, ending) for ending in endings]
    if settings.get("add_lang_token") is False or rows == size:
        choices += [([], []), ([], [MASK])]
    for added, ending in choices:
        is_new = MASK not in ending or MASK not in dictionary
        if is_new and len(dictionary) + len(added) + len(ending) == rows:
            for symbol in (*added, *ending):
                # The file may already have a madeupword of the same name.
                dictionary.add_symbol(symbol, 0, overwrite=True)
            parts = [f"{size:,} symbols of {path}", *_described(added, ending)]
            return dictionary, ", then ".join(parts)
    raise ValueError(_mismatch_message(released, path, rows, size, len(tags)))


def _described(tags: list[str], ending: list[str]) -> list[str]:
    parts = [f"{len(tags)} languages ({tags[0]} to {tags[-1]})"] if tags else []
    if ending == _M2M_FILLERS:
        return [*parts, f"{len(ending)} filler words"]
    return [*parts, ", ".join(ending)] if ending else parts


def _mismatch_message(
    released: Released, path: Path, rows: int, size: int, tags: int
) -> str:
    found = (
        f"{released.path} has {rows:,} rows, but {path} has {size:,} symbols with "
        "fairseq's four special ones"
    )
    if size > rows:
        return f"{found}. Give the dictionary that came with the model"
    if not tags:
        return (
            f"{found}. The other {rows - size:,} are probably language tags, which "
            "fairseq adds in memory: give the model's languages, in their order, with "
            "--langs. Otherwise this is not the model's dictionary"
        )
    return (
        f"{found}, and the {tags} languages make {size + tags:,}. After its languages, "
        f"mBART has {MASK}, NLLB has {', '.join(_NLLB_TAGS)}, and M2M-100 has "
        f"{len(_M2M_FILLERS)} filler words; none of these makes {rows:,}. --langs must "
        "list every language of the released model and no other: a new language goes "
        "only in the recipe"
    )
