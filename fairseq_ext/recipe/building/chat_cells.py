"""A column of chats: checking each cell's turns, and storing them as one text.

In that text, roles and contents take turns, so cleaning compares chats like any text.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa

from fairseq_ext.formats.tables.cell_types import TEXT
from fairseq_ext.formats.tables.composed import ComposedFeature
from fairseq_ext.formats.tables.features import ColumnName, Feature
from fairseq_ext.formats.tables.reading import Batch
from fairseq_ext.recipe.nodes.table_keys import ASSISTANT, role_named

#: The key of a turn's text, and the key of the role that goes with it.
ROLE_KEYS = {"content": "role", "value": "from"}
# A NUL in a user's text is doubled, so no text can hold this.
_SEPARATOR = " \0| "
_EXAMPLE = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]'


class Turn(NamedTuple):
    role: str
    text: str


class Passage(NamedTuple):
    """A stretch of a chat that is tokenised on its own."""

    text: str
    is_response: bool


class ChatColumn(ComposedFeature):
    """A column whose cells are lists of turns, or such lists written as JSON."""

    def __init__(self, column: ColumnName) -> None:
        super().__init__(column, [Feature(column)])

    def compose(self, batch: Batch) -> tuple[pa.Array, dict[int, str]]:
        texts: list[str | None] = [None] * len(batch.lines)
        faults = {}
        for row, cell in enumerate(batch.columns[self.column].to_pylist()):
            try:
                texts[row] = None if cell is None else _stored(_checked_turns(cell))
            except ValueError as error:
                faults[row] = str(error)
        return pa.array(texts, TEXT), faults


def _checked_turns(cell: object) -> list[Turn]:
    try:
        listed = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        listed = None
    if not isinstance(listed, list) or not all(isinstance(t, dict) for t in listed):
        raise ValueError(f"{cell!r:.60} is not a list of turns, such as {_EXAMPLE}")
    turns = [_checked_turn(turn, number) for number, turn in enumerate(listed)]
    if all(turn.role != ASSISTANT for turn in turns):
        roles = sorted({turn.role for turn in turns})
        raise ValueError(
            "no turn is of `assistant` or `gpt`, so there is nothing to learn. Its "
            f"roles are {roles!r:.100}"
        )
    return turns


def _checked_turn(turn: Mapping[str, object], number: int) -> Turn:
    if turn.get("tool_calls"):
        raise ValueError(
            f"turn {number} (from 0) has `tool_calls`, which would be lost. Write them "
            "into its `content`"
        )
    for text_key, role_key in ROLE_KEYS.items():
        role, text = turn.get(role_key), turn.get(text_key)
        if isinstance(role, str) and type(text) in (str, int):
            return Turn(role_named(role), str(text))
    raise ValueError(
        f"turn {number} (from 0) needs text under `role` and `content`, or under "
        f"`from` and `value`, but is {turn!r:.100}"
    )


def _stored(turns: list[Turn]) -> str:
    text = _SEPARATOR.join(s.replace("\0", "\0\0") for turn in turns for s in turn)
    text.encode()  # JSON within a cell can spell half of a surrogate pair.
    return text


def passages(
    stored: str, before: Mapping[str, str], *, is_exact: bool = False
) -> Iterator[Passage]:
    """Yield a stored chat's text in order, beginning with one that is no response.

    Args:
        before: The text before each role's turn. It is never part of a response.
        is_exact: Whether the tokenizer writes white space. All the text between two
            responses is then one passage, as it is when a user types a prompt.
    """
    parts = [part.replace("\0\0", "\0") for part in stored.split(_SEPARATOR)]
    context: list[str] = []
    for role, text in zip(parts[::2], parts[1::2], strict=True):
        context.append(before.get(role, ""))
        if role != ASSISTANT:
            context.append(text)
            continue
        yield from _context(context, is_exact)
        yield Passage(text, is_response=True)
        context = []
    yield from _context(context, is_exact)


def _context(texts: list[str], is_exact: bool) -> list[Passage]:
    texts = ["".join(texts)] if is_exact else list(filter(None, texts)) or [""]
    return [Passage(text, is_response=False) for text in texts]


def passage_texts(cells: pa.Array, before: Mapping[str, str]) -> pa.Array:
    """Return all the text of some stored chats, without the names of the roles."""
    texts = [p.text for chat in cells.to_pylist() for p in passages(chat, before)]
    return pa.array(texts, TEXT)
