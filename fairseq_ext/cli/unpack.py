"""``fairseq-ext unpack``: a checkpoint's tokenizer and tags, for other tools."""

from __future__ import annotations

import argparse
import json
import pickle
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils

from fairseq_ext.compat.task_hooks import CARD_KEY
from fairseq_ext.core.files import atomic_write
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.recipe.tags import M2M, MBART, spelt
from fairseq_ext.tasks.checkpoint import stored_text
from fairseq_ext.tasks.checkpoint.card import entries_of
from fairseq_ext.tasks.checkpoint.vocabularies import unpack_symbols
from fairseq_ext.tasks.text.tagging import source_tags

DESCRIPTION = "input.json"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext unpack",
        description="Write out the tokenizer's files that a checkpoint holds, and "
        f"{DESCRIPTION}, which names them and gives the language tags.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="one that an ext_ task saved")
    add("--dest", type=Path, required=True, help="the folder to write to")
    add("-s", "--source-lang", help="give the tags for this language, not training's")
    add("-t", "--target-lang", help="likewise")
    add("--force", action="store_true", help="replace files that have other content")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    checkpoint = _read(args.checkpoint)
    own, card = entries_of(checkpoint["task_state"])
    setting, files = stored_text.as_files(card["text"] or {})
    description = {
        "tokenizer": setting.get("tokenizer") or "space",
        "preprocess": setting.get("preprocess", []),
    }
    if "language_tags" in own:
        trained = checkpoint["cfg"].task
        source = args.source_lang or trained.source_lang
        target = args.target_lang or trained.target_lang
        description |= _tags(own, card, (source, target))
    elif args.source_lang or args.target_lang:
        raise ValueError("-s and -t are for translation models. Remove them")
    text = json.dumps(description, indent=2, ensure_ascii=False)
    files[Path(DESCRIPTION)] = f"{text}\n".encode()
    _write({args.dest / name: data for name, data in files.items()}, args.force)
    return 0


def _read(path: Path) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = checkpoint_utils.load_checkpoint_to_cpu(str(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(f"{path} is no fairseq checkpoint, or is damaged") from error
    if CARD_KEY not in (checkpoint.get("task_state") or {}):
        raise ValueError(
            f"{path} holds no tokenizer or tags, as a stock task or an early release "
            "saved it. Use the files that it was trained with"
        )
    return checkpoint


def _tags(own: dict[str, Any], card: dict[str, Any], pair: Pair) -> dict[str, Any]:
    """Return the tokens that the model expects around a sentence of this pair."""
    layout = own["language_tags"]
    sources, targets = (
        set(unpack_symbols(card["dictionaries"][side])) for side in ("source", "target")
    )
    before, after = source_tags(layout, pair, sources)
    first = [spelt(pair[1], layout, targets)] if layout in (M2M, MBART) else []
    if missing := [*({*before, *after} - sources), *(set(first) - targets)]:
        raise ValueError(f"the model has no tag {min(missing)}. Check -s and -t")
    if own.get("prepend_bos"):
        before = first = ["<s>"]
    return {
        "source_lang": pair[0],
        "target_lang": pair[1],
        "source_prefix": before,
        "source_suffix": ["</s>", *after],
        "decoder_start": first if layout == MBART else ["</s>", *first],
    }


def _write(files: dict[Path, bytes], force: bool) -> None:
    for path, data in files.items():
        if path.exists() and not force and path.read_bytes() != data:
            raise FileExistsError(
                f"{path} exists, with other content. Choose another --dest, or pass "
                "--force"
            )
    for path, data in files.items():
        with atomic_write(path) as file:
            file.write(data)
        print(f"wrote {path}")
