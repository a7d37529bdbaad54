"""Reading the rows of a mix straight from its corpora's token files.

Fetching from a corpus has a fixed cost per call. fairseq's own iterator asks for one
batch at a time, so without this a hundred corpora would be ten times as slow as three.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.gather import Gather
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import BARE, blocks
from fairseq_ext.corpus.routed import Parts, RowWise, Wrapper
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.corpus.zip import Zip
from fairseq_ext.datasets.collating import Collated
from fairseq_ext.samples.rows import Column, Rows, Samples, with_ids


class _TokenFiles(NamedTuple):
    """A dataset whose samples are unchanged rows of token files, one for each field."""

    files: dict[str, IndexedFile]
    #: The wrappers, outermost first, whose routes lead from an index to a file's row.
    routes: tuple[Wrapper, ...] = ()
    #: Whether each sample gets an ``id``.
    has_ids: bool = False
    #: Whether a sample is a single tensor, as opposed to a dict of fields.
    is_bare: bool = True

    @property
    def form(self) -> tuple[object, ...]:
        """What must be equal for two corpora to be read in one step."""
        types = tuple((name, file.tokens.dtype) for name, file in self.files.items())
        return types, self.has_ids, self.is_bare


def _token_files(view: DatasetView, epoch: int) -> _TokenFiles | None:
    """Return the files behind ``view``, or None if anything changes their rows."""
    kind = type(view)
    if "token_file" in vars(kind):  # Not if inherited: a subclass may override fetch.
        file = view.token_file(epoch)
        is_plain = isinstance(file, IndexedFile) and len(file.tokens) > 0
        return _TokenFiles({BARE: file}) if file is not None and is_plain else None
    if not isinstance(view, Wrapper) or view.quota_tree is not None:
        return None
    below = [found for c in view.children if (found := _token_files(c, epoch))]
    if len(below) < len(view.children):
        return None
    if type(view) is Zip:
        if view.as_tuples or any(b.routes or b.has_ids or not b.is_bare for b in below):
            return None
        files = (field.files[BARE] for field in below)
        return _TokenFiles(dict(zip(view.fields, files, strict=True)), is_bare=False)
    if len(below) > 1:
        return None
    [inner] = below
    if type(view) is Collated:
        return inner._replace(has_ids=inner.has_ids or view.adds_ids)
    if kind.fetch is RowWise.fetch:
        return inner if getattr(kind, "rewrite", None) is RowWise.rewrite else None
    only_routes = kind.fetch is Wrapper.fetch
    return inner._replace(routes=(view, *inner.routes)) if only_routes else None


class DirectReads:
    """One epoch of a mix whose corpora are plain token files with the same fields."""

    def __init__(self, corpora: list[_TokenFiles]) -> None:
        self._corpora, self._first = corpora, corpora[0]
        self._fields = {
            name: Gather([corpus.files[name] for corpus in corpora])
            for name in self._first.files
        }
        #: The file row of each index of the mix, once ``tabulate`` has been called.
        self._table: np.ndarray | None = None

    @classmethod
    def of(cls, corpora: Sequence[DatasetView], epoch: int) -> DirectReads | None:
        """Return None if the corpora cannot be read in one step."""
        found = [files for c in corpora if (files := _token_files(c, epoch))]
        is_alike = len({corpus.form for corpus in found}) == 1
        return cls(found) if is_alike and len(found) == len(corpora) else None

    def _file_rows(self, parts: Parts, epoch: int) -> np.ndarray:
        groups, back = parts
        found = []
        for number, rows in groups:
            for wrapper in self._corpora[number].routes:
                [(_, rows)], _ = wrapper.parts(rows, epoch)
            found.append(rows)
        file_rows = np.concatenate(found)
        return file_rows if back is None else file_rows[back]

    def tabulate(self, mix: Wrapper, epoch: int) -> None:
        """Route the whole epoch now, so that a batch needs no call for each corpus."""
        if self._table is None:
            most = max(
                len(f) for corpus in self._corpora for f in corpus.files.values()
            )
            table = np.empty(len(mix), np.min_scalar_type(most))
            for indices in blocks(0, len(mix)):
                table[indices] = self._file_rows(mix.parts(indices, epoch), epoch)
            self._table = table

    def fetch(
        self, mix: Wrapper, indices: np.ndarray, corpora: np.ndarray, epoch: int
    ) -> Samples | None:
        """Return the samples at ``indices``, given the number of each one's corpus.

        Returns None if an index file is damaged. The ordinary fetch then reports it.
        """
        if self._table is None:
            rows = self._file_rows(mix.parts(indices, epoch), epoch)
        else:
            rows = self._table.take(indices).astype(np.int64)
        columns: dict[str, Column] = {}
        for name, gather in self._fields.items():
            if (column := gather.read(corpora, rows)) is None:
                return None
            columns[name] = column
        samples = Rows(columns, bare=self._first.is_bare)
        return with_ids(samples, indices, add=True) if self._first.has_ids else samples
