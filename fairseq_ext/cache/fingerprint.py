"""Cache keys for plain values, for the bytes of a file, and for functions."""

from __future__ import annotations

import builtins
import dis
import functools
import hashlib
import json
import numbers
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# Modules whose functions depend only on their arguments and on Python's version.
_PURE_MODULES = frozenset(
    {"collections", "functools", "html", "itertools", "json", "math"}
    | {"operator", "_operator", "re", "string", "textwrap", "unicodedata"}
)
_IMPURE_BUILTINS = frozenset(
    {"__import__", "eval", "exec", "globals", "hash", "id", "input", "open", "vars"}
)
_MAX_SCANNED_ITEMS = 10_000


class _OpaqueError(Exception):
    """A function may depend on state that no key can cover."""


class _Seen(dict[int, int]):
    """By ``id``, the numbers of the functions that have been met so far."""

    def __init__(self, *, is_for_scan: bool = False) -> None:
        super().__init__()
        self.is_for_scan = is_for_scan


def digest(*parts: object) -> str:
    """Return a key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def joint_key(settings: object, *keys: str | None) -> str | None:
    """Return a key for ``settings`` and other keys, or None if one of those is None."""
    return None if None in keys else digest(settings, keys)


def hash_array(array: np.ndarray) -> str:
    """Return a key for an array's type, shape and values."""
    values = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
    return digest(array.dtype.str, array.shape, values)


def hash_file(path: Path) -> str:
    """Return a key for a file's bytes, reading all of them."""
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()[:32]


def function_key(function: object) -> str | None:
    """Return a key for a function's code, closure, defaults and the globals it uses.

    Returns None if its result may depend on more: a file, an object with state, or
    a module other than a few of the standard library. If the function has a
    ``cache_key`` attribute, that text stands for all that the function reaches.
    """
    return _key(function, _Seen())


def scan_key(function: object) -> str | None:
    """Return a stricter ``function_key``, for a filter or a map, which may have state.

    Beside a ``cache_key`` it covers the numbers that the function holds, and the sizes
    of its sets and dicts. A large collection has no key, as the key is worked out
    before and after the scan of each corpus.
    """
    return _key(function, _Seen(is_for_scan=True))


def _key(function: object, seen: _Seen) -> str | None:
    try:
        return digest(sys.version, _describe(function, seen))
    except (_OpaqueError, RecursionError, ValueError):  # Such as an unset closure.
        return None


def _describe(value: Any, seen: _Seen) -> object:
    """Return ``value`` as JSON values."""
    kind = type(value)
    if value is None or value is ... or kind in (bool, int, float, complex, str, bytes):
        return repr(value)
    is_collection = kind in (list, tuple, set, frozenset, dict)
    if seen.is_for_scan and is_collection and len(value) > _MAX_SCANNED_ITEMS:
        raise _OpaqueError
    if kind in (list, tuple):
        return kind.__name__, [_describe(item, seen) for item in value]
    if kind in (set, frozenset):
        return "set", sorted(json.dumps(_describe(item, seen)) for item in value)
    if kind is dict:
        return "dict", _describe(list(value.items()), seen)
    if kind is slice:
        return "slice", _describe((value.start, value.stop, value.step), seen)
    if kind is re.Pattern:
        return "pattern", repr(value.pattern), value.flags
    if kind is types.ModuleType and value.__name__ in _PURE_MODULES:
        return "module", value.__name__
    if kind is types.CodeType:
        names = value.co_names, value.co_varnames, value.co_freevars
        shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags
        handlers = getattr(value, "co_exceptiontable", b"")
        return _describe((value.co_code, value.co_consts, names, shape, handlers), seen)
    return _describe_callable(value, seen)


def _describe_callable(value: Any, seen: _Seen) -> object:
    kind = type(value)
    if isinstance(getattr(value, "cache_key", None), str):
        state = [_state_of(value)] if seen.is_for_scan else []
        return "declared", value.cache_key, _identity(value, set()), *state
    if kind is functools.partial:
        return "partial", _describe((value.func, value.args, value.keywords), seen)
    if kind is types.FunctionType:
        return _describe_function(value, seen)
    if kind is types.MethodDescriptorType:
        return value.__name__, _describe(value.__objclass__, seen)
    if kind is types.BuiltinFunctionType and value.__name__ not in _IMPURE_BUILTINS:
        if seen.is_for_scan and value.__self__ is None and value.__module__:
            raise _OpaqueError  # torch's functions have no module as their owner.
        owner = None if value.__self__ is builtins else value.__self__
        return value.__qualname__, _describe(owner, seen)
    if kind is type and value.__module__ in {"builtins", *_PURE_MODULES}:
        return value.__module__, value.__qualname__
    raise _OpaqueError


def _identity(value: Any, seen: set[int]) -> object:
    """Return what tells apart two functions that have the same ``cache_key``.

    That is their names, their code and the plain values that they were made with.
    Whatever may change while they run, such as a global or a list, is left out.
    """
    if value is None or isinstance(value, (int, float, str, bytes, Path, re.Pattern)):
        return repr(value)
    if isinstance(value, tuple):
        return [_identity(item, seen) for item in value]
    if isinstance(value, functools.partial):
        return _identity((value.func, value.args, *value.keywords.items()), seen)
    if isinstance(value, types.MethodType):
        return _identity((value.__func__, value.__self__), seen)
    if isinstance(value, types.FunctionType) and id(value) not in seen:
        seen.add(id(value))
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        given = value.__defaults__, *(value.__kwdefaults__ or {}).items(), *closure
        name = value.__module__, value.__qualname__
        return name, _describe(value.__code__, _Seen()), _identity(given, seen)
    # An object's numbers may be counters, but its texts are settings.
    attributes = getattr(value, "__dict__", {}).values()
    texts = [str(text) for text in attributes if isinstance(text, (str, Path))]
    return type(value).__module__, type(value).__qualname__, texts


def _state_of(value: Any) -> list[object]:
    """Return the thresholds that a function holds, and how much it has remembered."""
    if isinstance(value, functools.partial):
        held = [*value.args, *value.keywords.values()]
        return [_state_of(value.func), *map(_extent, held)]
    if isinstance(value, types.MethodType):
        return [_state_of(value.__func__), _state_of(value.__self__)]
    held = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, types.FunctionType):
        held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        held += [cell.cell_contents for cell in value.__closure__ or ()]
        held += map(value.__globals__.get, value.__code__.co_names)
    return list(map(_extent, held))


def _extent(value: object) -> object:
    if isinstance(value, set | dict):
        return len(value)
    return repr(value) if isinstance(value, numbers.Number) else None


def _describe_function(function: types.FunctionType, seen: _Seen) -> object:
    module = function.__globals__.get("__name__")
    if module in _PURE_MODULES and not function.__closure__:
        return module, function.__qualname__
    if id(function) in seen:
        return "again", seen[id(function)]
    seen[id(function)] = len(seen)
    scope = {**vars(builtins), **function.__globals__}
    try:
        used = [scope[name] for name in _global_names(function.__code__)]
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
    except (KeyError, ValueError):
        raise _OpaqueError from None
    defaults = function.__defaults__, function.__kwdefaults__
    return _describe((function.__code__, defaults, closure, used, vars(function)), seen)


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield name
        elif instruction.opname == "IMPORT_NAME" and name not in _PURE_MODULES:
            raise _OpaqueError
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
