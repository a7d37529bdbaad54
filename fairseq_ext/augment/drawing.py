"""Drawing which rows each change hits, and applying the changes to a file's text."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fairseq_ext.augment.change import Change, Columns, Draw, RowError
from fairseq_ext.core.draws import row_noise
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.rules import count
from fairseq_ext.formats.streams import Progress
from fairseq_ext.formats.texts import Text
from fairseq_ext.tokenizers.sampling import MAX_VARIANTS

#: The most characters of a field that an example keeps.
_EXAMPLE_CHARACTERS = 300


class Files(dict[str, Text]):
    """One file of each field, whose rows belong together."""

    #: Makes its draws differ from those of the corpus's other files.
    salt: tuple[int, ...] = ()


class Block(NamedTuple):
    """Consecutive rows of one file, or of one pair of files."""

    columns: dict[str, pa.Array]
    first_row: int
    salt: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(next(iter(self.columns.values())))


class ChangedText(NamedTuple):
    """The rows whose text in one field a variant has changed, and their new text."""

    rows: np.ndarray
    texts: pa.Array


@dataclass
class Tally:
    """How many rows one change has altered in all variants, and the first of them."""

    rows: int = 0
    before: dict[str, str] = field(default_factory=dict)
    after: dict[str, str] = field(default_factory=dict)

    def add(self, other: Tally) -> None:
        if not self.rows:
            self.before, self.after = other.before, other.after
        self.rows += other.rows


class Augmentation:
    """A list of changes, each of which draws its own rows, applied in order.

    A draw depends on the seed, the variant, the file's name and the row's number in
    that file. So it is the same in every process, wherever the file stands in a list.

    Args:
        variants: How many times the rows are drawn.
        languages: The language of each field, for the rules of case.
    """

    def __init__(
        self,
        changes: Sequence[Change],
        *,
        variants: int = 4,
        seed: int = 1,
        languages: Mapping[str, str] | None = None,
    ) -> None:
        self.changes = list(changes)
        for change in self.changes:
            if not isinstance(change, Change):
                raise TypeError(
                    f"a change must be one of fairseq_ext.augment, not {change!r}. "
                    "Wrap a function in FunctionChange"
                )
        self.variants = count(variants, "variants")
        if self.variants > MAX_VARIANTS:
            raise ValueError(
                f"variants must be from 1 to {MAX_VARIANTS}, not {variants}"
            )
        self._seed, self._languages = int(seed), dict(languages or {})

    def key(self, fields: Sequence[str]) -> list[object] | None:
        """Return its part of a cache key, or None if a function has no key."""
        steps = [
            [change.name, change.threshold, change.fields_among(fields), change.options]
            for change in self.changes
        ]
        if any(options is None for *_, options in steps):
            return None
        languages = [[field, self._languages.get(field)] for field in fields]
        return [steps, self.variants, self._seed, languages]

    def apply(
        self, block: Block, variant: int, tallies: Sequence[Tally]
    ) -> dict[str, ChangedText]:
        """Return what one variant changes in a block, and add it to the tallies."""
        rows = block.first_row + np.arange(block.size)
        keys = [
            key_of("augment", self._seed, variant, number, *block.salt)
            for number in range(len(self.changes))
        ]
        are_chosen = [
            row_noise(key, rows) < change.threshold
            for key, change in zip(keys, self.changes, strict=True)
        ]
        # Only the rows that some change has chosen become Python strings.
        hit = np.flatnonzero(np.any(are_chosen, axis=0))
        clean = {
            field: column.take(hit).to_numpy(zero_copy_only=False)
            for field, column in block.columns.items()
        }
        texts = {field: column.copy() for field, column in clean.items()}
        for change, key, is_chosen, tally in zip(
            self.changes, keys, are_chosen, tallies, strict=True
        ):
            places = np.flatnonzero(is_chosen[hit])
            draw = Draw(key, rows[hit[places]], self._languages)
            tally.add(_rewrite(change, texts, places, draw))
        changed = {}
        for name, column in texts.items():
            differs = column != clean[name]
            new = pa.array(column[differs], pa.large_string())
            changed[name] = ChangedText(rows[hit[differs]], new)
        return changed

    def changed_text(
        self, texts: Mapping[str, Sequence[Text]]
    ) -> Iterator[tuple[str, np.ndarray, pa.Array]]:
        """Yield a field, some changed rows and their text, for all the variants.

        Rows are numbered through all the files of a field.
        """
        start, tallies = 0, [Tally() for _ in self.changes]
        for files in by_file(texts) if self.changes else ():
            size = 0
            with naming_lines(files):
                for block in blocks_of(files):
                    for variant in range(self.variants):
                        for name, new in self.apply(block, variant, tallies).items():
                            yield name, start + new.rows, new.texts
                    size += block.size
            start += size


def _rewrite(
    change: Change, texts: dict[str, np.ndarray], places: np.ndarray, draw: Draw
) -> Tally:
    """Apply a change to ``texts`` at ``places``, in place."""
    fields = change.fields_among(list(texts))
    before: Columns = {name: texts[name][places].tolist() for name in fields}
    after = change.rewrite(before, draw)
    is_altered = np.zeros(len(places), bool)
    for name in fields:
        new = np.array(after[name], object)
        is_altered |= new != texts[name][places]
        texts[name][places] = new
    if not is_altered.any():
        return Tally()
    first = int(is_altered.argmax())
    example = (
        {name: columns[name][first][:_EXAMPLE_CHARACTERS] for name in fields}
        for columns in (before, after)
    )
    return Tally(int(is_altered.sum()), *example)


def by_file(texts: Mapping[str, Sequence[Text]]) -> list[Files]:
    """Group the fields' texts by file: the first file of each, then the second."""
    if len({len(parts) for parts in texts.values()}) > 1:
        counts = ", ".join(f"{name} {len(parts)}" for name, parts in texts.items())
        raise ValueError(
            f"augmenting needs as many files in every field, but they have: {counts}"
        )
    groups = list(zip(*texts.values(), strict=True))
    # The largest file has no salt, so a corpus of one file draws alike under any name.
    largest = max(groups, key=lambda group: group[0].size, default=None)
    found, seen = [], Counter[str]()
    for group in groups:
        files, name = Files(zip(texts, group, strict=True)), group[0].file.name
        seen[name] += 1  # Files in several folders may have one name.
        if group is not largest:
            files.salt = (key_of(name, seen[name]),)
        found.append(files)
    return found


