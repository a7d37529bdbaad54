"""A recipe's YAML as values that know their line, within stated limits."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from fairseq_ext.core.errors import printable
from fairseq_ext.formats.lines import read_text

MAX_BYTES = 2 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = (
    "str",
    "int",
    "float",
    "bool",
    "null",
    "map",
    "seq",
    "merge",
    "value",
    "timestamp",
)
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}")
_DECIMAL = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
PLACEHOLDER = re.compile(r"\{(pair|source|target)\}")
_FLAGS = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
}


class Value:
    """One YAML node. A scalar is read from its text, as the type that its key needs.

    So a corpus may be called ``no``, and ``1e6`` is a number, unlike in YAML 1.1.
    """

    def __init__(self, node: yaml.Node, file: Path, key: str, line: int) -> None:
        self._node, self.file, self.key = node, file, key
        self.where = f"{printable(str(file))}, line {line + 1}"

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.where}: {printable(message)}")

    def _wrong(self, wanted: str) -> ValueError:
        found = (
            "a mapping" if self.is_mapping else "a list" if self.is_list else "empty"
        )
        if isinstance(self._node, yaml.ScalarNode) and not self.is_empty:
            found = repr(self._node.value[:60])
        return self.error(f"`{self.key}` must be {wanted}, but it is {found}")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    @property
    def is_empty(self) -> bool:
        return bool(self._node.tag == _TAG + "null")

    @property
    def is_integer(self) -> bool:
        return bool(self._node.tag == _TAG + "int")

    def text(self, wanted: str = "text") -> str:
        if self.is_mapping and len(self._node.value) == 1:
            [(key, value)] = self._node.value
            # Without quotes, YAML takes the placeholder {source} for a mapping.
            if key.value in ("source", "target") and value.tag == _TAG + "null":
                return f"{{{key.value}}}"
        if not isinstance(self._node, yaml.ScalarNode) or self.is_empty:
            raise self._wrong(wanted)
        return str(self._node.value)

    def choice(self, choices: Collection[str]) -> str:
        wanted = f"one of {', '.join(choices)}"
        text = self.text(wanted).strip().lower()
        if text not in choices:
            raise self._wrong(wanted)
        return text

    def flag(self) -> bool:
        flag = _FLAGS.get(self.text("true or false").strip().lower())
        if flag is None:
            raise self._wrong("true or false")
        return flag

    def number(self, least: float = 0) -> int | float:
        wanted = "a number, with a point for decimals"
        text = self.text(wanted).strip()
        if not _DECIMAL.fullmatch(text) or len(text) > 40:
            raise self._wrong(wanted)
        number = (int if _INTEGER.fullmatch(text) else float)(text.replace("_", ""))
        if number < least:
            raise self._wrong(f"{least:g} or more")
        return number

    def integer(self, least: int = 1) -> int:
        number = self.number(least)
        # 100.000 is a hundred thousand to half the world.
        if number != int(number) or re.search(r"\.\d{3}\s*$", self.text()):
            raise self._wrong("a whole number, with no separator but _")
        return int(number)

    def path(self) -> Path:
        """Return a path, taken from the recipe's folder."""
        return self.file.parent / Path(self.text("a path").strip()).expanduser()

    def items(self) -> list[Value]:
        """Return a list's items; anything else is a list of one."""
        if not self.is_list:
            return [self]
        nodes = self._node.value
        return [Value(n, self.file, self.key, n.start_mark.line) for n in nodes]

    def keys(self) -> list[Value]:
        return [
            Value(k, self.file, self.key, k.start_mark.line)
            for k, _ in self._node.value
        ]

    def entries(self, allowed: Collection[str] | None = None) -> dict[str, Value]:
        """Return a mapping's entries. A repeated or unknown key is an error."""
        if not self.is_mapping:
            raise self._wrong("a mapping of keys to values")
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self._node.value:
            line = key_node.start_mark.line
            key = Value(key_node, self.file, "a key", line).text().strip()
            value = Value(node, self.file, key, line)
            if key_node.tag == _TAG + "merge":
                for base in reversed(value.items()):
                    merged.update(base.entries(allowed))
            elif key in own:
                first = own[key].where.rpartition(", ")[2]
                raise value.error(f"`{key}` is repeated (first on {first}). Remove one")
            elif allowed is not None and key not in allowed:
                raise value.error(f"unknown key `{key}`. {suggestion(key, allowed)}")
            else:
                own[key] = value
        return {**merged, **own}

    def plain(self) -> Any:
        """Return ordinary Python values: ``no`` is text, and ``1e-3`` a number."""
        if self.is_mapping:
            self.entries()
        try:
            return _Loader("").construct_document(self._node)
        except (yaml.YAMLError, ValueError) as error:
            raise self.error(f"`{self.key}` cannot be read: {error}") from None


