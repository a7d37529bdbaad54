"""The base class of changes to text, and the change that a user's function makes."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.cache.fingerprint import function_key
from fairseq_ext.core.draws import threshold_of

#: The text of some rows, by field.
Columns = dict[str, list[str]]


class Draw(NamedTuple):
    """What a change may depend on, besides the text of the rows that it is given."""

    #: Stands for the seed, the variant and the change's place in its list.
    key: int
    #: Each row's number in its own file.
    rows: np.ndarray
    #: The language of each field that has one.
    languages: Mapping[str, str]


class RowError(Exception):
    """A change failed on a row. Arguments: its number in its file, and the cause."""


class Change:
    """Rewrites the text of a share ``p`` of the rows.

    Args:
        field: The field to change, or several. Each kind of change has its default.
    """

    #: Its name in a recipe.
    name = ""
    #: Whether it changes every field by default, or only the first: the source.
    changes_all_fields = False
    #: Whether a row is left alone if its source is in a script that has no case.
    needs_cased_source = False

    def __init__(self, p: float, *, field: str | Sequence[str] | None = None) -> None:
        self.threshold = threshold_of(p, f"the `p` of {self.name}")
        self._fields = [field] if isinstance(field, str) else list(field or ())

    def fields_among(self, fields: Sequence[str]) -> list[str]:
        """Return the fields that it changes, in a corpus that has these."""
        for field in self._fields:
            if field not in fields:
                raise ValueError(
                    f"{self.name} is to change the field {field!r}, but the fields of "
                    f"text are {', '.join(fields)}"
                )
        if self._fields:
            return [field for field in fields if field in self._fields]
        return list(fields if self.changes_all_fields else fields[:1])

    @property
    def options(self) -> list[object] | None:
        """Its own options, for the cache key. None if no key can stand for them."""
        return []

    def rewrite(self, columns: Columns, draw: Draw) -> Columns:
        """Return the new text of the chosen rows, in the fields that it changes."""
        raise NotImplementedError


class FunctionChange(Change):
    """Calls ``function(texts, rng=...)`` for a share ``p`` of the rows.

    ``texts`` is a dict of the row's text by field, and ``rng`` a NumPy generator of the
    row's own. The function returns such a dict; a field that it leaves out stays.
    """

    name = "python"
    changes_all_fields = True

    def __init__(
        self,
        function: Callable[..., Mapping[str, str]],
        p: float = 1,
        *,
        field: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(p, field=field)
        if not callable(function):
            raise TypeError(f"function must be callable, not {function!r}")
        self._function = function

    @property
    def options(self) -> list[object] | None:
        key = function_key(self._function)
        return None if key is None else [key]

    def rewrite(self, columns: Columns, draw: Draw) -> Columns:
        changed: Columns = {field: [] for field in columns}
        for at, row in enumerate(draw.rows.tolist()):
            texts = {field: column[at] for field, column in columns.items()}
            try:
                texts |= self._called(texts, np.random.default_rng([draw.key, row]))
            except Exception as error:
                name = getattr(self._function, "__name__", "your function")
                cause = f"{name} failed ({type(error).__name__}: {error})"
                raise RowError(row, cause) from error
            for field, text in texts.items():
                changed[field].append(text)
        return changed

    def _called(
        self, texts: dict[str, str], rng: np.random.Generator
    ) -> dict[str, str]:
        result = self._function(dict(texts), rng=rng)
        if not (
            isinstance(result, Mapping)
            and result.keys() <= texts.keys()
            and all(isinstance(text, str) for text in result.values())
        ):
            raise TypeError(
                f"it must return a dict of strings with the keys {', '.join(texts)}, "
                f"not {reprlib.repr(result)}"
            )
        return dict(result)
