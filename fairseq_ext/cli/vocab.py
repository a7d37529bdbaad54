"""``fairseq-ext vocab``: build dictionaries from a recipe."""

from __future__ import annotations

import argparse
import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fairseq.tasks import TASK_REGISTRY

from fairseq_ext.cli.user_dir import import_user_dir
from fairseq_ext.core.files import atomic_write
from fairseq_ext.readers.tokenizers import SentencePieceTokenizer, Tokenizer
from fairseq_ext.recipe import vocabulary
from fairseq_ext.recipe.files import tokenizer_of
from fairseq_ext.recipe.label_files import label_dictionary
from fairseq_ext.recipe.labels import infer_classes
from fairseq_ext.recipe.nodes import Node, Pair, Recipe
from fairseq_ext.recipe.parse import load_recipe
from fairseq_ext.recipe.schema import Schema
from fairseq_ext.tasks.translation import infer_pair


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext vocab",
        description="Build one fairseq dictionary, for all languages, from a recipe's "
        "training split. It has the recipe's tags, <mask> and spare slots.",
    )
    add = parser.add_argument
    add("--recipe", required=True, type=Path, metavar="FILE")
    add(
        "--dest",
        required=True,
        type=Path,
        metavar="DIR",
        help="the data folder to make",
    )
    add("--task", default="ext_translation", help="default: %(default)s")
    add("--user-dir", help="a plugin that registers the task")
    add("-s", "--source-lang", metavar="LANG")
    add("-t", "--target-lang", metavar="LANG")
    add("--train-subset", default="train", metavar="SPLIT", help="default: %(default)s")
    add(
        "--sentencepiece",
        type=int,
        metavar="N",
        help="train the recipe's `tokenizer`, of N pieces",
    )
    add("--sentencepiece-type", choices=("unigram", "bpe"), default="unigram")
    add("--character-coverage", type=float, default=1.0, metavar="P", help="default: 1")
    add(
        "--threshold",
        type=int,
        default=1,
        metavar="N",
        help="leave out words seen fewer times",
    )
    add(
        "--spare",
        type=int,
        default=16,
        metavar="N",
        help="slots for later tags; default: 16",
    )
    add(
        "--labels",
        default="ltr",
        metavar="EXT[,EXT]",
        help="for speech, the extensions of the label files; default: %(default)s",
    )
    add("--force", action="store_true", help="overwrite what is there")
    return parser


def _schema(task: str) -> type[Schema]:
    schemas = {
        name: getattr(cls, "ext_schema_class", Schema)
        for name, cls in TASK_REGISTRY.items()
    }
    readers = {
        name: schema
        for name, schema in schemas.items()
        if schema.fields or schema.reads_label_files
    }
    if task not in readers:
        raise ValueError(
            f"--task must be one that reads text: {', '.join(sorted(readers))}"
        )
    return readers[task]


def _pair(args: argparse.Namespace, recipe: Recipe) -> Pair:
    source, target = infer_pair(None, recipe) or (None, None)
    source, target = args.source_lang or source, args.target_lang or target
    if source is None or target is None:
        raise ValueError(
            "give --source-lang and --target-lang, or for a task that does not "
            "translate, --task"
        )
    return source, target


def _model_path(texts: list[vocabulary.Text]) -> Path:
    specs = [text.node.options.get("tokenizer") for text in texts]
    paths = list(dict.fromkeys(spec for spec in specs if isinstance(spec, Path)))
    if len(paths) != 1:
        raise ValueError(
            "--sentencepiece trains one model, but the training text uses "
            f"{len(paths)}. Put `tokenizer: spm.model` at the top of the recipe"
        )
    return paths[0]


