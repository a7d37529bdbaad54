"""The steps of ``fairseq-ext adopt``, in order."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_ext.adopt import inputs, model_flags, symbols, trimming, writing
from fairseq_ext.adopt.additions import Additions, languages_in
from fairseq_ext.adopt.embeddings import Vocabulary, rewrite_rows
from fairseq_ext.adopt.released import read_released
from fairseq_ext.formats.dictionary import dictionary_file
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks.mixin import RecipeTask
from fairseq_ext.tasks.text.translation import required_pair

SIDES = ("source", "target")
MODEL, SCRIPT = "model.pt", "train.sh"
#: The task that fine-tunes a model of each stock task, where that is not translation.
_SUCCESSORS = {
    "masked_lm": "ext_masked_lm",
    "multilingual_masked_lm": "ext_masked_lm",
    "language_modeling": "ext_language_modeling",
    "sentence_prediction": "ext_sentence_prediction",
}
#: The flags that give a released model its input in the form that it was trained on.
_TASK_FLAGS = {
    "ext_masked_lm": "--criterion masked_lm",
    "ext_sentence_prediction": "--init-token 0 --separator-token 2",
}
#: A cautious start, which the user is expected to change.
_TRAINING_FLAGS = "--optimizer adam --lr 3e-5 --max-tokens 1024"


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


class Adoption:
    """One run, with the options of cli/adopt.py. Only :meth:`write` writes files."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._recipe = args, load_recipe(args.recipe)
        if args.trim:
            trimming.check_trimmable(self._recipe)
        self._released = read_released(args.checkpoint)
        self._arch = model_flags.architecture(self._released, args.arch)
        trained = self._released.settings.get("task", "")
        self._task = args.task or _SUCCESSORS.get(trained, "ext_translation")
        schema = getattr(tasks.TASK_REGISTRY.get(self._task), "ext_schema_class", None)
        if schema is None or not schema.fields or schema.reads_audio:
            raise ValueError(
                "--task must take recipes of text, as ext_translation does"
            )
        self._takes_prepend_bos = "prepend_bos" in schema.options
        given = self._recipe, args.source_lang, args.target_lang
        self._pair = None if schema.dictionary_files else required_pair(*given)
        self._additions = Additions(self._recipe, self._pair, dict(args.like))
        self._sides = self._completed_vocabularies()
        #: The dictionary files to write, each with its side.
        self._files = dict.fromkeys(schema.dictionary_files, "source")
        if self._pair is not None:
            self._files = self._files_by_language(self._pair)
            self._check_layout()

    def _completed_vocabularies(self) -> dict[str, Vocabulary]:
        """Return each side's vocabulary; with one dictionary, they are one object."""
        args, released = self._args, self._released
        languages = trained = symbols.trained_languages(released)
        if args.langs is not None:
            languages = symbols.listed_languages(args.langs)
            if trained and trained != languages:
                _warn(
                    "--langs is not the list that the checkpoint holds, so tags may "
                    "get one another's rows. Leave it out to use that list"
                )
        paths = {"source": args.dict, "target": args.target_dict}
        if (
            args.target_dict is None
            or args.target_dict.read_bytes() == args.dict.read_bytes()
        ):
            del paths["target"]
            if released.rows("source") != released.rows("target"):
                raise ValueError(
                    f"{released.path} has {released.rows('source'):,} source rows and "
                    f"{released.rows('target'):,} target rows, so it has two "
                    "dictionaries. Give --dict and --target-dict"
                )
        elif self._pair is None or released.settings.get("share_all_embeddings"):
            raise ValueError("this model has one dictionary. Remove --target-dict")
        found = {}
        for side, path in paths.items():
            dictionary, description = symbols.completed(
                released, side, path, languages, self._recipe.language_tags
            )
            print(f"{len(dictionary):,} rows: {description}")
            found[side] = Vocabulary(dictionary, np.arange(len(dictionary)))
        return {side: found.get(side, found["source"]) for side in SIDES}

    @property
    def _vocabularies(self) -> list[Vocabulary]:
        source, target = self._sides.values()
        return [source] if source is target else [source, target]

    def _files_by_language(self, default: Pair) -> dict[str, str]:
        files: dict[str, str] = {}
        pairs = [default, *(node.pair or default for node in self._recipe.corpora())]
        for pair in pairs:
            for side, language in zip(SIDES, pair, strict=True):
                first = files.setdefault(f"dict.{language}.txt", side)
                if self._sides[first] is not self._sides[side]:
                    raise ValueError(
                        f"the recipe has {language} on both sides, but this model has "
                        "a dictionary for each. Keep each language on its own side"
                    )
        return files

    def _check_layout(self) -> None:
        given = self._recipe.language_tags
        trained = symbols.trained_layout(self._released)
        if trained and given != trained:
            _warn(
                f"the model was trained with `language_tags: {trained[0]}`. Put that "
                "in the recipe, or the model must learn its input anew"
            )
        elif not given and languages_in(self._sides["source"]):
            _warn("the model has language tags, but the recipe has no `language_tags`")

    def _task_flags(self) -> list[str]:
        flags = ["--task", self._task, "--recipe", str(self._args.recipe)]
        if self._pair is not None:
            flags += ["-s", self._pair[0], "-t", self._pair[1]]
        # A recipe may put its own tags, or <s> itself, where BART has <s>.
        has_own_start = self._recipe.language_tags or "<s>" in self._recipe.tags()
        if self._takes_prepend_bos and self._released.expects_bos and not has_own_start:
            flags.append("--prepend-bos")
        return flags + _TASK_FLAGS.get(self._task, "").split()

    def write(self, dest: Path) -> str:
        """Fill ``dest``, and return the command that fine-tunes the model."""
        args, names = self._args, [*self._files, MODEL, SCRIPT]
        inputs.check_binarized_data(self._recipe, dest, trims=args.trim)
        given = args.checkpoint, args.dict, args.target_dict, args.langs
        read = [Path(path) for path in given if path]
        read += inputs.files_read(self._recipe, self._pair)
        inputs.check_outputs([dest / name for name in names], read, force=args.force)
        for vocabulary in self._vocabularies:
            for line in self._additions.add_to(vocabulary):
                print(line)
        with writing.staging_folder(dest) as folder:
            command = self._command(dest, self._write_model(folder, dest))
            (folder / SCRIPT).write_text(f'#!/bin/sh\nexec {command} "$@"\n', "utf-8")
            for name in names:
                (dest / name).parent.mkdir(exist_ok=True)
                os.replace(folder / name, dest / name)
                print(f"wrote {dest / name}")
        self._link_other_languages(dest)
        return command

    def _write_model(self, folder: Path, dest: Path) -> list[str]:
        """Write the dictionaries and the checkpoint; return the model's flags."""
        released, argv = self._released, [str(folder), *self._task_flags()]
        flags, unmet = model_flags.model_flags(released, self._arch, argv)
        if unmet:
            _warn(f"no flag gives the model's own {', '.join(unmet)}")
        if self._args.trim:
            self._trim(self._set_up_task(folder, [*argv, *flags])[0])
        task, cfg = self._set_up_task(folder, [*argv, *flags])
        if codec := task.ext_card.codec:
            for side, vocabulary in self._sides.items():
                tokenizer = codec.tokenizer.side(side)
                tokenizer.check_dictionary(vocabulary.dictionary.symbols)
        tensors = [released.by_symbol(side) for side in SIDES]
        if len(self._vocabularies) == 1:
            tensors = [list(dict.fromkeys(tensors[0] + tensors[1]))]
        for vocabulary, names in zip(self._vocabularies, tensors, strict=True):
            rewrite_rows(released.weights, names, vocabulary, folder)
        writing.check_fit(task, cfg, released.weights)
        task.ext_schema.settings.remember("task", "data", str(dest.absolute()))
        writing.write_checkpoint(task, cfg, released.weights, folder / MODEL)
        return flags

    def _command(self, dest: Path, flags: list[str]) -> str:
        user_dir = self._args.user_dir
        plugin = shlex.quote(user_dir) if user_dir else '"$(fairseq-ext path)"'
        start = ["--finetune-from-model", str(dest / MODEL)]
        return (
            f"fairseq-train {shlex.quote(str(dest))} --user-dir {plugin} "
            f"{shlex.join([*self._task_flags(), *start, *flags])} {_TRAINING_FLAGS}"
        )

    def _set_up_task(self, folder: Path, argv: list[str]) -> tuple[RecipeTask, Any]:
        """Write the dictionaries as they are now; return a task and its config."""
        texts = {id(v): dictionary_file(v.dictionary) for v in self._vocabularies}
        for name, side in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(texts[id(self._sides[side])])
        cfg = convert_namespace_to_omegaconf(model_flags.parsed(argv)[0])
        return tasks.setup_task(cfg.task), cfg

    def _trim(self, task: RecipeTask) -> None:
        used = trimming.used_symbols(task, self._recipe)
        for vocabulary in self._vocabularies:
            dictionary = vocabulary.dictionary
            keep = np.zeros(len(dictionary), bool)
            for field, ids in used.items():
                if self._sides.get(field, self._sides["source"]) is vocabulary:
                    keep |= ids[: len(keep)]
            tags = [*self._additions.symbols(vocabulary).values(), symbols.MASK]
            keep[[dictionary.index(tag) for tag in tags]] = True
            vocabulary.keep(keep)
            print(f"kept {len(vocabulary.rows):,} of {len(keep):,} symbols")

    def _link_other_languages(self, dest: Path) -> None:
        """Let -s and -t name any of the model's languages: each needs a dictionary."""
        if self._pair is not None and len(self._vocabularies) == 1:
            for language in languages_in(self._sides["source"]):
                link = dest / f"dict.{language}.txt"
                if not os.path.lexists(link):
                    link.symlink_to(next(iter(self._files)))
