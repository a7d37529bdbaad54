"""GPT-2's byte-level BPE, as RoBERTa and BART use it."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data.encoders.gpt2_bpe_utils import Encoder, bytes_to_unicode

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.formats.lines import read_lines
from fairseq_ext.tokenizers import schemes
from fairseq_ext.tokenizers.base import SpacedTokenizer, read_model

# fairseq's names for the two files, and Hugging Face's.
_NAMES = ("encoder.json", "vocab.bpe"), ("vocab.json", "merges.txt")
_MAX_CACHED_WORDS = 1 << 19
# How a space is spelt within a token.
_SPACE = "\u0120"
#: How many of a dictionary's symbols ``check_dictionary`` needs, and reads at most.
_LEAST_COMPARED, _MOST_COMPARED = 50, 2000


class Gpt2Tokenizer(SpacedTokenizer):
    """Gives GPT-2's ids, written out, as fairseq's ``--bpe gpt2`` does.

    Args:
        place: The folder of ``encoder.json`` and ``vocab.bpe``, or the two files.
    """

    scheme = schemes.GPT2_IDS

    def __init__(self, place: PathLike | Sequence[PathLike]) -> None:
        paths = _files_in(place) if isinstance(place, (str, os.PathLike)) else place
        if len(paths) != 2:
            raise ValueError("`gpt2` takes a folder, or [encoder.json, vocab.bpe]")
        self.files, contents, checksums = zip(
            *(read_model(path, "GPT-2's file") for path in paths), strict=True
        )
        ids, merges = _ids(self.files[0], contents[0]), self.files[1]
        pairs = []
        for number, line in enumerate(read_lines(merges), 1):
            if line.strip() and not (number == 1 and line.startswith("#version")):
                pairs.append(tuple(line.split()))
                if len(pairs[-1]) != 2 or "".join(pairs[-1]) not in ids:
                    raise ValueError(
                        f"{merges}, line {number}: {line[:80]!r} is not two parts of a "
                        f"token in {self.files[0]}. Give the two files of one model"
                    )
        # A truncated file of merges would still give ids, but of shorter pieces.
        for token in sorted(ids.keys() - map("".join, pairs)):
            if token.startswith(_SPACE) and token != _SPACE:
                raise ValueError(
                    f"{merges} has no line that makes the token {token!r} of "
                    f"{self.files[0]}, so it is incomplete. Download it again"
                )
        self._encoder = Encoder(ids, pairs)
        self._tokens = {str(number): token for token, number in ids.items()}
        self._words: dict[str, str] = {}
        self.key = digest("gpt2", checksums)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files,)  # fairseq's encoder cannot be pickled.

    def spaced(self, lines: list[str]) -> list[str]:
        if len(self._words) > _MAX_CACHED_WORDS:
            self._words, self._encoder.cache = {}, {}
        rows, known = list(map(self._encoder.pat.findall, lines)), self._words
        for word in set(itertools.chain.from_iterable(rows)).difference(known):
            known[word] = " ".join(map(str, self._encoder.encode(word)))
        return [" ".join(map(known.__getitem__, row)) for row in rows]

    @property
    def writes_white_space(self) -> bool:
        return True

    def split_exactly(
        self, texts: list[str], *, continues: bool = False
    ) -> list[list[str]]:
        return [row.split() for row in self.spaced(texts)]

    def join(self, tokens: list[str]) -> str:
        return " ".join(self.join_exactly(tokens).strip().splitlines())

    def join_exactly(self, tokens: list[str]) -> str:
        # Symbols such as <unk> and madeupword0000 are not ids, and stay as they are.
        runs = itertools.groupby(tokens, self._tokens.__contains__)
        return "".join(
            self._encoder.decode(map(int, run)) if are_ids else "".join(run)
            for are_ids, run in runs
        )

    def readable(self, tokens: list[str]) -> str:
        return self.join(tokens)

    def could_give(self, tokens: list[str]) -> bool:
        # One or two numbers are as likely to be text.
        return len(tokens) > 2 and all(token in self._tokens for token in tokens)

    def check_dictionary(self, symbols: Sequence[str]) -> None:
        """Refuse a ``vocab.json`` that has been renumbered by this very dictionary.

        RoBERTa's and BART's ``dict.txt`` list GPT-2's ids. Hugging Face's folders for
        those models give each token its place in that dictionary instead. GPT-2's own
        ids follow from the merges, so the dictionary can be read that way. If its
        tokens then come in this file's order, the file is such a renumbering.
        """
        listed = [int(symbol) for symbol in symbols if symbol in self._tokens]
        listed = listed[:_MOST_COMPARED]
        merged = map("".join, self._encoder.bpe_ranks)
        by_gpt2_id = [*bytes_to_unicode().values(), *merged]
        tokens = (by_gpt2_id[number] for number in listed if number < len(by_gpt2_id))
        places = [self._encoder.encoder.get(token, -1) for token in tokens]
        if len(places) < _LEAST_COMPARED:
            return
        # A dictionary that simply lists the ids in order would rise under any reading.
        if _share_rising(places) > 0.95 and _share_rising(listed) < 0.8:
            raise ValueError(
                f"the dictionary lists GPT-2's ids, but {self.files[0]} numbers the "
                "tokens differently, as Hugging Face's folders of RoBERTa and BART do, "
                "so each would be read as another word. Give `gpt2` the folder of "
                "openai-community/gpt2, or GPT-2's encoder.json and vocab.bpe"
            )

    def symbols(self) -> Sequence[str]:
        return list(self._tokens)

    def pieces(self, symbols: Sequence[str]) -> Sequence[str]:
        return [self._tokens.get(symbol, symbol) for symbol in symbols]

    def word_starts(self, symbols: Sequence[str]) -> list[bool]:
        return [self._tokens.get(s, _SPACE).startswith(_SPACE) for s in symbols]


def _share_rising(numbers: list[int]) -> float:
    """Return the share of the numbers that are greater than the one before."""
    return float((np.diff(numbers) > 0).mean())


def _files_in(place: PathLike) -> list[Path]:
    folder = Path(place).expanduser().absolute()
    for names in _NAMES:
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    wanted = ", or ".join(" and ".join(names) for names in _NAMES)
    raise FileNotFoundError(f"`gpt2` needs a folder with {wanted}. {folder} is not one")


def _ids(file: Path, content: bytes) -> dict[str, int]:
    try:
        return {token: int(number) for token, number in json.loads(content).items()}
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise ValueError(
            f"{file} is not GPT-2's encoder.json, which maps each token to a number. "
            "Download it again"
        ) from None