def _counts(
    texts: list[vocabulary.Text], tokenizers: dict[str, Tokenizer], threshold: int
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text in texts:
        spec = text.node.options.get("tokenizer")
        if repr(spec) not in tokenizers:
            tokenizers[repr(spec)] = tokenizer_of(spec)
        vocabulary.count_tokens(text, tokenizers[repr(spec)], counts)
    counts = Counter(
        {word: count for word, count in counts.items() if count >= threshold}
    )
    for tokenizer in tokenizers.values():
        if isinstance(tokenizer, SentencePieceTokenizer):
            # Every piece: sampling and other splits use those that training lacks.
            counts.update(
                dict.fromkeys(
                    map(
                        tokenizer.processor.id_to_piece, range(len(tokenizer.processor))
                    ),
                    0,
                )
            )
    return counts


def _lines(symbols: Any, counts: Any) -> bytes:
    for symbol in symbols:
        if "\n" in symbol or "\r" in symbol:
            raise ValueError(
                f"the token {symbol!r} has a line break, which no dictionary can hold"
            )
    return "".join(f"{s} {n}\n" for s, n in zip(symbols, counts, strict=True)).encode()


def _check_new(paths: Iterable[Path], force: bool) -> None:
    for path in paths:
        if path.exists() and not force:
            raise FileExistsError(
                f"{path} exists, and models trained with it depend on it. Choose "
                "another place, or pass --force"
            )


def _write_label_dictionaries(args: argparse.Namespace, root: Node) -> int:
    """Write one for each kind of label. A spare slot would be a class, so none has."""
    if args.sentencepiece is not None:
        raise ValueError("--sentencepiece is for text; labels are read as they are")
    kinds = re.findall(r"[\w.-]+", args.labels) or ["ltr"]  # Also hydra's ["km"].
    paths = {args.dest / f"dict.{kind}.txt": kind for kind in kinds}
    _check_new(paths, args.force)
    made = {
        path: label_dictionary(root, args.train_subset, kind, args.threshold)
        for path, kind in paths.items()
    }
    for path, words in made.items():
        first = words.nspecial
        with atomic_write(path) as file:
            file.write(_lines(words.symbols[first:], words.count[first:]))
        print(f"wrote {path} ({len(words):,} symbols)")
    return 0


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    import_user_dir(args.user_dir)
    schema, recipe = _schema(args.task), load_recipe(args.recipe)
    if args.train_subset not in recipe.splits:
        raise ValueError(
            f"{recipe.path} has no split {args.train_subset!r}. Give --train-subset"
        )
    root = recipe.splits[args.train_subset]
    if schema.reads_label_files:
        return _write_label_dictionaries(args, root)
    pair = None if schema.dictionary_files else _pair(args, recipe)
    names = schema.dictionary_files
    if pair is not None:
        names = tuple(
            f"dict.{lang}.txt" for lang in vocabulary.languages_of(recipe, pair)
        )
    texts = vocabulary.texts_of(root, schema, pair)
    if not texts and not any(node.kind == "binarized" for node in root.walk()):
        raise ValueError(
            f"{root.context} has no `text` or `records` to take words from"
        )
    files: dict[Path, bytes] = dict.fromkeys((args.dest / name for name in names), b"")
    model = None if args.sentencepiece is None else _model_path(texts)
    if model is not None:
        files[model] = b""
    if schema.has_labels():
        with contextlib.suppress(ValueError):  # Scores have no classes.
            # The stock task needs this file in order to load the checkpoints.
            if classes := infer_classes(recipe, schema):
                files[args.dest / "label" / "dict.txt"] = _lines(
                    classes.names, [1] * len(classes.names)
                )
    _check_new(files, args.force)

    tokenizers: dict[str, Tokenizer] = {}
    if model is not None:
        pieces = [text for text in texts if text.node.options.get("tokenizer") == model]
        files[model] = vocabulary.train_sentencepiece(
            pieces, args.sentencepiece, args.sentencepiece_type, args.character_coverage
        )
        # Nothing is put in place until everything has been made.
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "model").write_bytes(files[model])
            tokenizers[repr(model)] = SentencePieceTokenizer(Path(folder) / "model")
    counts = _counts(texts, tokenizers, args.threshold)
    dictionary = vocabulary.build_dictionary(recipe, root, pair, counts, args.spare)
    ordinary = slice(dictionary.nspecial, None)
    content = _lines(dictionary.symbols[ordinary], dictionary.count[ordinary])
    files.update(dict.fromkeys((args.dest / name for name in names), content))
    for path, data in files.items():
        with atomic_write(path) as file:
            file.write(data)
        print(
            f"wrote {path}"
            + (f" ({len(dictionary):,} symbols)" if data is content else "")
        )
    return 0
