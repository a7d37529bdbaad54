"""The filter ``exclude``: dropping the rows that ``fairseq-ext rows`` has listed."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.core.lengths import blocks
from fairseq_ext.corpus.lineage import NO_ROWS
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.formats.lines import read_lines
from fairseq_ext.recipe.building.schema import RecipeCorpus

_EXAMPLE = '{"file": "/data/train.de", "line": 7}'


class _Listed(NamedTuple):
    """One line of one of the user's files, or one row of a source that has no file."""

    file: str | None
    line: int
    #: The corpus of this split that it is listed for. With None, it is for any.
    corpus: str | None
    where: str


def without_excluded(
    corpora: list[RecipeCorpus], file: Path, names: Sequence[str]
) -> list[RecipeCorpus]:
    """Drop the rows that a file lists. ``names`` are all the corpora of the split."""
    if not file.is_file():
        raise FileNotFoundError(
            f"{file} does not exist. `exclude` takes a file that `fairseq-ext rows "
            "--json` has printed; paths are relative to the recipe"
        )
    listed = list(_read(file, names))
    return [
        replace(corpus, rows=_without(corpus, own))
        if (own := [item for item in listed if item.corpus in (None, corpus.node.name)])
        else corpus
        for corpus in corpora
    ]


def _read(file: Path, names: Sequence[str]) -> Iterator[_Listed]:
    @functools.cache
    def corpus_called(name: str) -> str | None:
        """A `python` corpus may be a mix, whose rows have longer names."""
        return next((own for own in names if f"{name}/".startswith(f"{own}/")), None)

    @functools.cache
    def real_path(name: str) -> str:
        return os.path.realpath(file.parent / os.path.expanduser(name))

    for number, text in enumerate(read_lines(file), 1):
        where = f"{file}, line {number}"
        for name, line, corpus in _places(text, where) if text.strip() else ():
            own = corpus_called(corpus)
            if not (own or (name and os.path.exists(real_path(name)))):
                raise ValueError(
                    f"{where}: its row cannot be found, as there is no corpus "
                    f"{corpus!r} and no file {name or 'for it'}. Correct the line, or "
                    "remove it"
                )
            yield _Listed(name and real_path(name), line, own, where)


def _places(text: str, where: str) -> list[tuple[str | None, int, str]]:
    """Return the file, the line and the corpus of a row, and of its ``others``."""

    def place(given: Any) -> tuple[str | None, int]:
        name = given["file"]
        line = given["row" if name is None else "line"]
        # pandas writes 7.0 in a column that has a null anywhere.
        is_whole = type(line) in (int, float) and 0 < line < 2**53 and line % 1 == 0
        if not (isinstance(name, str | None) and is_whole):
            raise ValueError
        return name, int(line)

    try:
        row = json.loads(text)
        corpus = str(row.get("corpus") or "")
        return [(*place(own), corpus) for own in (row, *(row.get("others") or ()))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{where}: `exclude` takes lines as `fairseq-ext rows --json` prints them, "
            f"such as {_EXAMPLE}, where `line` counts from 1"
        ) from None


def _without(corpus: RecipeCorpus, listed: list[_Listed]) -> Corpus:
    named = [item for item in listed if item.corpus is not None]
    if corpus.rows.traits.rows_vary:
        if not named:
            return corpus.rows
        raise ValueError(
            f"{named[0].where}: corpus {corpus.node.name!r} has other rows in each "
            "epoch, so `exclude` cannot drop one. Leave the row out where it is made"
        )
    rows, dropped = corpus.rows.each_row_alone(), [NO_ROWS]
    wanted = {(item.file, item.line) for item in listed}
    lines = np.unique([item.line for item in listed])
    real_path = functools.cache(lambda file: file and os.path.realpath(file))
    files = {real_path(str(file)) for file in corpus.files}
    for indices in blocks(0, len(rows)):
        places = rows.places(indices, Uses(1))
        files.update(map(real_path, set(places.files)))
        owners = indices.repeat(places.counts)
        found = [
            at
            for at in np.flatnonzero(np.isin(places.lines, lines)).tolist()
            if (real_path(places.files[at]), places.lines[at]) in wanted
        ]
        dropped.append(np.unique(owners[found]))
    for item in named if files else ():
        if item.file not in files:
            raise ValueError(
                f"{item.where}: corpus {item.corpus!r} does not read "
                f"{item.file or 'rows without a file'}. If the data has moved, correct "
                "the paths in that file; if it is other data, remove those lines"
            )
    return corpus.rows.without(np.concatenate(dropped), "exclude")
