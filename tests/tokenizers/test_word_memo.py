"""Cutting each distinct word once gives the ids of cutting whole lines."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.tokenizers import make_tokenizer, word_memo
from fairseq_ext.tokenizers.encoder import Encoder, RowShape
from fairseq_ext.tokenizers.word_table import WordTable
from support.tiny_tokenizers import WORDS, sentences, stock_rows, write_sentencepiece

# Each model's options, and whether it may go by words.
MODELS = {
    "plain": ({}, True),
    "identity": ({"normalization_rule_name": "identity"}, True),
    "folded": ({"normalization_rule_name": "nfkc_cf"}, True),
    "bytes": ({"byte_fallback": True, "vocab_size": 350}, True),
    "symbols": ({"user_defined_symbols": ["<x>", "og", "▁ru"]}, True),
    "own rules": ({"rules": "61 62\t63\n7A\t20 7A 20\n21\t\n"}, True),
    "symbol of two words": ({"user_defined_symbols": ["a▁dog"]}, False),
    "symbol with a space": ({"user_defined_symbols": ["a dog"]}, False),
    "rule of two words": ({"rules": "61 20 64\t63\n"}, False),
    "rule that ends in a space": ({"rules": "61 20\t63\n"}, False),
    "rule that writes the mark": ({"rules": "7A\t2581\n"}, False),
    "rule that writes two spaces": ({"rules": "7A\t61 20 20\n"}, False),
    "phrases": ({"split_by_whitespace": False, "vocab_size": 200}, False),
    "suffix": ({"treat_whitespace_as_suffix": True}, False),
    "no prefix": ({"add_dummy_prefix": False}, False),
    "all spaces": ({"remove_extra_whitespaces": False}, False),
}
PARTS = [
    *WORDS,
    *" " * 30,
    *"\t\r\n\0\x01\x85\xa0\u200b\u0308\u3000\ufeff\ufb01¨´漢😀▁abz!or",
    *["<unk>", "<x>", "<s>", "<0x41>", "a dog", "oooo", "aaaaa", "r" * 50, "é" * 50],
]
LINES = st.lists(st.lists(st.sampled_from(PARTS), max_size=25).map("".join), min_size=1)


def assert_exact(tokenizer, blocks, apply=map):
    rows = [tokenizer.split(lines) for lines in blocks]
    words, _ = stock_rows(" ".join, [row for block in rows for row in block])
    encoder = Encoder(words, tokenizer, RowShape(eos=False))

    def encode(lines):
        [ids] = encoder.encode(pa.array(lines, pa.large_string()), 0).variants
        return [[words[n] for n in ids.row(row)] for row in range(len(ids))]

    assert list(apply(encode, blocks)) == rows


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def kind(request):
    return request.param


@pytest.fixture(scope="module", params=MODELS)
def model(request, kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    options, is_by_words = MODELS[request.param]
    options = {**options, "model_type": kind}
    if "rules" in options:
        (folder / "rules.tsv").write_text(options.pop("rules"))
        options["normalization_rule_tsv"] = str(folder / "rules.tsv")
    path = write_sentencepiece(folder / "spm.model", **options)
    return make_tokenizer(path), is_by_words


def test_only_models_that_keep_words_apart_go_by_words(model):
    tokenizer, is_by_words = model
    assert (tokenizer.word_tokenizer is not None) == is_by_words


@pytest.mark.slow
@given(first=LINES, second=LINES)
def test_words_give_the_ids_of_lines(model, first, second):
    assert_exact(model[0], [first, second])


def test_ordinary_words_need_no_second_cut(kind, tmp_path):
    tokenizer = make_tokenizer(write_sentencepiece(tmp_path / "m", model_type=kind))
    words = ["the", "dogs", "Hundecat", "<unk>", "", "a漢字dog"]
    _, cost, slack, _ = tokenizer.word_tokenizer(words)
    assert (slack > 20 * cost.sum()).all()


def test_ties_fall_as_they_do_within_the_line(tmp_path):
    # With pieces of two characters at most, "ooo" is "o oo" or "oo o".
    model = write_sentencepiece(tmp_path / "m", max_sentencepiece_length=2)
    tokenizer = make_tokenizer(model)
    lines = [f"{line} t{'oar'[n % 3] * 5}" for n, line in enumerate(sentences())]
    alone = [list(chain(*tokenizer.split(line.split()))) for line in lines]
    assert alone != tokenizer.split(lines), "these lines have no tie that matters"
    assert_exact(tokenizer, [lines])


def test_ties_after_unknown_characters_fall_as_within_the_line(tmp_path):
    tokenizer = make_tokenizer(
        write_sentencepiece(tmp_path / "m", max_sentencepiece_length=2)
    )
    words = [f"{'漢' * (n % 40)}t{'oar'[n % 3] * 5}" for n in range(300)]
    assert_exact(tokenizer, [list(map(" ".join, zip(sentences(), words, strict=True)))])


@given(st.lists(st.lists(st.text("ab\0é", max_size=20), min_size=1), min_size=1))
def test_two_words_share_a_number_only_if_they_are_equal(blocks):
    # With just enough room, many keys want the same place.
    spaced = [[f"{word} ".encode() for word in block] for block in blocks]
    room = 1 + sum(len(word) // 8 + 1 for block in spaced for word in block)
    table, seen = WordTable(room), set()
    for words in spaced:
        sizes = np.array(list(map(len, words)))
        text = np.frombuffer(b"".join(words) + b"x" * 8, np.uint8)
        numbers = table.numbers(text, sizes.cumsum() - sizes, sizes)
        seen |= set(zip(words, numbers.tolist(), strict=True))
    assert len(seen) == len(dict(seen)) == len(set(dict(seen).values()))


def test_a_failure_leaves_the_memo_usable(tmp_path):
    tokenizer = make_tokenizer(write_sentencepiece(tmp_path / "m"))
    faults = [MemoryError()]

    def tokenize_words(words):
        if faults:
            raise faults.pop()
        return tokenizer.word_tokenizer(words)

    memo, lines = word_memo.WordMemo(tokenize_words, None), pa.array(["the dog"])
    with pytest.raises(MemoryError):
        memo.ids(lines)
    assert memo.ids(lines).flat().tolist() == tokenizer.processor.encode("the dog")


def test_threads_share_a_memo_that_fills_up(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(word_memo, "MAX_CHUNKS", 450)
    tokenizer = make_tokenizer(write_sentencepiece(tmp_path / "m", model_type=kind))
    blocks = [[s.replace("e ", "e") for s in sentences(20, n)] for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_exact(tokenizer, blocks, pool.map)
