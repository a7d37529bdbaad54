"""What the manual shows, and so programs may rely on: names, arguments and flags."""

import argparse
import contextlib
import functools
import inspect
import io
import re
from importlib import import_module
from importlib.metadata import entry_points

from fairseq.data import FairseqDataset
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

_MODULES = ("", ".augment", ".collators", ".testing", ".transforms")
_OF_DATASETS = "__getitem__ __len__ collate collater drops filter map set_epoch sizes"
#: The members that the manual shows, beside those that every dataset has.
_MEMBERS = {
    "BatchLoader": (
        "__iter__ __len__ epoch load_state_dict num_items set_epoch slice state_dict "
        "to_device"
    ),
    "ConcatDataset": "corpus_names",
    "DatasetView": "fetch lengths varies_by_epoch",
    "MixedDataset": "corpus_names",
    "RecordDataset": "numbers",
    "TextDataset": "from_column",
    "Wrapper": "children corpus_names route with_children",
}


def _parameter(parameter):
    """Return a parameter as source code has it, without its type."""
    default = parameter.default
    is_plain = isinstance(default, str | int | float | tuple | None)
    if default is not parameter.empty and not is_plain:
        default = ...
    return str(parameter.replace(annotation=parameter.empty, default=default))


def signature(function):
    """Return the parameters in order. A lone ``*`` comes before keyword-only ones."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        found.append(_parameter(parameter))
    return found


def named(path):
    """Return what a path such as ``fairseq_ext:BatchLoader.slice`` stands for."""
    module, _, name = path.partition(":")
    return functools.reduce(getattr, name.split("."), import_module(module))


def is_shown(name, manual):
    return bool(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", manual))


def names(manual):
    """Return each name and member that is shown, with its parameters if it has any."""
    paths = []
    for module in (import_module(f"fairseq_ext{suffix}") for suffix in _MODULES):
        for name in (name for name in module.__all__ if is_shown(name, manual)):
            path, members = f"{module.__name__}:{name}", _MEMBERS.get(name, "").split()
            if inspect.isclass(named(path)) and issubclass(named(path), FairseqDataset):
                members += _OF_DATASETS.split()
            paths += [path, *(f"{path}.{member}" for member in members)]
    return {p: signature(named(p)) if callable(named(p)) else None for p in paths}


def _flags_of(task):
    parser = argparse.ArgumentParser()
    task.add_args(parser)
    return {
        flag: action for action in parser._actions for flag in action.option_strings
    }


def task_options(name):
    """Return the flags, their choices and the hydra keys that a task adds to stock."""
    stock = name.removeprefix("ext_")
    theirs, found = _flags_of(TASK_REGISTRY[stock]), []
    for flag, action in _flags_of(TASK_REGISTRY[name]).items():
        if flag not in theirs:
            found += [flag, *(f"{flag} {choice}" for choice in action.choices or ())]
            found.append(f"{flag} is {action.default} by default")
    ours, theirs = (
        getattr(TASK_DATACLASS_REGISTRY.get(task), "__dataclass_fields__", {})
        for task in (name, stock)
    )
    return found + [f"task.{key}" for key in ours if key not in theirs]


def _help(*argv):
    [script] = entry_points(group="console_scripts", name="fairseq-ext")
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        script.load()([*argv, "--help"])
    return text.getvalue()


def commands():
    return re.findall(r"^  (\w+) ", _help(), re.M)


def command_flags(*command):
    """Return the flags that the help of ``fairseq-ext COMMAND`` lists."""
    lines = re.findall(r"^  (-.*?)(?:  |$)", _help(*command), re.M)
    return sorted({f for line in lines for f in re.findall(r"(?<!\S)--?[\w-]+", line)})
