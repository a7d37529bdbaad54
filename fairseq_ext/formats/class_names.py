"""Files of class names."""

from __future__ import annotations

import json
import re

from fairseq_ext.core.errors import printable_errors
from fairseq_ext.core.files import PathLike
from fairseq_ext.formats.lines import read_text
from fairseq_ext.formats.streams import plain_suffix

_MAX_BYTES = 1 << 26


@printable_errors()
def read_label_names(path: PathLike) -> list[str]:
    """Return the names in a JSON list, or in a file with one name a line.

    A name's position is its class, so a blank or repeated name is an error. Spaces
    around a name and blank lines at the end are ignored.
    """
    text = read_text(path, max_bytes=_MAX_BYTES).rstrip()
    # A first line such as [NEUTRAL] is a class name, and not the start of a JSON list.
    if plain_suffix(path) == ".json" or re.match(
        r'\s*(\[\s*["\'\d\]]|\[\s*\n|\{)', text
    ):
        names, unit = _json_names(path, text), "item"
    else:
        names, unit = text.split("\n") if text else [], "line"
    numbers: dict[str, int] = {}
    for number, name in enumerate(map(str.strip, names), 1):
        if not name or name.startswith("```"):
            raise ValueError(
                f"{path}, {unit} {number}: {name!r} is no class name, and would shift "
                "the classes after it. Remove it"
            )
        if numbers.setdefault(name, number) != number:
            raise ValueError(
                f"{path}, {unit}s {numbers[name]} and {number}: the class {name!r} "
                "appears twice. Remove one"
            )
    if not numbers:
        raise ValueError(f"{path} names no class. List one a line, or as a JSON list")
    return list(numbers)


def _json_names(path: PathLike, text: str) -> list[str]:
    fix = 'Write a list such as ["negative", "positive"]'
    try:
        names = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). {fix}"
        ) from None
    except RecursionError:
        names = None
    if not isinstance(names, list):
        raise ValueError(f"{path} does not hold a list of names. {fix}")
    for number, name in enumerate(names, 1):
        if type(name) not in (str, int):
            raise ValueError(f"{path}, item {number}: {name!r:.60} is no name. {fix}")
    return [str(name) for name in names]