def suggestion(word: str, choices: Collection[str]) -> str:
    """Name the nearest of the choices, and then all of them."""
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0)
    listed = f"The choices are {', '.join(choices)}"
    return (
        f"Did you mean `{nearest[0]}`? {listed}" if nearest else "There are none here"
    )


class _Loader(yaml.SafeLoader):
    """Enforces the limits while it reads. An alias counts as all that it stands for."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        #: For each node, by its id: its number of values, and its depth.
        self._extents: dict[int, tuple[int, int]] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Follow YAML 1.2: ``no`` and ``1:30`` are text, and ``1e6`` is a number."""
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if _DECIMAL.fullmatch(value):
            return _TAG + ("int" if re.fullmatch(r"[-+\d_]+", value) else "float")
        is_word = tag == _TAG + "bool" and value.lower() not in ("true", "false")
        is_time = tag in (_TAG + "int", _TAG + "float") and ":" in value
        return _TAG + "str" if is_word or is_time else tag

    def construct_integer(self, node: Any) -> int:
        """A leading zero does not make a number octal."""
        if _INTEGER.fullmatch(node.value):
            return int(node.value.replace("_", ""))
        return int(self.construct_yaml_int(node))

    def fetch_more_tokens(self) -> Any:
        # Refuse early: the scanner takes quadratic time over a run of brackets.
        if self.flow_level > MAX_DEPTH:
            raise _refusal(
                f"it nests more than {MAX_DEPTH} levels deep", self.get_mark()
            )
        return super().fetch_more_tokens()

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        before, self._depth = self._values, self._depth + 1
        if self._depth > MAX_DEPTH:
            raise _refusal(f"it nests more than {MAX_DEPTH} levels deep", mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            raise _refusal(f"the tag {node.tag} is not allowed in a recipe", mark)
        if not is_alias:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                children = [value for _, value in children]
            height = 1 + max((self._extents[id(c)][1] for c in children), default=0)
            self._extents[id(node)] = self._values - before + 1, height
        elif id(node) not in self._extents:
            raise _refusal("an alias refers to the value that holds it", mark)
        values, height = self._extents[id(node)]
        self._values = before + values
        if self._depth + height > MAX_DEPTH:
            raise _refusal(f"it nests more than {MAX_DEPTH} levels deep", mark)
        if self._values > MAX_VALUES:
            raise _refusal(
                f"it has more than {MAX_VALUES:,} values, aliases counted", mark
            )
        return node


_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def read_recipe_text(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"the recipe {path} does not exist. Check --recipe")
    return read_text(path, max_bytes=MAX_BYTES)


def read_document(path: Path, text: str) -> Value:
    """Read a recipe's text. Nothing in it can make the YAML reader run code."""
    try:
        root = _Loader(text).get_single_node()
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark.line if error.problem_mark else 0) + 1
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        hint = ". Indent with spaces, not tabs" if "'\\t'" in cause else ""
        for number, content in enumerate(text.split("\n")[:line], 1):
            if re.search(r"(^ *|:)\xa0", content):
                hint = f". Line {number} has a no-break space; type a plain one"
            if number == line and (found := PLACEHOLDER.search(content)):
                hint = f". Put quotes around the value that has {found[0]}"
        raise ValueError(
            f"{path}, line {line}: not a valid recipe: {cause}{hint}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{path}, line {line}: remove the control character") from None
    if root is None:
        raise ValueError(f"{path} is empty. A recipe needs a split, such as `train:`")
    return Value(root, path, "the recipe", root.start_mark.line)
