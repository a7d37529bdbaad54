"""The steps of ``fairseq-ext adopt``, in order."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_ext.adopt import model_flags, symbols, trimming, writing
from fairseq_ext.adopt.additions import Additions, languages_in
from fairseq_ext.adopt.embeddings import Vocabulary, rewrite_rows
from fairseq_ext.adopt.released import read_released
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks import run
from fairseq_ext.tasks.text.translation import infer_pair

SIDES = ("source", "target")
MODEL, SCRIPT = "model.pt", "train.sh"
#: The task that goes on from one of fairseq's, where that is not translation.
_SUCCESSORS = {
    "masked_lm": "ext_masked_lm",
    "multilingual_masked_lm": "ext_masked_lm",
    "language_modeling": "ext_language_modeling",
    "sentence_prediction": "ext_sentence_prediction",
}
#: What a task needs besides, to feed a released model as it was fed.
_TASK_FLAGS = {
    "ext_masked_lm": "--criterion masked_lm",
    "ext_sentence_prediction": "--init-token 0 --separator-token 2",
}


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


class Adoption:
    """One run, with the options of cli/adopt.py. Building it writes nothing."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._recipe = args, load_recipe(args.recipe)
        if args.trim:
            trimming.check_trimmable(self._recipe)
        self._released = read_released(args.checkpoint)
        trained = self._released.settings.get("task", "")
        self._task = args.task or _SUCCESSORS.get(trained, "ext_translation")
        schema = getattr(tasks.TASK_REGISTRY.get(self._task), "ext_schema_class", None)
        if schema is None or not schema.fields:
            raise ValueError(
                "--task must take recipes of text, as ext_translation does"
            )
        self._pair = None if schema.dictionary_files else self._languages()
        self._additions = Additions(self._recipe, self._pair, dict(args.like))
        self._sides = self._completed()
        self._files = dict.fromkeys(schema.dictionary_files, "source")
        if self._pair is not None:
            self._files = self._files_by_language(self._pair)
            self._check_layout()

    def _languages(self) -> Pair:
        source, target = infer_pair(None, self._recipe) or (None, None)
        source = self._args.source_lang or source
        target = self._args.target_lang or target
        if source is None or target is None:
            raise ValueError(
                "give --source-lang and --target-lang, or for a model that does not "
                "translate, --task"
            )
        return source, target

    def _completed(self) -> dict[str, Vocabulary]:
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
            dictionary, parts = symbols.completed(
                released, side, path, languages, self._recipe.language_tags
            )
            print(f"{len(dictionary):,} rows: {parts}")
            found[side] = Vocabulary(dictionary, np.arange(len(dictionary)))
        return {side: found.get(side, found["source"]) for side in SIDES}

    @property
    def _vocabularies(self) -> list[Vocabulary]:
        source, target = self._sides.values()
        return [source] if source is target else [source, target]

    def _files_by_language(self, pair: Pair) -> dict[str, str]:
        files: dict[str, str] = {}
        for both in (pair, *(n.options.get("pair", pair) for n in self._recipe.walk())):
            for side, language in zip(SIDES, both, strict=True):
                first = files.setdefault(f"dict.{language}.txt", side)
                if self._sides[first] is not self._sides[side]:
                    raise ValueError(
                        f"the recipe has {language} on both sides, but this model has "
                        "a dictionary for each. Keep each language on its own side"
                    )
        return files

    def _check_layout(self) -> None:
        given, trained = (
            self._recipe.language_tags,
            symbols.trained_layout(self._released),
        )
        if trained and given != trained:
            _warn(
                f"the model was trained with `language_tags: {trained[0]}`. Put that "
                "in the recipe, or the model must learn its input anew"
            )
        elif not given and languages_in(self._sides["source"]):
            _warn("the model has language tags, but the recipe has no `language_tags`")

    def task_flags(self) -> list[str]:
        flags = ["--task", self._task, "--recipe", str(self._args.recipe)]
        if self._pair is not None:
            flags += ["-s", self._pair[0], "-t", self._pair[1]]
        return flags + _TASK_FLAGS.get(self._task, "").split()

    def write(self, dest: Path) -> list[str]:
        """Fill ``dest``, and return the flags of the model's architecture."""
        self._check_destination(dest)
        for vocabulary in self._vocabularies:
            for line in self._additions.add_to(vocabulary):
                print(line)
        dest.mkdir(parents=True, exist_ok=True)
        # Nothing is put in place until everything has been made.
        with tempfile.TemporaryDirectory(prefix=".adopt", dir=dest) as name:
            folder = Path(name)
            argv = [name, *self.task_flags()]
            flags, unmet = model_flags.model_flags(
                self._released,
                model_flags.architecture(self._released, self._args.arch),
                argv,
            )
            if unmet:
                _warn(f"no flag gives the model's own {', '.join(unmet)}")
            if self._args.trim:
                self._trim(self._set_up(folder, [*argv, *flags])[0])
            task, cfg = self._set_up(folder, [*argv, *flags])
            weights = self._released.weights
            names = [self._released.by_symbol(side) for side in SIDES]
            if len(self._vocabularies) == 1:
                names = [list(dict.fromkeys(names[0] + names[1]))]
            for vocabulary, own in zip(self._vocabularies, names, strict=True):
                rewrite_rows(weights, own, vocabulary, folder)
            writing.check_fit(task, cfg, weights)
            run.remember(task.ext_options, "task", "data", str(dest.absolute()))
            writing.write_checkpoint(task, cfg, weights, folder / MODEL)
            for file in (*self._files, MODEL):
                (dest / file).parent.mkdir(exist_ok=True)
                os.replace(folder / file, dest / file)
                print(f"wrote {dest / file}")
        self._link_other_languages(dest)
        return flags

    def _check_destination(self, dest: Path) -> None:
        args = self._args
        inputs = [
            path for path in (args.checkpoint, args.dict, args.target_dict) if path
        ]
        for path in (dest / name for name in (*self._files, MODEL, SCRIPT)):
            if path.exists() and any(path.samefile(given) for given in inputs):
                raise FileExistsError(f"{path} is an input. Choose another --dest")
            if path.exists() and not args.force:
                raise FileExistsError(
                    f"{path} exists, and models trained with it depend on it. Choose "
                    "another --dest, or pass --force"
                )

    def _set_up(self, folder: Path, argv: list[str]) -> tuple[Any, Any]:
        texts = {id(v): v.lines().encode() for v in self._vocabularies}
        for name, side in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(texts[id(self._sides[side])])
        cfg = convert_namespace_to_omegaconf(model_flags.parsed(argv)[0])
        return tasks.setup_task(cfg.task), cfg

    def _trim(self, task: Any) -> None:
        used = trimming.used_symbols(task)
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
