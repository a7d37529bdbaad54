"""Tokenising the lines that a trained model is given."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fairseq_ext.cache.fingerprint import digest, function_key
from fairseq_ext.tasks.checkpoint.frames import EOS, Frame, framed
from fairseq_ext.tokenizers import Tokenizer, schemes

Rows = list[list[str]]
#: A tag in some kind of brackets, such as <news>, __de__, >>deu<< or [de_DE].
_BRACKETED = re.compile(r"[<>\[{(]+\S+[<>\]})]|__\S+__")


def bracketed(symbols: Collection[str]) -> list[str]:
    """Return the symbols that look like tags."""
    return list(filter(_BRACKETED.fullmatch, symbols))


class Tags(NamedTuple):
    """The words of a line that are one token each, and are not preprocessed."""

    #: A tag such as ``formal`` is only a word once the line's text has begun.
    leading: frozenset[str] = frozenset()
    anywhere: frozenset[str] = frozenset()

    def cut(self, line: str) -> tuple[list[str], list[str]]:
        """Return the texts around a line's tags, and the tags, which are one fewer."""
        texts, tags, start, known = [], [], 0, self.leading
        # One space on each side sets a tag apart. Any more belongs to the text.
        for word in re.finditer(r"\S+", line):
            if word[0] in known:
                texts.append(line[start : max(start, word.start() - 1)])
                tags.append(word[0])
                start = word.end() + 1
            else:
                known = self.anywhere
        return [*texts, line[start:]], tags


class Pipeline(NamedTuple):
    """A tokenizer, and the functions that prepare its text."""

    tokenizer: Tokenizer
    steps: Sequence[Callable[[str], str]]
    #: Whether training kept all white space, if the tokenizer can write it.
    is_exact: bool = False

    def split(self, lines: list[str], exactly: bool, continues: bool) -> Rows:
        for step in self.steps:
            lines = list(map(step, lines))
        if not lines:
            return []
        if exactly and self.is_exact:
            return self.tokenizer.split_exactly(lines, continues=continues)
        return self.tokenizer.split(lines)

    def has_made(self, line: str) -> bool:
        """Say whether a line is plainly the tokenizer's output, and not raw text."""
        tokenizer = self.tokenizer
        if not tokenizer.is_tokenized(line):
            return False
        # Any few numbers are ids of GPT-2's too, but they seldom spell several words.
        is_numbers = schemes.GPT2_IDS.marks(line)
        return not is_numbers or len(tokenizer.join(line.split()).split()) > 1


class InputTokenizer(Tokenizer):
    """Reads raw lines of one language as training did. A tokenised line is kept.

    Args:
        pipelines: Those of the language's corpora. If they give a line different
            tokens, that is an error, since any of them may be the wrong one.
        frames: If given, a line gets the tags that all of these have.
    """

    def __init__(
        self, pipelines: Sequence[Pipeline], tags: Tags, frames: Sequence[Frame] = ()
    ) -> None:
        self._pipelines, self.tags, self._frames = pipelines, tags, frames
        self._first = pipelines[0].tokenizer
        keys = [[p.tokenizer.key, *map(function_key, p.steps)] for p in pipelines]
        exact = [pipeline.is_exact for pipeline in pipelines]
        if all(None not in own for own in keys):
            self.key = digest("input", keys, exact, list(map(sorted, tags)), frames)

    def check_dictionary(self, symbols: Sequence[str]) -> None:
        for pipeline in self._pipelines:
            pipeline.tokenizer.check_dictionary(symbols)

    def word_starts(self, symbols: Sequence[str]) -> list[bool] | None:
        return self._first.word_starts(symbols)

    def symbols(self) -> Sequence[str]:
        return self._first.symbols()

    def pieces(self, symbols: Sequence[str]) -> Sequence[str]:
        return self._first.pieces(symbols)

    @property
    def writes_white_space(self) -> bool:
        pipelines = self._pipelines
        return all(p.is_exact and p.tokenizer.writes_white_space for p in pipelines)

    def is_tokenized(self, line: str) -> bool:
        return any(pipeline.has_made(line) for pipeline in self._pipelines)

    def split(self, lines: list[str]) -> Rows:
        return self._split(lines, exactly=False, continues=False)

    def split_exactly(self, texts: list[str], *, continues: bool = False) -> Rows:
        return self._split(texts, exactly=True, continues=continues)

    def _split(self, lines: list[str], *, exactly: bool, continues: bool) -> Rows:
        rows = [line.split() for line in lines]
        cuts = {number: self.tags.cut(line) for number, line in enumerate(lines)}
        raw = {n: c for n, c in cuts.items() if not self.is_tokenized(" ".join(c[0]))}
        wanted = [t for texts, tags in raw.values() for t in texts if t or not tags]
        tokens = dict(
            zip(wanted, self._agreed(wanted, exactly, continues), strict=True)
        )
        for number, (texts, tags) in raw.items():
            rows[number] = list(tokens.get(texts[0], ()))
            for tag, text in zip(tags, texts[1:], strict=True):
                rows[number] += [tag, *tokens.get(text, ())]
        return list(map(self._framed, rows)) if self._frames else rows

    def _agreed(self, texts: list[str], exactly: bool, continues: bool) -> Rows:
        first, *others = (p.split(texts, exactly, continues) for p in self._pipelines)
        for other in others:
            for text, one, another in zip(texts, first, other, strict=True):
                if list(one) != list(another):
                    raise ValueError(
                        "the corpora that this model was trained on differ in "
                        f"`tokenizer` or `preprocess`, so {text[:80]!r} could be "
                        f"{' '.join(one)[:80]!r} or {' '.join(another)[:80]!r}. To "
                        "choose, give a --recipe whose `train` has only the corpus "
                        "that your text is like"
                    )
        return first

    def _framed(self, row: list[str]) -> list[str]:
        *tokens, last = framed([*row, EOS], self._frames, self.tags.leading)
        if last != EOS:
            raise ValueError(
                f"this model's sources end in {last}, after {EOS}. Give the text as a "
                "split of a recipe, with the `append` map of training"
            )
        return tokens

    def join(self, tokens: list[str]) -> str:
        return self._maker_of(tokens).join(tokens)

    def join_exactly(self, tokens: list[str]) -> str:
        if not self.writes_white_space:
            return self.join(tokens)
        return self._maker_of(tokens).join_exactly(tokens)

    def _maker_of(self, tokens: list[str]) -> Tokenizer:
        """Return the tokenizer whose marks some tokens bear, or else the first."""
        own = (pipeline.tokenizer for pipeline in self._pipelines)
        marked = (t for t in own if t.scheme and t.scheme.marks(" ".join(tokens)))
        return next(marked, self._first)
