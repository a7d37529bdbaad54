"""How the value of each recipe key is read."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

from fairseq_ext.datasets.sources.synthetic_tokens import KINDS
from fairseq_ext.formats.tables.conditions import checked_test
from fairseq_ext.recipe.nodes.schedules import read_adapt, read_schedule
from fairseq_ext.recipe.nodes.tree import Function, Pair, Step
from fairseq_ext.recipe.nodes.yaml_reader import Value, suggestion
from fairseq_ext.tokenizers.settings import fault_in

Readers = dict[str, Callable[[Value], Any]]


def read_options(value: Value, readers: Readers, *required: str) -> dict[str, Any]:
    entries = {} if value.is_empty else value.entries(readers)
    for key in required:
        if key not in entries:
            raise value.error(f"`{value.key}` needs `{key}`")
    return {key: readers[key](entry) for key, entry in entries.items()}


def _texts(value: Value) -> list[str]:
    return [item.text() for item in _filled(value)]


def _filled(value: Value) -> list[Value]:
    if not value.items():
        raise value.error(f"`{value.key}` is an empty list")
    return value.items()


def _paths(value: Value) -> list[Any]:
    return [item.path() for item in _filled(value)]


def _positive(value: Value) -> float:
    if value.number() == 0:
        raise value.error(f"`{value.key}` must be more than 0")
    return value.number()


def _probability(value: Value) -> float:
    if value.number() > 1:
        raise value.error(f"`{value.key}` is a probability, from 0 to 1")
    return value.number()


def _function(value: Value) -> Function:
    name = value.text('"module:function"').strip()
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise value.error(f'`{value.key}` must be "module:function", not {name!r}')
    return Function(name, value.file.parent)


def _pair(value: Value) -> Pair:
    parts = _texts(value) if value.is_list else value.text().split("-")
    if len(parts) != 2 or not all(part.strip() for part in parts):
        raise value.error("`pair` must be two languages, as in fr-en or [pt-BR, en]")
    return parts[0].strip(), parts[1].strip()


def _bound(value: Value) -> Any:
    if value.is_mapping:
        return {field: entry.integer(0) for field, entry in value.entries().items()}
    return value.integer(0)


def _length(value: Value) -> tuple[int, int]:
    bounds = [item.integer() for item in _filled(value)]
    if len(bounds) > 2 or bounds[0] > bounds[-1]:
        raise value.error("`length` must be [least, greatest]")
    return bounds[0], bounds[-1]


def _moses(value: Value) -> Any:
    if value.is_mapping:
        flags = dict.fromkeys(("escape", "split_dashes"), Value.flag)
        return read_options(value, {"language": Value.text, **flags}) or True
    with contextlib.suppress(ValueError):
        return value.flag()
    if not re.fullmatch(r"[a-zA-Z]{2,3}([_-]\w+)?", value.text().strip()):
        raise value.error("`moses` must be true, false or a language such as de")
    return value.text().strip()


def _gpt2(value: Value) -> Any:
    if value.is_list and len(value.items()) != 2:
        raise value.error("`gpt2` takes a folder, or [encoder.json, vocab.bpe]")
    return _paths(value) if value.is_list else value.path()


def _side(value: Value) -> Any:
    setting = read_tokenizer(value)
    if isinstance(setting, dict) and "source" in setting:
        raise value.error("`source` and `target` cannot stand within a side")
    return setting


_TOKENIZER: Readers = {
    "sentencepiece": Value.path,
    "keep_unk": Value.flag,
    "bpe": Value.path,
    "gpt2": _gpt2,
    "moses": _moses,
    "delimiter": Value.text,
    "python": _function,
    "source": _side,
    "target": _side,
}


def read_tokenizer(value: Value) -> Any:
    """Return "space", a model's path, or a mapping that ``make_tokenizer`` knows."""
    if not value.is_mapping:
        return "space" if value.text().strip().lower() == "space" else value.path()
    options = read_options(value, _TOKENIZER)
    if fault := fault_in(options):
        raise value.error(fault)
    return options


def _column(value: Value) -> Any:
    if value.is_list:
        return [_column(item) for item in _filled(value)]
    return value.integer(0) if value.is_integer else value.text("a column")


def _test(value: Value) -> Any:
    if value.is_mapping:
        readers: Readers = {"min": _position, "max": _position, "not": _test}
        return read_options(value, readers)
    if value.is_list:
        return [_test(item) for item in _filled(value)]
    test = value.plain()
    return test if test is None or isinstance(test, (int, float)) else value.text()


def _where(value: Value) -> dict[Any, Any]:
    tests = {}
    keys = value.keys() if value.is_mapping else []
    positions = {key.text().strip() for key in keys if key.is_integer}
    for name, entry in value.entries().items():
        test = _test(entry)
        try:
            tests[int(name) if name in positions else name] = checked_test(test)
        except ValueError as error:
            raise entry.error(str(error)) from None
    return tests


