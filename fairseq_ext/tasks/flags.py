"""The flags that every recipe task has, and which of fairseq's commands take each."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from typing import Any

from sacrebleu.metrics import BLEU

from fairseq_ext.recipe.nodes.parse import load_recipe
from fairseq_ext.tasks import run

BATCH_ORDERS = ("auto", "compact", "stock")
#: Each flag's default and help text, by its Python name.
Options = Mapping[str, tuple[str | bool | None, str]]
OPTIONS: Options = {
    "recipe": (None, "a YAML file that says how to mix and transform the data"),
    "batch_order": (
        "auto",
        "compact pads least; stock gives stock fairseq's batches in epoch 1; auto is "
        "compact, except for a task of your own that has no recipe",
    ),
    "restart_epoch": (
        False,
        "if the data has changed since a mid-epoch checkpoint, begin that epoch again",
    ),
    "skip_updates": (
        None,
        "pass over the batches of these updates, as in 55,60-64; the next batches take "
        "their numbers",
    ),
    "keep_valid_subset": (
        False,
        "validate on --valid-subset even at its default, not on the recipe's splits",
    ),
    "corpus_metrics": (
        False,
        "report the share, loss and scores of each corpus; fairseq-generate ends "
        "with a table",
    ),
    "sacrebleu_tokenizer": (
        None,
        "BLEU's tokenizer for all corpora; by default, each target language's own",
    ),
    "one_corpus_batches": (
        False,
        "make each batch from one corpus, the same on all ranks in a step",
    ),
}

#: A task is not told which command runs it, but each has a flag that those below lack.
_COMMAND_BY_FLAG = {
    "max_update": "fairseq-train",
    "buffer_size": "fairseq-interactive",
    "beam": "fairseq-generate",
    "context_window": "fairseq-eval-lm",
    "model_overrides": "fairseq-validate",
}
_NO_TRAINING = dict.fromkeys(
    ("restart_epoch", "skip_updates"), "it does not train. Remove the flag"
)
_NO_VALIDATION = {"keep_valid_subset": "it does not validate. Remove the flag"}
_NO_CORPORA = "it reads lines, and no corpora. Use fairseq-generate"
#: The flags that each command has no way to honour, with the reasons.
_REFUSED = {
    "fairseq-validate": _NO_TRAINING,
    "fairseq-generate": _NO_TRAINING | _NO_VALIDATION,
    "fairseq-interactive": {
        **_NO_TRAINING,
        **_NO_VALIDATION,
        "corpus_metrics": _NO_CORPORA,
        "one_corpus_batches": _NO_CORPORA,
    },
    "fairseq-eval-lm": {
        **_NO_TRAINING,
        **_NO_VALIDATION,
        "corpus_metrics": "it adds up one loss. Use fairseq-validate, with "
        "--valid-subset for the split",
    },
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, options: Options) -> None:
    """Add a task's flags to the parser of one of fairseq's commands."""
    commands = (
        command
        for flag, command in _COMMAND_BY_FLAG.items()
        if parser.get_default(flag) is not None
    )
    command = next(commands, "")
    refused, choice = _REFUSED.get(command, {}), _ValidationChoice()
    kinds: dict[str, dict[str, Any]] = {
        "recipe": {"action": _Calling, "call": choice.use_recipe, "metavar": "FILE"},
        "keep_valid_subset": {"action": _Calling, "call": choice.keep, "nargs": 0},
        "batch_order": {"choices": BATCH_ORDERS},
        "skip_updates": {"metavar": "LIST"},
        # --scoring sacrebleu reads this flag too. Unless it is typed, that option and
        # the task's must each keep their own default.
        "sacrebleu_tokenizer": {
            "choices": BLEU.TOKENIZERS,
            "default": argparse.SUPPRESS,
        },
    }
    for name, (default, text) in options.items():
        kind = kinds.get(name, {"action": "store_true"})
        if name in refused:
            reason = f"{command} cannot honour it, as {refused[name]}"
            kind, text = (
                {"action": _Refusing, "const": reason, "nargs": 0},
                "not here",
            )
        parser.add_argument(flag_of(name), help=text, **{"default": default, **kind})
    if parser.get_default("valid_subset") == "valid":
        parser.set_defaults(valid_subset=_Default("valid"))


class _Default(str):
    """A default value, as opposed to the same text typed by the user."""


class _ValidationChoice:
    """Makes the recipe's validation splits the default of ``--valid-subset``.

    argparse calls these methods in the order of the flags, which may be any.
    """

    def __init__(self) -> None:
        self._is_kept = False
        self._chosen = ""

    def use_recipe(self, args: argparse.Namespace, path: str) -> None:
        args.recipe = run.absolute(path)
        args.keep_valid_subset = True  # So setup_task leaves this choice alone.
        if self._is_unset(args) and not self._is_kept:
            splits = load_recipe(args.recipe).validation_splits
            if getattr(args, "combine_valid_subsets", False):
                splits = []
            args.valid_subset = self._chosen = ",".join(splits) or "valid"

    def keep(self, args: argparse.Namespace, _: object) -> None:
        args.keep_valid_subset = self._is_kept = True
        if self._is_unset(args):
            args.valid_subset = "valid"

    def _is_unset(self, args: argparse.Namespace) -> bool:
        """Say whether the user has typed no ``--valid-subset`` so far."""
        value = getattr(args, "valid_subset", None)
        return isinstance(value, _Default) or value is self._chosen


class _Calling(argparse.Action):
    """Calls a function with the namespace and the flag's value."""

    def __init__(self, call: Callable[[Any, Any], None], **options: Any) -> None:
        super().__init__(**options)
        self._call = call

    def __call__(self, parser: Any, namespace: Any, values: Any, *_: Any) -> None:
        self._call(namespace, values)


class _Refusing(argparse.Action):
    """Ends the command, with ``const`` as the reason."""

    def __call__(self, parser: Any, *_: Any) -> None:
        # parser.error would bury the message under hundreds of lines of usage.
        parser.exit(2, f"error: {self.option_strings[0]}: {self.const}\n")
