import gzip
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from fairseq.binarizer import FileBinarizer, VocabularyDatasetBinarizer
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.corpus.sources.text import TextDataset
from fairseq_ext.formats import streams
from fairseq_ext.testing import check_dataset
from fairseq_ext.tokenizers import make_tokenizer

WORDS = Dictionary(extra_special_symbols=["a", "b", "c", "New York"])
SPACES = "".join(filter(str.isspace, map(chr, range(sys.maxunicode)))).replace("\n", "")
SAMPLING = {"alpha": 0.2, "variants": 3}


@pytest.fixture
def load(tmp_path):
    def load(text, dictionary=WORDS, **options):
        path = tmp_path / "in.txt"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return TextDataset(path, dictionary, **options)

    return load


def spelled(dataset, dictionary=WORDS):
    return [" ".join(dictionary[i] for i in row.tolist()) for row in dataset]


def sentences(count):
    rng = random.Random(0)
    syllables = ["ka", "lo", "min", "ter", "us", "ba", "ne"]
    words = ["".join(rng.choices(syllables, k=rng.randint(3, 6))) for _ in range(3000)]
    return [" ".join(rng.choices(words, k=8)) + "," for _ in range(count)]


@pytest.fixture(scope="module", params=["unigram", "bpe"])
def pieces(request, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("spm") / request.param
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(300)),
        model_prefix=str(prefix),
        model_type=request.param,
        vocab_size=40,
        hard_vocab_limit=False,
        user_defined_symbols=["<tag>"],
        character_coverage=1.0,
        minloglevel=2,
    )
    model = make_tokenizer(f"{prefix}.model")
    symbols = map(model.processor.id_to_piece, range(len(model.processor)))
    return model, Dictionary(extra_special_symbols=sorted(symbols))


@given(st.lists(st.text(SPACES + "abcx\0\u200b", max_size=12), min_size=1, max_size=6))
def test_white_space_gives_stock_ids(load, lines):
    expected = [WORDS.encode_line(s, add_if_not_exist=False).tolist() for s in lines]
    rows = load("".join(f"{line}\n" for line in lines), encoding="utf-8")
    assert [row.tolist() for row in rows] == expected


def test_every_space_that_python_knows_splits(load):
    assert spelled(load("a" + "a".join(SPACES) + "\n")) == ["a " * len(SPACES) + "</s>"]


@pytest.mark.parametrize("name", ["ntrex_de-en/valid.de", "wikitext2_en/valid.en"])
def test_real_text_gives_the_bytes_of_fairseq_preprocess(shared_data, tmp_path, name):
    path = shared_data / name
    dictionary = Dictionary(extra_special_symbols=path.read_text("utf-8").split()[::3])
    binarizer = VocabularyDatasetBinarizer(dictionary)
    FileBinarizer.multiprocess_dataset(
        str(path), "mmap", binarizer, str(tmp_path / "stock"), len(dictionary)
    )
    prefix = TextDataset(path, dictionary).prefix
    for suffix in (".bin", ".idx"):
        stock = (tmp_path / f"stock{suffix}").read_bytes()
        assert Path(prefix + suffix).read_bytes() == stock


@pytest.mark.parametrize(
    "data",
    [
        b"a b\n\nc\n",
        b"  a \t b \r\n \r\nc",
        b"a\rb\n\nc\n",
        b"a b\r\rc\r",
        "a b\n\nc\n".encode("utf-8-sig"),
        "a b\r\n\r\nc\r\n".encode("utf-16"),
        gzip.compress(b"a b\n\nc\n", mtime=0),
    ],
)
def test_a_file_saved_another_way_gives_the_same_rows(load, data):
    rows = load(data)
    assert spelled(rows) == ["a b </s>", "</s>", "c </s>"]
    assert rows[0].dtype == torch.int64


def test_files_follow_each_other_and_rows_know_their_line(tmp_path):
    paths = [tmp_path / name for name in "xyz"]
    for path, text in zip(paths, ["a\nb", "", "c\nb\n"], strict=True):
        path.write_text(text)
    rows = TextDataset(paths, WORDS, eos=False)
    assert spelled(rows) == ["a", "b", "c", "b"]
    assert rows.locate(2, 1) == f"{paths[2]}, line 1"
    assert rows.files == paths
    assert len(TextDataset(paths[1], WORDS)) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bos": True, "eos": False}, ["<s> a b c", "<s>"]),
        ({"bos": True, "max_length": 3}, ["<s> a </s>", "<s> </s>"]),
        ({"max_length": 3, "pad_to_length": 3}, ["a b </s>", "</s> <pad> <pad>"]),
        ({"max_length": 3, "overlong": "discard"}, ["</s>"]),
        ({"max_length": 4, "overlong": "discard"}, ["a b c </s>", "</s>"]),
        (
            {"transforms": [str.upper, lambda s: s[:1] + " c"]},
            ["<unk> c </s>", "c </s>"],
        ),
        ({"tokenizer": lambda s: s.split()[::-1]}, ["c b a </s>", "</s>"]),
    ],
)
def test_options_shape_the_rows(load, options, expected):
    rows = load("a b c\n\n", **options)
    assert spelled(rows) == expected
    assert rows.sizes.tolist() == [len(row.split()) for row in expected]


