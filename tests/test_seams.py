"""The space that ``join`` puts between two rows."""

import pickle

import numpy as np
import pytest
from fairseq.data import Dictionary

from fairseq_ext import TextDataset, ZipDataset
from fairseq_ext.testing import check_dataset
from fairseq_ext.tokenizers import make_tokenizer
from fairseq_ext.transforms import Join, Seam, Truncate
from support.tiny_tokenizers import (
    sentences,
    write_gpt2,
    write_json,
    write_sentencepiece,
)

CHINESE = ["我们在跑。", "他说“好。”", "我们买了iPhone", "Apple很大。", "猫在睡觉。"]
ENGLISH = ["A dog runs.", "A cat sleeps.", "über é", "running (so)"]
LINES = [*sentences(), *CHINESE * 40, *ENGLISH * 40]
TOKENIZERS = {
    "sentencepiece": lambda at: write_sentencepiece(
        at / "m", LINES, vocab_size=150, character_coverage=1
    ),
    "byte fallback": lambda at: write_sentencepiece(
        at / "m", LINES[:-180], vocab_size=400, byte_fallback=True
    ),
    "no prefix": lambda at: write_sentencepiece(
        at / "m", LINES, vocab_size=150, character_coverage=1, add_dummy_prefix=False
    ),
    "gpt2": lambda at: {"gpt2": write_gpt2(at / "gpt2", LINES)},
    "json": lambda at: write_json(at / "tokenizer.json", LINES),
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request, tmp_path_factory):
    return make_tokenizer(TOKENIZERS[request.param](tmp_path_factory.mktemp("model")))


def joined(tokenizer, folder, lines, language):
    words = Dictionary()
    for symbol in tokenizer.symbols():
        words.add_symbol(symbol)
    (folder / "text").write_text("\n".join(lines) + "\n")
    rows = ZipDataset(
        {"source": TextDataset(folder / "text", words, tokenizer=tokenizer)}
    )
    seams = {"source": Seam(words, tokenizer, language)}
    return rows.map(Join(1, len(lines), seams=seams)), words


@pytest.mark.parametrize(
    ("lines", "language", "expected"),
    [
        (
            CHINESE,
            "zho_Hans",
            "我们在跑。他说“好。”我们买了iPhone Apple很大。猫在睡觉。",
        ),
        (CHINESE, "src", "我们在跑。他说“好。”我们买了iPhone Apple很大。猫在睡觉。"),
        (["猫 在 。", "猫 在 。"], "zh", "猫 在 。 猫 在 。"),
        (ENGLISH, "en", " ".join(ENGLISH)),
        (ENGLISH, None, " ".join(ENGLISH)),
        (["a 猫猫", "cat"], "en", "a 猫猫 cat"),
        (["", "a dog", "", "runs"], "en", "a dog runs"),
    ],
)
def test_joined_rows_read_as_the_language_writes_them(
    tokenizer, tmp_path, lines, language, expected
):
    rows, words = joined(tokenizer, tmp_path, lines, language)
    rows, indices = pickle.loads(pickle.dumps(rows)), np.arange(len(lines))
    tokens = [sample["source"].tolist() for sample in rows.fetch(indices, 1)]
    assert tokenizer.join([words[token] for token in tokens[0][:-1]]) == expected
    lengths = rows.lengths(indices, 1)["source"]
    assert lengths.tolist() == list(map(len, tokens))
    assert (lengths <= rows.max_lengths(indices)["source"]).all()


def test_a_seam_never_takes_a_join_past_a_limit(tokenizer, tmp_path):
    lines = ENGLISH + CHINESE
    rows, words = joined(tokenizer, tmp_path, lines, None)
    check_dataset(rows)
    for limit in range(25, 60):
        for sample in rows.map(Truncate(limit)).fetch(np.arange(len(lines)), 1):
            text = tokenizer.join([words[token] for token in sample["source"][:-1]])
            assert text.endswith(tuple(lines))


def test_gpt2s_ids_are_refused_without_their_tokenizer():
    words = Dictionary()
    for number in range(50200, 50257):
        words.add_symbol(str(number))
    with pytest.raises(ValueError, match="tokenizer: {gpt2"):
        Seam(words)
