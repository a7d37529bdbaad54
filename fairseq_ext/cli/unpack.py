"""``fairseq-ext unpack``: a checkpoint's tokenizer and tags, for other tools."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from fairseq_ext.compat.task_hooks import CARD_KEY, settings_of
from fairseq_ext.core.files import atomic_write
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.recipe.tags import M2M, MBART, spelt
from fairseq_ext.tasks.checkpoint import stored_text
from fairseq_ext.tasks.checkpoint.card import entries_of
from fairseq_ext.tasks.checkpoint.frames import Frame
from fairseq_ext.tasks.checkpoint.input_tokenizer import bracketed
from fairseq_ext.tasks.checkpoint.reading import read_checkpoint
from fairseq_ext.tasks.checkpoint.trained_input import TrainedInput, Way
from fairseq_ext.tasks.checkpoint.vocabularies import unpack_symbols
from fairseq_ext.tasks.text.tagging import language_named, source_tags

DESCRIPTION = "input.json"
#: <s>, <pad>, </s> and <unk> begin every dictionary.
_SPECIAL_SYMBOLS = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext unpack",
        description="Write out the tokenizer's files that a checkpoint holds, and "
        f"{DESCRIPTION}, which names them and gives the tags.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="one that an ext_ task saved")
    add("--dest", type=Path, required=True, help="the folder to write to")
    add("-s", "--source-lang", help="describe this language, and not training's")
    add("-t", "--target-lang", help="likewise")
    add("--force", action="store_true", help="replace files that have other content")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    checkpoint = _read(args.checkpoint)
    own, card = entries_of(checkpoint["task_state"])
    trained, pair = TrainedInput.of_card(card), None
    if "language_tags" in own:
        task = settings_of(checkpoint["cfg"]["task"])
        source = args.source_lang or task["source_lang"]
        pair = source, args.target_lang or task["target_lang"]
    elif args.source_lang or args.target_lang:
        raise ValueError("-s and -t are for translation models. Remove them")
    description, files = stored_text.as_files(_setting(trained, pair))
    description["tags"] = list(trained.tags) or _unlisted_tags(card)
    if pair:
        description |= _tags(own, card, pair)
        _add_map_tags(description, trained.frames(pair))
    text = json.dumps(description, indent=2, ensure_ascii=False)
    files[Path(DESCRIPTION)] = f"{text}\n".encode()
    _write({args.dest / name: data for name, data in files.items()}, args.force)
    return 0


def _read(path: Path) -> dict[str, Any]:
    fault = f"{path} is no fairseq checkpoint, or is cut short or damaged"
    checkpoint = read_checkpoint(path, f"{fault}. Copy or download it again")
    if not isinstance(checkpoint, dict) or "model" not in checkpoint:
        raise ValueError(fault)
    if CARD_KEY not in (checkpoint.get("task_state") or {}):
        raise ValueError(
            f"{path} holds no tokenizer or tags, as a stock task or an early release "
            "saved it. Use the files that it was trained with"
        )
    return checkpoint


def _setting(trained: TrainedInput, pair: Pair | None) -> stored_text.Packed:
    """Return a direction's ``tokenizer`` and ``preprocess``."""
    sources, targets = (trained.ways(pair, side) for side in ("source", "target"))
    if not sources:
        return {"tokenizer": "space", "preprocess": []}
    if len(sources) > 1 or len({way.spec for way in targets}) > 1:
        raise ValueError(
            "the corpora that this model was trained on differ in `tokenizer` or "
            "`preprocess`, so no one description holds. Name one direction with -s and "
            "-t; if they differ within it, use the files that it was trained with"
        )
    source, target = sources[0], targets[0]
    tokenizer = _tokenizer(source)
    if source.spec != target.spec:
        tokenizer = {"source": tokenizer, "target": _tokenizer(target)}
    return {"tokenizer": tokenizer, "preprocess": list(source.setting.preprocess)}


def _tokenizer(way: Way) -> stored_text.Packed:
    tokenizer: stored_text.Packed = way.setting.tokenizer or "space"
    return tokenizer[way.field] if way.setting.spec.is_sided else tokenizer


def _unlisted_tags(card: dict[str, Any]) -> list[str]:
    """Return the symbols that look like tags, for a card of version 1."""
    packed = card["dictionaries"].get("source")
    if card["version"] > 1 or packed is None:
        return []
    symbols = bracketed(unpack_symbols(packed)[_SPECIAL_SYMBOLS:])
    return [symbol for symbol in symbols if not language_named(symbol)]


def _add_map_tags(description: dict[str, Any], frames: list[Frame]) -> None:
    """Add the tags that maps gave every source, if all corpora had the same."""
    if len(frames) == 1:
        description["source_prefix"] = [
            *description["source_prefix"],
            *frames[0].before,
        ]
        description["source_suffix"][:1] = frames[0].after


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
