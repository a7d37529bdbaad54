"""The flags of ``fairseq-train`` that build a checkpoint's model again."""

from __future__ import annotations

import argparse
from itertools import chain
from typing import Any

from fairseq import options
from fairseq.models import ARCH_MODEL_REGISTRY

from fairseq_ext.adopt.released import Released

#: The task's settings that shape the model.
_TASK_SETTINGS = (
    "max_source_positions",
    "max_target_positions",
    "max_positions",
    "tokens_per_sample",
)
#: Not carried over: they name files of the original training, or tune its memory use.
_LEFT_OUT = (
    *("encoder_embed_path", "decoder_embed_path", "pretrained_checkpoint"),
    *("load_checkpoint_heads", "min_params_to_wrap", "offload_activations"),
    "checkpoint_activations",
)
#: These default to the embedding's width, so they are set last, and only if need be.
_DERIVED = ("decoder_input_dim", "decoder_output_dim")
_MOST_ROUNDS = 6
#: Names that released checkpoints have from before their architecture was published.
_FORMER_NAMES = {"denoising_large": "mbart_large", "denoising_base": "mbart_base"}


def parsed(argv: list[str]) -> tuple[argparse.Namespace, argparse.ArgumentParser]:
    """Parse as ``fairseq-train`` does."""
    parser = options.get_training_parser()
    return options.parse_args_and_arch(parser, argv), parser


def architecture(released: Released, given: str | None) -> str:
    """Return the architecture to build: ``--arch``, or else the checkpoint's.

    A fork's variant, such as ``transformer_24_24``, is taken for the longest registered
    name that it begins with.
    """
    saved = str(released.settings.get("arch"))
    known = [name for name in ARCH_MODEL_REGISTRY if f"{saved}_".startswith(f"{name}_")]
    arch = given or max(known, key=len, default=_FORMER_NAMES.get(saved, saved))
    if arch not in ARCH_MODEL_REGISTRY:
        raise ValueError(
            f"this fairseq has no architecture {arch!r}. Name one of the same family "
            "with --arch, such as transformer, mbart_large or roberta; the sizes are "
            "taken from the checkpoint"
        )
    return arch


def model_flags(
    released: Released, arch: str, argv: list[str]
) -> tuple[list[str], list[str]]:
    """Return the flags to add to ``argv``, and the settings that no flag can give.

    An architecture derives some defaults from other flags, so this goes on adding
    flags until parsing them gives the checkpoint's settings.
    """
    settings = released.settings
    flags: dict[str, list[str]] = {"arch": ["--arch", arch]}
    for _ in range(_MOST_ROUNDS):
        args, parser = parsed([*argv, *chain(*flags.values())])
        wrong = [
            action
            for action in _shaping_actions(parser)
            if action.dest in settings
            and _differ(settings[action.dest], getattr(args, action.dest, None), action)
        ]
        more = {a.dest: _as_arguments(a, settings[a.dest]) for a in wrong}
        more = {
            dest: words for dest, words in more.items() if words and dest not in flags
        }
        if not more:
            break
        flags |= {d: words for d, words in more.items() if d not in _DERIVED} or more
    if any(value for name, value in settings.items() if name.endswith("_layerdrop")):
        # torch's DistributedDataParallel would wait for a dropped layer's gradient.
        flags["unused"] = ["--find-unused-parameters"]
    return [*chain(*flags.values())], [f"{a.dest}={settings[a.dest]}" for a in wrong]


def _shaping_actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Return the parser's options that determine the model."""
    [model] = [g for g in parser._action_groups if "Model-specific" in str(g.title)]
    task = [action for action in parser._actions if action.dest in _TASK_SETTINGS]
    return [a for a in (*model._group_actions, *task) if a.dest not in _LEFT_OUT]


def _differ(saved: Any, now: Any, action: argparse.Action) -> bool:
    if action.nargs == 0 or now is None:
        return bool(saved) != bool(now)
    return saved != now and str(saved) != str(now)


def _as_arguments(action: argparse.Action, value: Any) -> list[str]:
    """Return the arguments that set an option to ``value``; none if it has no flag."""
    flag = action.option_strings[0]
    if action.nargs == 0:
        return [flag] if bool(value) == action.const else []
    return [flag, str(value)]