def test_a_delimiter_keeps_inner_spaces(load):
    rows = load("a| New York ||b\n\n", delimiter="|")
    assert [row.tolist() for row in rows] == [[4, 7, 5, 2], [2]]
    assert make_tokenizer(delimiter="|").split(["a| b c ||"]) == [["a", "b c"]]


def test_discarded_rows_are_counted_and_can_be_restored(load):
    rows = load("a\na b c\nb\n", max_length=2, overlong="discard")
    whole, kept = rows.unfiltered()
    assert (len(rows), len(whole), kept.tolist(), rows.prefix) == (2, 3, [0, 2], None)
    assert rows.locate(1, 1).endswith("in.txt, line 3")
    assert [(drop.rows, drop.tokens) for drop in rows.drops(1)] == [(1, 4)]
    assert load("a\na b c\nb\n", max_length=2).truncated_rows == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overlong": "cut"}, "'truncate' or 'discard'"),
        ({"max_length": 1, "bos": True}, "at least 2"),
        ({"sampling": {"alpha": 0.1}}, "needs a SentencePiece"),
        ({"sampling": {"alhpa": 0.1}}, "alpha and variants"),
        ({"tokenizer": "space", "delimiter": ","}, "not both"),
        ({"tokenizer": __file__}, "not a SentencePiece model"),
        ({"tokenizer": str.lower}, "line 1: .*expected a list of tokens"),
        ({"transforms": str.split}, "line 1: .*must return a string"),
    ],
)
def test_bad_options_are_explained(load, options, message):
    with pytest.raises(ValueError, match=message):
        load("a\n", **options)


def test_the_pickle_holds_only_paths(load):
    rows = load("a b\n" * 10_000, transforms=lambda line: line)
    data = pickle.dumps(rows)
    assert len(data) < 1500
    assert pickle.loads(data)[9_999].tolist() == [4, 5, 2]


def test_sentencepiece_gives_its_pieces_and_keeps_unk_whole(load, pieces):
    model, dictionary = pieces
    lines = sentences(20)
    expected = map(" ".join, model.processor.encode(lines, out_type=str))
    rows = load("\n".join(lines), dictionary, tokenizer=model.path, eos=False)
    assert spelled(rows, dictionary) == list(expected)
    row = load("ka <unk>, <unk> lo", dictionary, tokenizer=model, eos=False)
    assert "".join(spelled(row, dictionary)[0].split()) == "▁ka<unk>,<unk>▁lo"
    assert row[0].tolist().count(dictionary.unk()) == 2


def test_it_keeps_fairseqs_contract(load, pieces):
    model, dictionary = pieces
    check_dataset(load("a b\n\nc\na b c\n", max_length=3, overlong="discard"))
    text = "\n".join(sentences(20))
    check_dataset(load(text, dictionary, tokenizer=model, sampling=SAMPLING))


def epochs(rows, dictionary, count=4):
    found = []
    for epoch in range(1, count + 1):
        rows.set_epoch(epoch)
        found.append(spelled(rows, dictionary))
    return found


def test_sampling_rotates_segmentations_of_the_same_text(load, pieces):
    model, dictionary = pieces
    text = "\n".join(f"{line}<tag> <unk>" for line in sentences(50))
    rows = load(text, dictionary, tokenizer=model, sampling=SAMPLING)
    first, second, third, fourth = epochs(rows, dictionary)
    assert first == fourth
    assert sum(len(set(r)) == 3 for r in zip(first, second, third, strict=True)) > 45
    plain = spelled(load(text, dictionary, tokenizer=model), dictionary)
    assert [r.replace(" ", "") for r in second] == [r.replace(" ", "") for r in plain]
    assert (
        spelled(load("\n\n", dictionary, tokenizer=model, sampling=SAMPLING))
        == ["</s>"] * 2
    )
    assert all(" <tag> " in row for row in second)
    lengths = np.array([[len(r.split()) for r in e] for e in (first, second, third)])
    (second_lengths,) = rows.lengths(np.arange(50), 2).values()
    (longest,) = rows.max_lengths(np.arange(50)).values()
    assert second_lengths.tolist() == lengths[1].tolist()
    assert longest.tolist() == lengths.max(0).tolist()
    assert (rows.varies_by_epoch, rows.prefix) == (True, None)


def test_sampling_replays_with_a_new_cache_and_other_cores(
    load, pieces, monkeypatch, tmp_path
):
    model, dictionary = pieces
    text, options = "\n".join(sentences(50)), {"tokenizer": model, "sampling": SAMPLING}
    first = epochs(load(text, dictionary, workers=1, **options), dictionary)
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(streams, "BLOCK_BYTES", 200)
    assert epochs(load(text, dictionary, workers=3, **options), dictionary) == first
    assert epochs(load(text, dictionary, seed=2, **options), dictionary) != first


def test_samples_are_about_as_long_as_sentencepieces_own(load, pieces):
    model, dictionary = pieces
    lines = sentences(600)
    ours = load("\n".join(lines), dictionary, tokenizer=model, sampling=SAMPLING)
    rows = model.processor.encode(lines, enable_sampling=True, alpha=0.2, nbest_size=-1)
    assert ours.sizes.sum() - 600 == pytest.approx(sum(map(len, rows)), rel=0.02)
