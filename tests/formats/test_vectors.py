import gzip
import struct

import numpy as np
import pytest
from fairseq.data import Dictionary

from fairseq_ext.formats import streams
from fairseq_ext.formats.vectors import load_word_vectors, match_word_vectors


def binary(between):
    a, b = struct.pack("<2f", 0.5, -1), struct.pack("<2f", 2, 3)
    return b"2 2\na " + a + between + "é ".encode() + b + between


def load(tmp_path, data, symbols="aéx", **options):
    (tmp_path / "vectors").write_bytes(data.encode() if isinstance(data, str) else data)
    dictionary = Dictionary(extra_special_symbols=symbols)
    return load_word_vectors(tmp_path / "vectors", dictionary, **options)


@pytest.mark.parametrize(
    "data",
    [
        "a 0.5 -1\né 2 3\n",
        "2 2\na 0.5 -1 \né 2 3 \n",
        "\ufeff2 2\r\na\t0.5  -1\r\n\r\né 2 3",
        "a 0.5 -1\n. . . 7 7\né\u00a0b 8 8\né 2 3\na 9 9\n",
        binary(b""),
        binary(b"\n"),
        gzip.compress(binary(b"\n"), mtime=0),
    ],
)
def test_every_format_gives_the_same_matrix(tmp_path, data, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 16)
    matrix = load(tmp_path, data)
    assert (matrix.shape, matrix.dtype) == ((7, 2), np.float32)
    assert matrix[[1, 4, 5]].tolist() == [[0, 0], [0.5, -1], [2, 3]]


def test_missing_words_follow_the_seed_and_the_word(tmp_path):
    x = load(tmp_path, "a 1 2\n", "ax")[5].tolist()
    assert load(tmp_path, "a 1 2\n", "xya")[4].tolist() == x != [0, 0]
    assert load(tmp_path, "a 1 2\n", "ax", seed=2)[5].tolist() != x
    assert load(tmp_path, "a 1 2\n", "A", lowercase=True)[4].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a 1 2\nb 1\n", "line 2: expected a word and 2 values, found 1"),
        ("b 1 2\na 0.1 0.2 0.3\n", "line 2: expected a word and 2 values, found 3"),
        ("b 1 2\na 1 nan\n", "line 2: the values are not all finite"),
        ("just some text\n", "line 1: the values are not all finite numbers"),
        ("3 2\na 1 2\n", "announces 3 words, but has 1"),
        (binary(b"")[:-1], "announces 2 words, but has 1"),
        ("b 1 2\n", "none of the dictionary's"),
    ],
)
def test_faults_are_explained(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, data)


@pytest.mark.parametrize(
    ("name", "words", "dimension", "first"),
    [
        ("glove.txt", ["the", "ö"], 50, 0.418),
        ("word2vec.bin", ["the", "to"], 10, 0.421453),
        ("fasttext_ru.vec", ["и", "в"], 5, -0.11189),
    ],
)
def test_real_files_load(shared_data, name, words, dimension, first):
    dictionary = Dictionary(extra_special_symbols=words)
    matrix, found = match_word_vectors(shared_data / "wordvec" / name, dictionary)
    assert matrix.shape == (6, dimension)
    assert found[4:].all()
    assert matrix[4, 0] == pytest.approx(first, abs=1e-6)
