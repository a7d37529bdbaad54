"""The space between two rows of tokens that are joined.

SentencePiece begins every row with a space, which Chinese must not have between its
sentences. GPT-2 begins none with one, which English needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import regex
from fairseq.data import Dictionary

from fairseq_ext.core.languages import CJK, language_of
from fairseq_ext.core.ragged import Ragged, offsets_of
from fairseq_ext.core.splicing import spliced
from fairseq_ext.tokenizers.base import WORD_START, Tokenizer
from fairseq_ext.tokenizers.spec import make_tokenizer
from fairseq_ext.tokenizers.spelling import BYTE_LEVEL_SPACE, TAG, spellings

#: The bytes that are read on each side of a seam: a space and a Chinese character.
_BYTES = 4
#: Stands for the text of a tag or a special symbol.
_NO_TEXT = b"<>"
_GPT2_END_OF_TEXT = "50256"
#: The characters beside which a seam has no space, by whether the language is known to
#: have spaces between its sentences. Two Latin words are kept apart even in Chinese.
_TIGHT = {True: r"(?!)", None: rf"[{CJK}]", False: rf"(?:[{CJK}]|[^\w\s!-~])"}


class Seam:
    """Tells ``Join`` how to put the right space between two rows of one field.

    Args:
        tokenizer: What made the tokens: any value that ``TextDataset`` takes. Without
            one, the dictionary's symbols must show it.
        language: The code of the field's language. Without one, the script on each
            side of a seam decides.

    Attributes:
        is_needed: Whether any row would change.
        most_growth: The most tokens that a seam adds.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        tokenizer: object = None,
        language: str | None = None,
    ) -> None:
        built, symbols = make_tokenizer(tokenizer), dictionary.symbols
        known = language_of(language)
        spaces_sentences = known and known.spaces_sentences
        self._tight = _TIGHT[spaces_sentences]
        self._removes = _begins_rows_with_space(symbols, built)
        self.is_needed, self.most_growth = False, 0
        if self._removes and spaces_sentences:
            return
        texts = spellings(symbols, built)
        if texts is None:
            _refuse_bare_ids(dictionary)
            return
        for number, symbol in enumerate(symbols):
            if number < dictionary.nspecial or TAG.fullmatch(symbol):
                texts[number] = _NO_TEXT
        if self._removes and not regex.search(f"[{CJK}]", "".join(symbols)):
            return
        self._texts = _ragged(texts, np.uint8)
        #: What each token becomes at the start of a row whose space is wrong.
        self._respelt = _ragged(_respelt(texts, self._removes), np.int32)
        self.is_needed = True
        self.most_growth = int(self._respelt.lengths.max()) - 1

    def mended(self, rows: Ragged, counts: np.ndarray) -> Ragged:
        """Return the rows, each fit to come after the one before it in its join.

        Args:
            rows: The rows of all joins, with no end-of-sentence at a seam.
            counts: The number of rows in each join.
        """
        filled = np.flatnonzero(rows.lengths)
        joins = np.arange(len(counts)).repeat(counts)[filled]
        seams = np.flatnonzero(joins[1:] == joins[:-1])
        before, after = filled[seams], filled[seams + 1]
        ends = self._edges(rows.take(before), at_end=True)
        starts = self._edges(rows.take(after), at_end=False)
        is_tight = _matching(rf"{self._tight}$", ends)
        is_tight |= _matching(rf"^ ?{self._tight}", starts)
        # A space before the full stop shows text that was divided into words.
        is_tight &= ~_matching(r" .$", ends)
        if self._removes:
            wrong = after[is_tight]
        else:
            is_apart = _matching(r"\s$", ends) | _matching(r"^\s", starts)
            wrong = after[~is_tight & ~is_apart]
        starts, lengths = rows.starts[wrong], rows.lengths[wrong]
        firsts = self._respelt.take(rows.data[starts])
        rests = Ragged(rows.data, lengths - 1, starts + 1)
        return spliced(rows, wrong, firsts.join(rests))

    def _edges(self, rows: Ragged, *, at_end: bool) -> np.ndarray:
        """Return the first or the last bytes of each row's text, as one item each."""
        tokens = _edge(rows, at_end)
        texts = self._texts.take(tokens.flat())
        sizes = np.diff(offsets_of(texts.lengths)[offsets_of(tokens.lengths)])
        edges = _edge(Ragged(texts.flat(), sizes), at_end)
        return edges.pad(0, width=_BYTES).view(f"S{_BYTES}").ravel()


def _edge(rows: Ragged, at_end: bool) -> Ragged:
    lengths = np.minimum(rows.lengths, _BYTES)
    starts = rows.starts + (rows.lengths - lengths if at_end else 0)
    return Ragged(rows.data, lengths, starts)


def _matching(pattern: str, edges: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(edges, return_inverse=True)
    search = regex.compile(pattern).search
    found = [bool(search(edge.decode(errors="ignore"))) for edge in distinct]
    return np.array(found, bool)[places]


def _begins_rows_with_space(symbols: Sequence[str], tokenizer: Tokenizer) -> bool:
    if not tokenizer.symbols():  # The text came in pieces, or was binarized.
        return any(symbol.startswith(WORD_START) for symbol in symbols)
    [tokens] = tokenizer.split(["a"])
    return "".join(tokenizer.pieces(tokens)).startswith((WORD_START, BYTE_LEVEL_SPACE))


def _refuse_bare_ids(dictionary: Dictionary) -> None:
    numbers = sum(map(str.isdigit, dictionary.symbols))
    if _GPT2_END_OF_TEXT in dictionary and numbers > 0.9 * len(dictionary):
        raise ValueError(
            "`join` cannot put a space between rows of GPT-2's ids without the "
            "tokenizer. Read the raw text, with `tokenizer: {gpt2: FOLDER}`"
        )


def _respelt(texts: list[bytes], removes: bool) -> list[list[int]]:
    """Return the ids of each token without its space, or else with one.

    A token stays as it is if the dictionary lacks the pieces for that.
    """
    # A letter and a byte may have one text. The more frequent symbol comes first.
    ids = {text: number for number, text in reversed(list(enumerate(texts)))}
    rows = []
    for number, text in enumerate(texts):
        wanted = text.removeprefix(b" ") if removes else b" " + text
        found = None if text in (wanted, _NO_TEXT) else _longest_pieces(wanted, ids)
        rows.append([number] if found is None else found)
    return rows


def _longest_pieces(text: bytes, ids: Mapping[bytes, int]) -> list[int] | None:
    """Spell a text with the longest piece that fits, again and again."""
    found = []
    while text:
        size = next((n for n in range(len(text), 0, -1) if text[:n] in ids), None)
        if size is None:
            return None
        found.append(ids[text[:size]])
        text = text[size:]
    return found


def _ragged(rows: Sequence[Sequence[int]], dtype: type[np.integer]) -> Ragged:
    items = np.fromiter(itertools.chain.from_iterable(rows), dtype)
    return Ragged(items, np.fromiter(map(len, rows), np.int64))