def blocks_of(files: Files, progress: Progress | None = None) -> Iterator[Block]:
    """Yield the same rows of every field together. The first field sets the pace."""
    (lead, text), *others = files.items()
    readers = {name: other.blocks() for name, other in others}
    waiting = dict.fromkeys(readers, pa.array([], pa.large_string()))

    def unequal(name: str) -> ValueError:
        return ValueError(
            f"{text.file} and {files[name].file} have different numbers of rows. The "
            "two need a line for each pair"
        )

    row = 0
    for cells in text.blocks(progress):
        columns = {lead: cells}
        for name, reader in readers.items():
            while len(waiting[name]) < len(cells):
                if (more := next(reader, None)) is None:
                    raise unequal(name)
                waiting[name] = pa.concat_arrays([waiting[name], more])
            columns[name] = waiting[name][: len(cells)]
            waiting[name] = waiting[name][len(cells) :]
        yield Block(columns, row, files.salt)
        row += len(cells)
    for name, reader in readers.items():
        if len(waiting[name]) or any(map(len, reader)):
            raise unequal(name)


@contextlib.contextmanager
def naming_lines(files: Mapping[str, Text]) -> Iterator[None]:
    """Give the failure of a change the file and line of its row."""
    try:
        yield
    except RowError as error:
        row, cause = error.args
        where = next(iter(files.values())).locate(row)
        raise ValueError(f"{where}: {cause}") from error.__cause__