def _unique(value: Value) -> Any:
    """Return true, false, or the names of the fields to compare."""
    if not value.is_list:
        with contextlib.suppress(ValueError):
            return value.flag()
    return _texts(value)


def _declared(value: Value) -> Any:
    if ":" in value.text():
        return _function(value)
    return value.choice(("same", "at_most", "measure"))


def _natural(value: Value) -> int:
    return value.integer(0)


def _position(value: Value) -> float:
    return value.number(-math.inf)


_FIELD: Readers = {"field": _texts}
#: For each map: its options, and the one that it cannot do without.
_MAPS: dict[str, tuple[Readers, str | None]] = {
    "prepend": ({**_FIELD, "token": _texts}, "token"),
    "append": ({**_FIELD, "token": _texts, "after_eos": Value.flag}, "token"),
    "truncate": ({**_FIELD, "max_length": Value.integer}, "max_length"),
    "word_dropout": ({**_FIELD, "p": _probability}, "p"),
    "word_mask": ({**_FIELD, "p": _probability, "token": Value.text}, "p"),
    "word_shuffle": ({**_FIELD, "max_distance": Value.integer}, None),
    "swap": ({}, None),
    "python": (
        {
            "function": _function,
            **_FIELD,
            "output": Value.text,
            "args": Value.plain,
            "lengths": _declared,
            "batched": Value.flag,
            "seed": _natural,
        },
        "function",
    ),
}


def _step(item: Value) -> Step:
    entries = item.entries(_MAPS) if item.is_mapping else {item.text("a map"): None}
    if len(entries) != 1:
        raise item.error("each map is one item of a list, as in `- swap`")
    [(name, value)] = entries.items()
    if name not in _MAPS:
        raise item.error(f"unknown map `{name}`. {suggestion(name, _MAPS)}")
    readers, main = _MAPS[name]
    if value is None or value.is_empty:
        if main:
            raise item.error(f"`{name}` needs `{main}`")
        return Step(name, {}, item.where)
    if main and not value.is_mapping:  # `- prepend: <BT>`
        return Step(name, {main: readers[main](value)}, item.where)
    return Step(name, read_options(value, readers, *filter(None, [main])), item.where)


_SLICE: Readers = {
    "start": _position,
    "stop": _position,
    "shuffle": Value.flag,
    "seed": _natural,
}
_FILTER: Readers = {
    "min_length": _bound,
    "max_length": _bound,
    "max_length_ratio": lambda value: value.number(1),
    "unique": _unique,
    "not_in": _texts,
    "python": _function,
}
_SYNTHETIC: Readers = {
    "rows": Value.integer,
    "length": _length,
    "kind": lambda value: value.choice(KINDS),
    "seed": _natural,
}
_SAMPLING: Readers = {"alpha": _positive, "variants": Value.integer}

_TEXT: Readers = {
    "tokenizer": read_tokenizer,
    "sampling": lambda value: read_options(value, _SAMPLING),
    "encoding": Value.text,
    "preprocess": lambda value: [_function(item) for item in value.items()],
}
#: Keys that a mix hands down to its corpora.
INHERITED: Readers = {
    "pair": _pair,
    "schedule_by": lambda value: value.choice(("epochs", "updates")),
    **_TEXT,
}
ANY_NODE: Readers = {
    "ratio": Value.number,
    "weight": read_schedule,
    "epoch_size": Value.integer,
    "pair": _pair,
    "slice": lambda value: read_options(value, _SLICE),
    "filter": lambda value: read_options(value, _FILTER),
    "map": lambda value: [_step(item) for item in value.items()],
}
#: For each kind of node, its own key and those that go with it.
BY_KIND: dict[str, Readers] = {
    "corpora": {
        "corpora": lambda value: None,
        "weight_by": lambda value: value.choice(("rows", "tokens")),
        "temperature": read_schedule,
        "adapt": read_adapt,
        "schedule_by": INHERITED["schedule_by"],
        "max_passes": _positive,
        **_TEXT,
    },
    "binarized": {"binarized": Value.path, "split": Value.text, "remap": Value.flag},
    "text": {"text": _paths, **_TEXT},
    "records": {
        "records": _paths,
        "fields": lambda value: {k: _column(v) for k, v in value.entries().items()},
        "labels": lambda value: _texts(value) if value.is_list else value.path(),
        "header": Value.flag,
        "format": Value.text,
        "delimiter": Value.text,
        "decimal": Value.text,
        "quoting": Value.flag,
        "skip_lines": _natural,
        "where": _where,
        "bad_rows": lambda value: value.choice(("error", "skip")),
        "documents": Value.flag,
        **_TEXT,
    },
    "synthetic": {"synthetic": lambda value: read_options(value, _SYNTHETIC, "length")},
    "task": {
        "task": Value.path,
        "split": Value.text,
        "label_dir": Value.path,
        "remap": Value.flag,
    },
    "python": {"python": _function, "args": Value.plain, "tokenizer": read_tokenizer},
}
