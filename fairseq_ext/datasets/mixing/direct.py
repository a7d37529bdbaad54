"""Reading the rows of a mix straight from its corpora's token files.

Going through each corpus has a fixed cost. fairseq's own iterator asks for one batch at
a time, so a hundred corpora would cost it ten times as much as three.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.core.gather import Gather
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import BARE, blocks
from fairseq_ext.datasets.combine.collating import Collated
from fairseq_ext.datasets.combine.zip import Zip
from fairseq_ext.datasets.wrapper import Parts, RowWise, Wrapper
from fairseq_ext.samples.rows import Rows, Samples, with_ids


class _Stored(NamedTuple):
    """Says that a dataset's samples are rows of token files, and nothing more."""

    files: dict[str, IndexedFile]
    #: The wrappers, outermost first, whose routes lead to those rows.
    routes: tuple[Wrapper, ...] = ()
    has_ids: bool = False
    is_bare: bool = True

    @property
    def form(self) -> tuple[Any, ...]:
        types = tuple((name, file.tokens.dtype) for name, file in self.files.items())
        return types, self.has_ids, self.is_bare


def _stored(view: Any, epoch: int) -> _Stored | None:
    kind = type(view)
    if "token_file" in vars(kind):  # Not a subclass, which may fetch otherwise.
        file = view.token_file(epoch)
        is_plain = isinstance(file, IndexedFile) and len(file.tokens)
        return _Stored({BARE: file}) if is_plain else None
    below: list[Any] = [_stored(child, epoch) for child in view.children]
    if not isinstance(view, Wrapper) or None in below:
        return None
    if kind is Zip and isinstance(view, Zip):
        if view.as_tuples or any(b.routes or b.has_ids or not b.is_bare for b in below):
            return None
        files = (field.files[BARE] for field in below)
        return _Stored(dict(zip(view.fields, files, strict=True)), is_bare=False)
    if len(below) > 1 or hasattr(view, "quota_tree"):
        return None
    inner: _Stored = below[0]
    if kind is Collated:
        return inner._replace(has_ids=inner.has_ids or view.collator.is_ready)  # type: ignore[union-attr]
    if kind.fetch is RowWise.fetch:
        return inner if kind.rewrite is RowWise.rewrite else None
    is_routed = kind.fetch is Wrapper.fetch
    return inner._replace(routes=(view, *inner.routes)) if is_routed else None


class DirectReads:
    """One epoch of a mix whose corpora are all the same fields of plain token files."""

    def __init__(self, corpora: list[_Stored]) -> None:
        self._corpora, self._first = corpora, corpora[0]
        self._fields = {
            name: Gather([corpus.files[name] for corpus in corpora])
            for name in self._first.files
        }
        #: For each index of the mix, its row in the files; if worth its memory.
        self._table: np.ndarray | None = None

    @classmethod
    def of(cls, corpora: Sequence[Any], epoch: int) -> DirectReads | None:
        found: list[Any] = [_stored(corpus, epoch) for corpus in corpora]
        is_plain = None not in found and len({corpus.form for corpus in found}) == 1
        return cls(found) if is_plain else None

    def _rows(self, parts: Parts, epoch: int) -> np.ndarray:
        found = []
        for number, rows in parts[0]:
            for wrapper in self._corpora[number].routes:
                rows = wrapper.parts(rows, epoch)[0][0][1]
            found.append(rows)
        return np.concatenate(found)[slice(None) if parts[1] is None else parts[1]]

    def tabulate(self, mix: Any, epoch: int) -> None:
        """Find every row now, as finding a few takes a step for each corpus."""
        if self._table is None:
            most = max(
                len(f) for corpus in self._corpora for f in corpus.files.values()
            )
            table = np.empty(len(mix), np.min_scalar_type(most))
            for indices in blocks(0, len(mix)):
                table[indices] = self._rows(mix.parts(indices, epoch), epoch)
            self._table = table

    def fetch(self, mix: Any, indices: np.ndarray, epoch: int) -> Samples | None:
        """Return None if a file's index is damaged, for the usual path to deal with."""
        numbers = mix.windows.layout(epoch).owners(indices)
        if self._table is None:
            rows = self._rows(mix.parts(indices, epoch), epoch)
        else:
            rows = self._table.take(indices).astype(np.int64)
        columns: Any = {n: f.read(numbers, rows) for n, f in self._fields.items()}
        if any(column is None for column in columns.values()):
            return None
        samples = Rows(columns, bare=self._first.is_bare)
        return with_ids(samples, indices, add=True) if self._first.has_ids else samples
