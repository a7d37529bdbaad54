"""What programs and command lines may rely on: names, arguments, members and flags."""

import argparse
import contextlib
import inspect
import io
import re
from importlib import import_module
from importlib.metadata import entry_points

from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

MODULES = [f"fairseq_ext{n}" for n in ("", ".collators", ".testing", ".transforms")]
#: Members through which the package's own classes talk. The manual names none of them.
PLUMBING = {
    *("apply", "bare", "below", "changes_lengths", "check", "commutes", "copy_with"),
    *("corpora", "corpus_drops", "descendants", "drop_reason", "enter_epoch"),
    *("has_random_lengths", "is_measured", "layout", "left_out", "limit_lengths"),
    *("locate", "longest", "max_lengths", "mixed", "names", "needs", "on_corpus"),
    *("origin", "own_traits", "padding", "parts", "prefetch_rows", "refuse_if_steered"),
    *("renumbered", "replays", "rewrite", "runs_user_code", "stages", "token_file"),
    "traits",
}
_PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")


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


def _members(kind):
    """Yield the public members that the package, and not a library, gives a class."""
    for base in kind.__mro__:
        for name in vars(base) if base.__module__.startswith("fairseq_ext") else ():
            if name in _PROTOCOLS or not (name.startswith("_") or name in PLUMBING):
                yield name


def names():
    """Return each public name and member, with its parameters if it takes any."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            found[path] = signature(value) if callable(value) else None
            for key in _members(value) if inspect.isclass(value) else ():
                member = getattr(value, key)
                is_method = inspect.isroutine(member) and callable(member)
                found[f"{path}.{key}"] = signature(member) if is_method else None
    return found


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
