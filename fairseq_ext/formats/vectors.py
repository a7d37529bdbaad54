"""Pretrained word vectors: GloVe, word2vec (text and binary) and fastText's .vec."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.core.errors import printable_errors
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.hashing import key_of
from fairseq_ext.formats.lines import read_lines
from fairseq_ext.formats.streams import read_bytes

_MAX_DIMENSION = 1 << 16
_MAX_WORD_BYTES = 1 << 16
_FASTTEXT_MODEL = b"\xba\x16\x4f\x2f"

Entry = tuple[str, np.ndarray]


class WordVectors(NamedTuple):
    """A float32 matrix with a row for each symbol, and which rows the file had."""

    matrix: np.ndarray
    found: np.ndarray


def load_word_vectors(
    path: PathLike, dictionary: Dictionary, *, seed: int = 1, **options: Any
) -> np.ndarray:
    """Return the float32 embedding matrix of :func:`match_word_vectors`."""
    return match_word_vectors(path, dictionary, seed=seed, **options).matrix


@printable_errors()
def match_word_vectors(
    path: PathLike,
    dictionary: Dictionary,
    *,
    seed: int = 1,
    lowercase: bool = False,
    binary: bool | None = None,
    encoding: str | None = None,
) -> WordVectors:
    """Look up each symbol of a fairseq dictionary, reading the file once.

    Padding gets zeros. Any other missing symbol gets normal noise with the spread of
    the vectors found, chosen by the seed and the symbol. If the file has a word
    twice, its first vector is used.

    Args:
        path: The vectors; plain or compressed.
        dictionary: A fairseq ``Dictionary``.
        seed: Chooses the values of missing symbols.
        lowercase: Look for a missing symbol in lower case too.
        binary: Whether it is word2vec's binary format; by default the content tells.
        encoding: The encoding of a text file; UTF-8 by default.
    """
    symbols = list(dictionary.symbols)
    wanted = {*symbols, *(symbol.lower() for symbol in symbols if lowercase)}
    if _is_binary(path) if binary is None else binary:
        entries = _binary_entries(path, wanted)
    else:
        entries = _text_entries(path, wanted, encoding)
    vectors: dict[str, np.ndarray] = {}
    for word, vector in entries:
        vectors.setdefault(word, vector)
    words = [s.lower() if lowercase and s not in vectors else s for s in symbols]
    found = np.array([word in vectors for word in words])
    found[dictionary.pad()] = False
    if not found.any():
        raise ValueError(
            f"{path} has a vector for none of the dictionary's {len(symbols):,} "
            "symbols. Check its language, and that the dictionary holds whole words"
        )
    known = np.stack([vectors[words[row]] for row in np.flatnonzero(found)])
    matrix = np.empty((len(symbols), known.shape[1]), np.float32)
    matrix[found] = known
    spread = float(np.sqrt(np.square(known, dtype=np.float64).mean()))
    for row in np.flatnonzero(~found):
        rng = np.random.default_rng(key_of("vectors", seed, symbols[row]))
        matrix[row] = rng.normal(0, spread, known.shape[1])
    matrix[dictionary.pad()] = 0
    return WordVectors(matrix, found)


def _is_binary(path: PathLike) -> bool:
    head = next(read_bytes(path), b"")
    if head.startswith(_FASTTEXT_MODEL):
        raise ValueError(f"{path} is a fastText model. Use the .vec file made with it")
    start = re.match(rb"\d+ (\d{1,6}) *\r?\n\s*[^ ]+ ", head)
    if not start:
        return False
    # In a text file, each value takes at least a digit and a space.
    values = head[start.end() : start.end() + 4 * int(start[1])]
    line = re.split(rb"[\r\n]", values)[0]
    is_text = (
        re.fullmatch(rb"[\x20-\x7e\t]*", line) and len(line) >= 2 * int(start[1]) - 1
    )
    return not is_text and bool(re.search(rb"[^\x20-\x7e\t\r\n]", values))


def _text_entries(
    path: PathLike, wanted: Container[str], encoding: str | None
) -> Iterator[Entry]:
    announced, dimension, count = None, 0, 0
    for number, line in enumerate(read_lines(path, encoding=encoding), 1):
        # Only ASCII spaces separate fields: some words hold a no-break space.
        line = line.replace("\t", " ").strip(" ")
        if not line:
            continue
        if "  " in line:
            line = re.sub(" +", " ", line)
        if not dimension and re.fullmatch(r"\d{1,18} [1-9]\d{0,5}", line):
            announced, dimension = map(int, line.split())
            continue
        values = line.count(" ")
        dimension = dimension or values
        word = line.partition(" ")[0]
        if values > dimension:  # GloVe's largest file has words such as ". . .".
            word = line.rsplit(" ", dimension)[0]
        if values < max(dimension, 1) or re.search(r" -?\d+\.\d+$", word):
            raise ValueError(
                f"{path}, line {number}: expected a word and {dimension or 'its'} "
                f"values, found {values}. Correct the line, or copy the file again"
            )
        count += 1
        # The first line is always parsed, to tell vectors from other text.
        if word in wanted or count == 1:
            yield word, _parsed(line[len(word) + 1 :], f"{path}, line {number}")
    if not count and not announced:
        raise ValueError(f"{path} is empty. Check that it was saved or copied whole")
    if announced not in (None, count):
        raise _miscounted(path, announced, count)


def _parsed(values: str, where: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return _finite(np.array(values.split(" "), np.float32), where)
    except ValueError:
        raise ValueError(
            f"{where}: the values are not all finite numbers such as -0.25: "
            f"{values!r:.60}. Correct the line"
        ) from None


def _finite(vector: np.ndarray, where: str) -> np.ndarray:
    if not np.isfinite(vector).all():
        raise ValueError(f"{where}: a value is not finite. Copy the file again")
    return vector


def _binary_entries(path: PathLike, wanted: Container[str]) -> Iterator[Entry]:
    blocks = read_bytes(path)
    data = next(blocks, b"")
    header = re.match(rb"(\d{1,18}) (\d{1,6}) *\r?\n", data)
    if not header or not 0 < int(header[2]) <= _MAX_DIMENSION:
        raise ValueError(
            f"{path}, line 1: expected word2vec's count of words and of values, such "
            "as '71291 200'. Check that it is the right file"
        )
    announced, size, at, count = int(header[1]), 4 * int(header[2]), header.end(), 0
    while True:
        space = data.find(b" ", at)
        if 0 <= space < len(data) - size:
            # word2vec truncates long words by bytes, even within a character.
            word = data[at:space].lstrip(b"\n").decode(errors="replace")
            at, count = space + 1 + size, count + 1
            if word in wanted:
                vector = np.frombuffer(data[space + 1 : at], "<f4")
                yield word, _finite(vector, f"{path}, word {count}")
        elif len(data) - at < size + _MAX_WORD_BYTES and (more := next(blocks, None)):
            data, at = data[at:] + more, 0
        else:
            break
    if count != announced or data[at:].strip():
        raise _miscounted(path, announced, count)


def _miscounted(path: PathLike, announced: int | None, count: int) -> ValueError:
    return ValueError(
        f"{path}, line 1: it announces {announced:,} words, but has {count:,} whole "
        "ones. Copy the file again, or correct that line if you shortened it"
    )
