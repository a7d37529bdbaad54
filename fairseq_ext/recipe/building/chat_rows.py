"""Chats as rows of tokens, and the maps that can change them.

A chat's passages are tokenised like any other cells, and put together when it is
fetched. Its row has ``messages``, which are all its tokens, and a ``target`` of the
same shape, which is padding but for the responses.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from fairseq_ext import transforms
from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.ragged import Ragged, offsets_of, ranges
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.sources.text import TextDataset, Texts
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import ByUse
from fairseq_ext.formats.origin import Origin, Places
from fairseq_ext.formats.streams import Progress
from fairseq_ext.formats.tables.cell_types import TEXT
from fairseq_ext.formats.texts import Content, Text
from fairseq_ext.recipe.building.chat_cells import Passage, passages
from fairseq_ext.recipe.building.raw_corpus import cached_integers
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.building.tokenizing import first_lines
from fairseq_ext.recipe.functions import preprocessing
from fairseq_ext.recipe.nodes import RecordsNode, maps
from fairseq_ext.recipe.nodes.table_keys import MESSAGES
from fairseq_ext.samples.rows import Rows, as_rows, token_column
from fairseq_ext.tokenizers.encoder import TextKind

#: What a passage is, among those after a chat's first. Every chat has a last one.
_CONTEXT, _RESPONSE, _LAST = 0, 1, 2


class PassageText(Text):
    """A row for each of the ``chosen`` passages of every chat in a file."""

    def __init__(
        self, chats: Text, before: Mapping[str, str], is_exact: bool, chosen: slice
    ) -> None:
        self.file, self._chats, self._chosen = chats.file, chats, chosen
        self._before, self._is_exact = dict(before), is_exact

    @property
    def content(self) -> Content:
        settings = sorted(self._before.items()), self._is_exact, repr(self._chosen)
        return ["passages", self._chats.content, repr(settings)]

    @property
    def size(self) -> int:
        return self._chats.size

    def _of(self, chat: str) -> list[Passage]:
        return list(passages(chat, self._before, is_exact=self._is_exact))[self._chosen]

    def _by_chat(self) -> Iterator[list[Passage]]:
        for cells in self._chats.blocks():
            yield from map(self._of, cells.to_pylist())

    def blocks(self, progress: Progress | None = None) -> Iterator[pa.Array]:
        for cells in self._chats.blocks(progress):
            texts = [p.text for chat in cells.to_pylist() for p in self._of(chat)]
            yield pa.array(texts, TEXT)

    def locate(self, row: int) -> str:
        ends = np.cumsum([len(chat) for chat in self._by_chat()])
        return self._chats.locate(int(ends.searchsorted(row, "right")))

    def kinds(self) -> np.ndarray:
        """Return whether each row is context, a response, or the last of its chat."""

        def scan() -> np.ndarray:
            found: list[int] = []
            for chat in self._by_chat():
                found += [_RESPONSE if p.is_response else _CONTEXT for p in chat[:-1]]
                found.append(_LAST)
            return np.array(found, np.int64)

        return cached_integers(digest("kinds", self.content), scan, [self.file])


class ChatRows(ByUse):
    """A row for each chat. The length of its ``target`` leaves out the padding.

    Args:
        before: The text before each role's turn.
        tokenize: Makes a ``TextDataset`` of texts, and takes its option ``eos``.
        is_exact: Whether its tokenizer writes white space.
    """

    def __init__(
        self,
        chats: Sequence[Text],
        origin: Origin,
        before: Mapping[str, str],
        tokenize: Callable[..., TextDataset],
        *,
        is_exact: bool,
        pad: int,
    ) -> None:
        # Some tokenizers put a space before a row's first text, and only before that.
        firsts = [PassageText(text, before, is_exact, slice(1)) for text in chats]
        others = [PassageText(text, before, is_exact, slice(1, None)) for text in chats]
        self._firsts = tokenize(Texts(firsts, origin, kind=TextKind.CELL), eos=False)
        self._others = tokenize(Texts(others, kind=TextKind.LATER_CELL), eos=True)
        kinds = np.concatenate([text.kinds().astype(np.int8) for text in others])
        self._is_response = StoredArray(kinds == _RESPONSE)
        self._bounds = StoredArray(np.append(0, np.flatnonzero(kinds == _LAST) + 1))
        self._kinds_checksum = zlib.crc32(kinds.data)
        self._pad, self.origin = pad, origin
        self.entries = [*self._firsts.entries, *self._others.entries]
        self.variant_count = self._others.variant_count  # With subword sampling.
        self.own_traits = self._others.traits | Traits(omits_padding=True)

    def __len__(self) -> int:
        return len(self._firsts)

    def _later_passages(
        self, indices: np.ndarray, uses: Uses
    ) -> tuple[np.ndarray, Uses, np.ndarray]:
        """Return the chats' rows in ``_others``, their uses, and each chat's first."""
        starts = self._bounds.array[indices]
        counts = self._bounds.array[indices + 1] - starts
        later_uses = uses.take(np.arange(len(indices)).repeat(counts))
        return ranges(starts, counts), later_uses, offsets_of(counts)[:-1]

    def _added_up(
        self, firsts: Lengths, others: Lengths, rows: np.ndarray, starts: np.ndarray
    ) -> Lengths:
        is_response = self._is_response.array[rows]
        # Only a response keeps its </s>.
        sizes = others[BARE].astype(np.int64) - ~is_response
        return {
            MESSAGES: firsts[BARE] + np.add.reduceat(sizes, starts),
            "target": np.add.reduceat(sizes * is_response, starts),
        }

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        rows, later_uses, starts = self._later_passages(indices, uses)
        firsts = self._firsts.lengths_of_uses(indices, uses)
        others = self._others.lengths_of_uses(rows, later_uses)
        return self._added_up(firsts, others, rows, starts)

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        rows, _, starts = self._later_passages(indices, Uses(1))
        firsts = self._firsts.max_lengths(indices)
        return self._added_up(firsts, self._others.max_lengths(rows), rows, starts)

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Rows:
        rows, later_uses, starts = self._later_passages(indices, uses)
        is_response = self._is_response.array[rows]
        first = token_column(as_rows(self._firsts.fetch_uses(indices, uses)), BARE)
        others = token_column(as_rows(self._others.fetch_uses(rows, later_uses)), BARE)
        sizes = others.lengths.astype(np.int64) - ~is_response
        tokens = Ragged(others.data, sizes, others.starts).flat()
        targets = np.where(is_response.repeat(sizes), tokens, self._pad)
        lengths = np.add.reduceat(sizes, starts)
        padding = Ragged(np.full_like(first.flat(), self._pad), first.lengths)
        return Rows(
            {
                MESSAGES: first.join(Ragged(tokens, lengths)),
                "target": padding.join(Ragged(targets, lengths)),
            }
        )

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return self.origin.places(indices)

    def locate(self, index: int, epoch: int) -> str:
        return self.origin(index)

    def checksum(self, epoch: int) -> str:
        tokens = (view.checksum(epoch) for view in (self._firsts, self._others))
        return digest(*tokens, self._kinds_checksum)


def open_chats(node: RecordsNode, table: RecordDataset, schema: Schema) -> ChatRows:
    """Tokenise a table's chats into the cache, or find them there."""
    if node.augment:
        raise ValueError(
            "`augment` cannot change a chat. Give it to the other corpora, or use "
            "`prompt` and `response`"
        )
    chats, before = table.texts(MESSAGES), node.turns or {}
    whole = [PassageText(text, before, False, slice(None)) for text in chats]
    sample = partial(first_lines, whole)
    tokenizer = schema.tokenizers.choose(node, MESSAGES, None, sample)
    tokenize = partial(
        TextDataset,
        dictionary=schema.symbols(MESSAGES),
        tokenizer=tokenizer,
        transforms=preprocessing(node.preprocess, node.language),
        sampling=node.sampling,
    )
    is_exact, pad = tokenizer.writes_white_space, schema.dictionary(MESSAGES).pad()
    return ChatRows(chats, table.origin, before, tokenize, is_exact=is_exact, pad=pad)


def chat_transforms(step: maps.MapStep, schema: Schema) -> list[Transform]:
    """Return a map for ``messages`` and for ``target``, so that they stay aligned."""
    if not isinstance(step, (maps.TruncateStep, maps.PrependStep)):
        raise ValueError(
            "a chat takes only the maps `truncate` and `prepend`, since any other "
            "would lose track of its responses. Give the map to the other corpora"
        )
    for field in set(step.field or ()) - {MESSAGES}:
        raise ValueError(f"a chat has no field `{field}`, only `{MESSAGES}`")
    if isinstance(step, maps.PrependStep):
        tags = [schema.token(MESSAGES, symbol) for symbol in step.token]
        padding = [schema.dictionary(MESSAGES).pad()] * len(tags)
        return [
            transforms.Prepend(tags, field=MESSAGES),
            transforms.Prepend(padding, field="target"),
        ]
    # No </s> is added, which would teach the model to stop in mid-turn.
    return [
        transforms.Truncate(step.max_length, field=field, eos=None, keep=step.keep)
        for field in (MESSAGES, "target")
    ]
