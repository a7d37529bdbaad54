"""``fairseq-ext vocab``: build dictionaries from a recipe."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import re
import tempfile
from collections import Counter
from pathlib import Path

from fairseq.tasks import TASK_REGISTRY

from fairseq_ext.adopt.inputs import check_outputs
from fairseq_ext.cli.user_dir import import_user_dir
from fairseq_ext.core.errors import printable
from fairseq_ext.core.files import atomic_write
from fairseq_ext.formats.dictionary import dictionary_file, dictionary_of
from fairseq_ext.recipe import vocabulary
from fairseq_ext.recipe.building.class_labels import infer_classes
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.building.speech_labels import label_dictionary
from fairseq_ext.recipe.building.tokenizing import Tokenizers, spec_of
from fairseq_ext.recipe.extending import extended_dictionaries
from fairseq_ext.recipe.nodes import BinarizedNode, Node, Pair, Recipe
from fairseq_ext.recipe.nodes.maps import SwapStep
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.recipe.tags import languages_of
from fairseq_ext.recipe.training_text import FieldText, training_text
from fairseq_ext.tasks.text.translation import required_pair
from fairseq_ext.tokenizers import TokenizerSpec


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext vocab",
        description="Build a dictionary, by default one for all languages, from "
        "a recipe's training split. It has the recipe's tags, <mask> and spare slots.",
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
        "--separate",
        action="store_true",
        help="write one dictionary for the source languages and one for the targets",
    )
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
    add(
        "--seed",
        type=int,
        default=1,
        help="training's seed, which draws the rows of `augment`; default: 1",
    )
    add(
        "--extend",
        action="store_true",
        help="put the recipe's new tags in the spare slots of --dest's dictionaries",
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


def _spec(text: FieldText) -> TokenizerSpec:
    return (spec_of(text.node) or TokenizerSpec()).side(text.field)


def _models(texts: list[FieldText]) -> dict[Path, list[FieldText]]:
    """Return each SentencePiece model to train, with its text."""
    models: dict[Path, list[FieldText]] = {}
    for text in texts:
        if path := _spec(text).sentencepiece_model:
            models.setdefault(path, []).append(text)
    models_by_field = Counter(
        field for own in models.values() for field in {text.field for text in own}
    )
    if (most := max(models_by_field.values(), default=0)) != 1:
        raise ValueError(
            "--sentencepiece trains one model, or one for each side, but the training "
            f"text uses {most}. Put `tokenizer: spm.model` at the top of the recipe"
        )
    return models


def _train(
    texts: list[FieldText], args: argparse.Namespace, tokenizers: Tokenizers
) -> bytes:
    """Return a new model, which ``tokenizers`` then uses for these texts."""
    model = vocabulary.train_sentencepiece(
        texts, args.sentencepiece, args.sentencepiece_type, args.character_coverage
    )
    # The model's own file is written last, so that a failure leaves nothing behind.
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model").write_bytes(model)
        for spec in set(map(_spec, texts)):
            tokenizers.add(spec, spec.with_model(path).build())
    return model


def _dictionaries(
    args: argparse.Namespace, recipe: Recipe, schema: type[Schema], pair: Pair | None
) -> dict[tuple[int, ...], list[Path]]:
    """Return, for each dictionary to make, the sides that it serves and its files."""
    if pair is None:
        if args.separate:
            raise ValueError("--separate is for translation tasks. Remove it")
        return {(0, 1): [args.dest / name for name in schema.dictionary_files]}
    groups: list[tuple[int, ...]] = [(0,), (1,)] if args.separate else [(0, 1)]
    languages = {g: languages_of(recipe, pair, g) for g in groups}
    if args.separate:
        both = [language for language in languages[0,] if language in languages[1,]]
        swaps = any(
            isinstance(s, SwapStep) for node in recipe.walk() for s in node.steps
        )
        if both or swaps:
            cause = f"{both[0]} is on both" if both else "`swap` exchanges them"
            raise ValueError(
                f"--separate gives each side its own dictionary, but {cause}. Remove "
                "--separate, for one joined dictionary"
            )
    return {
        sides: [args.dest / f"dict.{language}.txt" for language in names]
        for sides, names in languages.items()
    }


def _write_label_dictionaries(
    args: argparse.Namespace, root: Node, texts: list[FieldText]
) -> int:
    """Write a dictionary for each kind of label. A spare slot would be a class."""
    if args.sentencepiece is not None:
        raise ValueError("--sentencepiece is for text; labels are read as they are")
    kinds = re.findall(r"[\w.-]+", args.labels) or ["ltr"]  # Also hydra's ["km"].
    paths = {args.dest / f"dict.{kind}.txt": kind for kind in kinds}
    check_outputs(paths, force=args.force)
    made = {
        path: label_dictionary(root, args.train_subset, kind, args.threshold, texts)
        for path, kind in paths.items()
    }
    for path, words in made.items():
        with atomic_write(path) as file:
            file.write(dictionary_file(words))
        print(f"wrote {path} ({len(words):,} symbols)")
    return 0


def _extend(args: argparse.Namespace, recipe: Recipe, schema: type[Schema]) -> int:
    if args.sentencepiece is not None:
        raise ValueError("--sentencepiece would change ids, which --extend keeps")
    if schema.reads_label_files:
        raise ValueError("--extend is for tags, and dictionaries of labels have none")
    names, languages = schema.dictionary_files, (args.source_lang, args.target_lang)
    pair = None if names else required_pair(recipe, *languages)
    files = extended_dictionaries(recipe, args.dest, names, pair)
    for path, (content, tags) in files.items():
        with atomic_write(path) as file:
            file.write(content)
        print(f"wrote {path}" + f" (new: {printable(' '.join(tags))})" * bool(tags))
    if not files:
        print(f"the dictionaries in {args.dest} have all of the recipe's tags")
    return 0


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    import_user_dir(args.user_dir)
    schema, recipe = _schema(args.task), load_recipe(args.recipe)
    if args.extend:
        return _extend(args, recipe, schema)
    if args.train_subset not in recipe.splits:
        raise ValueError(
            f"{recipe.path} has no split {args.train_subset!r}. Give --train-subset"
        )
    root = recipe.splits[args.train_subset]
    if schema.reads_label_files:
        texts = training_text(recipe, args.train_subset, schema, None, args.seed)
        return _write_label_dictionaries(args, root, texts)
    languages = args.source_lang, args.target_lang
    pair = None if schema.dictionary_files else required_pair(recipe, *languages)
    dictionaries = _dictionaries(args, recipe, schema, pair)
    texts = training_text(recipe, args.train_subset, schema, pair, args.seed)
    if not texts and not any(isinstance(node, BinarizedNode) for node in root.walk()):
        raise ValueError(
            f"{root.context} has no `text` or `records` to take words from"
        )
    models = {} if args.sentencepiece is None else _models(texts)
    files = dict.fromkeys(itertools.chain(*dictionaries.values(), models), b"")
    if schema.has_labels():
        with contextlib.suppress(ValueError):  # Scores have no classes.
            # The stock task needs this file in order to load the checkpoints.
            if classes := infer_classes(recipe, schema):
                labels = dictionary_file(dictionary_of(classes.names))
                files[args.dest / "label" / "dict.txt"] = labels
    check_outputs(files, force=args.force)
    for name, data in schema.default_files.items():
        if not (args.dest / name).exists():
            files[args.dest / name] = data

    tokenizers, sizes = Tokenizers(), {}
    files.update({path: _train(own, args, tokenizers) for path, own in models.items()})
    for sides, paths in dictionaries.items():
        own = [text for text in texts if int(text.field == "target") in sides]
        counts = vocabulary.count_symbols(own, tokenizers, args.threshold)
        words = vocabulary.build_dictionary(
            recipe, root, pair, counts, args.spare, sides
        )
        files.update(dict.fromkeys(paths, dictionary_file(words)))
        sizes.update(dict.fromkeys(paths, f" ({len(words):,} symbols)"))
    for path, data in files.items():
        with atomic_write(path) as file:
            file.write(data)
        print(f"wrote {path}{sizes.get(path, '')}")
    return 0
