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
#: These name files of the first training, or suit only its machines.
_LEFT_OUT = (
    *("encoder_embed_path", "decoder_embed_path", "pretrained_checkpoint"),
    *("load_checkpoint_heads", "min_params_to_wrap", "offload_activations"),
    "checkpoint_activations",
)
#: These follow from the embedding's width, unless the checkpoint's differ from it.
_DERIVED = ("decoder_input_dim", "decoder_output_dim")
_ROUNDS = 6


def parsed(argv: list[str]) -> tuple[argparse.Namespace, argparse.ArgumentParser]:
    parser = options.get_training_parser()
    return options.parse_args_and_arch(parser, argv), parser


def model_flags(
    released: Released, arch: str | None, argv: list[str]
) -> tuple[list[str], list[str]]:
    """Return the flags to add to ``argv``, and the settings that no flag can give.

    An architecture derives some defaults from other flags, so this goes on adding
    flags until parsing them gives the checkpoint's settings.
    """
    settings = released.settings
    arch = arch or _family(str(settings.get("arch")))
    if arch not in ARCH_MODEL_REGISTRY:
        raise ValueError(
            f"this fairseq has no architecture {arch!r}. Name one of the same family "
            "with --arch, such as transformer, mbart_large or roberta; the sizes are "
            "taken from the checkpoint"
        )
    flags: dict[str, list[str]] = {"arch": ["--arch", str(arch)]}
    for _ in range(_ROUNDS):
        args, parser = parsed([*argv, *chain(*flags.values())])
        wrong = [
            action
            for action in _shaping_actions(parser)
            if action.dest in settings
            and _differ(settings[action.dest], getattr(args, action.dest, None), action)
        ]
        more = {a.dest: _spelt(a, settings[a.dest]) for a in wrong}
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


def _family(arch: str) -> str:
    """Return ``transformer`` for ``transformer_24_24``, which only a fork has."""
    known = [name for name in ARCH_MODEL_REGISTRY if f"{arch}_".startswith(f"{name}_")]
    return max(known, key=len, default=arch)


def _shaping_actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    [model] = [g for g in parser._action_groups if "Model-specific" in str(g.title)]
    task = [action for action in parser._actions if action.dest in _TASK_SETTINGS]
    return [a for a in (*model._group_actions, *task) if a.dest not in _LEFT_OUT]


def _differ(saved: Any, now: Any, action: argparse.Action) -> bool:
    if action.nargs == 0 or now is None:
        return bool(saved) != bool(now)
    return saved != now and str(saved) != str(now)


def _spelt(action: argparse.Action, value: Any) -> list[str]:
    flag = action.option_strings[0]
    if action.nargs == 0:
        return [flag] if bool(value) == action.const else []
    return [flag, str(value)]
