"""Released models' tokenizers, against fairseq's own encoders."""

import json
import pickle
import random
import shutil
import sys
from pathlib import Path

import pytest
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext import TextDataset
from fairseq_ext.tokenizers import TokenizerSpec, make_tokenizer, schemes
from support.tiny_tokenizers import (
    WORDS,
    sentences,
    stock_encoder,
    stock_gpt2,
    stock_rows,
    write_codes,
    write_gpt2,
    write_json,
    write_sentencepiece,
)

ODD = [*" \t\r\x85\xa0\x1c\u2028\u200b\u3000漢😀▁", "  ", "<unk>", "@@", "</w>", "</s>"]
LINES = st.lists(
    st.lists(st.sampled_from([*WORDS, *ODD, *" " * 20]), max_size=12).map("".join),
    min_size=1,
    max_size=6,
)
KINDS = ("pieces", "codes", "moses", "moses_codes", "plain_moses", "gpt2", "json")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_sentencepiece(folder / "spm.model")
    write_codes(folder / "codes")
    write_gpt2(folder / "gpt2")
    write_json(folder / "tokenizer.json")
    return folder


@pytest.fixture(scope="module")
def kinds(models):
    """For each kind, our tokenizer and fairseq's encoder."""
    pieces, codes = str(models / "spm.model"), str(models / "codes")
    gpt2 = stock_gpt2(models / "gpt2")
    tokens = list(json.loads((models / "gpt2/encoder.json").read_text()))
    off = {"language": "fr", "escape": False, "split_dashes": False}
    pairs = {
        "pieces": (
            {"sentencepiece": pieces, "keep_unk": False},
            stock_encoder("sentencepiece", sentencepiece_model=pieces),
        ),
        "codes": ({"bpe": codes}, stock_encoder("subword_nmt", bpe_codes=codes)),
        "moses": ({"moses": True}, stock_encoder(moses="en")),
        "moses_codes": (
            {"bpe": codes, "moses": "de_DE"},
            stock_encoder("subword_nmt", "de", bpe_codes=codes),
        ),
        "plain_moses": (
            {"moses": off},
            stock_encoder(moses="fr", moses_no_escape=True, moses_no_dash_splits=True),
        ),
        "gpt2": ({"gpt2": models / "gpt2"}, gpt2),
        "json": (
            models / "tokenizer.json",
            lambda line: " ".join(tokens[int(n)] for n in gpt2(line).split()),
        ),
    }
    return {kind: (make_tokenizer(s), stock) for kind, (s, stock) in pairs.items()}


def dataset(folder, lines, words, tokenizer):
    (folder / "text").write_bytes("".join(f"{line}\n" for line in lines).encode())
    return TextDataset(folder / "text", words, tokenizer=tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(lines=LINES)
def test_ids_are_those_of_fairseqs_encoder(tmp_path_factory, kinds, kind, lines):
    ours, stock = kinds[kind]
    words, expected = stock_rows(stock, lines)
    rows = dataset(tmp_path_factory.mktemp("text"), lines, words, ours)
    assert [row.tolist() for row in rows] == expected
    assert ours.split(lines) == [stock(line).split() for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_tokens_become_text_again_after_pickling(kinds, kind):
    tokenizer = pickle.loads(pickle.dumps(kinds[kind][0]))
    line = "the well-known Mädchen läuft, the dog sleeps."
    [tokens] = tokenizer.split([line])
    assert tokens != line.split()
    assert tokenizer.join(tokens) == line
    assert tokenizer.join([]) == ""
    assert "madeupword0001" in tokenizer.join([*tokens, "madeupword0001", *tokens])
    assert not tokenizer.is_tokenized(line)
    assert tokenizer.is_tokenized(" ".join(tokens)) == (kind != "plain_moses")


@pytest.mark.parametrize("kind", ["gpt2", "json"])
def test_a_hypothesis_stays_on_one_line(kinds, kind):
    tokenizer = kinds[kind][0]
    assert tokenizer.join(tokenizer.split(["a\ndog"])[0]) == "a dog"


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("is_piece", [False, True])
def test_next_line_character_is_white_space(tmp_path, kind, is_piece):
    training = sentences() + ["a\x85dog"] * 40 * is_piece
    model = write_sentencepiece(tmp_path / "m", training, model_type=kind)
    lines = ["a\x85dog", "\x85the cat \x85 runs\x85", "\x85"]
    stock = stock_encoder("sentencepiece", sentencepiece_model=str(model))
    assert "\x85" in stock(lines[0])
    words, expected = stock_rows(stock, lines)
    assert [r.tolist() for r in dataset(tmp_path, lines, words, model)] == expected


@pytest.mark.parametrize("line", ["a<unk>dog", "the a<unk>the<unk>a cat", "<unk>, a"])
def test_text_that_touches_unk_starts_no_word(tmp_path, models, line):
    tokenizer = make_tokenizer(models / "spm.model")
    words, _ = stock_rows(str, [" ".join(tokenizer.symbols())])
    [row] = dataset(tmp_path, [line], words, tokenizer)
    assert row.tolist().count(words.unk()) == line.count("<unk>")
    spelt = "".join(words[n] for n in row[:-1]).replace("▁", " ")
    assert spelt.strip() == line


def test_fastbpe_codes_merge_as_fastbpe_does(tmp_path):
    (tmp_path / "codes").write_text("l o 9\nlo w</w> 7\ne r</w> 4\nlo w 3\n")
    # What `fast applybpe_stream` prints for these codes.
    expected = "low low@@ er lo@@ t e@@ r@@ a"
    tokenizer = make_tokenizer({"bpe": tmp_path / "codes"})
    assert tokenizer.split(["low lower lot era"]) == [expected.split()]


def test_codes_with_no_version_are_of_the_first(tmp_path):
    (tmp_path / "codes").write_text("l o\nlo w\nlow </w>\ne r\n")
    stock = stock_encoder("subword_nmt", bpe_codes=str(tmp_path / "codes"))
    [tokens] = make_tokenizer({"bpe": tmp_path / "codes"}).split(["low lower"])
    assert tokens == stock("low lower").split() == ["low", "low@@", "er"]


@pytest.mark.parametrize("name", ["codes", "gpt2/vocab.bpe"])
def test_files_saved_on_windows_cut_the_same(tmp_path, models, name):
    def cut(folder):
        kind = "bpe" if name == "codes" else "gpt2"
        return make_tokenizer({kind: folder / name.split("/")[0]}).split(sentences(20))

    copy = shutil.copytree(models, tmp_path / "copy")
    text = (copy / name).read_text(encoding="utf-8")
    (copy / name).write_text(f"{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert cut(copy) == cut(models)


def test_a_json_files_limits_and_special_tokens_are_left_out(tmp_path, kinds):
    limit = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    ends = {"type": "BertProcessing", "sep": ["!", 0], "cls": ["#", 2]}
    path = write_json(tmp_path / "t.JSON", truncation=limit, post_processor=ends)
    settings = json.loads(path.read_text())
    settings["model"]["dropout"] = 0.5
    path.write_text(json.dumps(settings))
    lines = sentences(20)
    assert make_tokenizer(path).split(lines) == kinds["json"][0].split(lines)


def test_wordpiece(tmp_path):
    ids = {"[UNK]": 0, "dog": 1, "##s": 2, "run": 3}
    options = {"unk_token": "[UNK]", "max_input_chars_per_word": 100}
    options["continuing_subword_prefix"] = "##"
    path = write_json(
        tmp_path / "t.json",
        model={"type": "WordPiece", "vocab": ids, **options},
        pre_tokenizer={"type": "Whitespace"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
    tokenizer = make_tokenizer(path)
    [tokens] = tokenizer.split(["dogs run far"])
    assert tokens == ["dog", "##s", "run", "[UNK]"]
    assert tokenizer.word_starts(tokens) == [True, False, True, True]
    assert tokenizer.join(tokens) == "dogs run [UNK]"


@pytest.mark.parametrize(
    ("name", "write"),
    [("bpe", write_codes), ("gpt2", write_gpt2), ("t.json", write_json)],
)
def test_the_cache_goes_by_content(tmp_path, name, write):
    def entry(place, lines):
        (tmp_path / place).mkdir()
        path = write(tmp_path / place / name, lines)
        setting = path if name == "t.json" else {name: path}
        rows = dataset(tmp_path, ["a dog"], stock_rows(str, [])[0], setting)
        shutil.rmtree(tmp_path / place)
        return rows.prefix

    first = entry("here", sentences())
    assert entry("there", sentences()) == first
    assert entry("here", sentences(seed=1)) != first


def test_each_setting_has_its_own_key(kinds, models):
    moses = make_tokenizer({"moses": True})
    others = [moses.side("source", "de"), make_tokenizer(models / "spm.model")]
    keys = [t.key for t in [*others, *(ours for ours, _ in kinds.values())]]
    assert None not in keys
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"bpe": "nowhere"}, "BPE codes .*nowhere does not exist"),
        ({"bpe": "gpt2"}, "gpt2 is a folder"),
        ({"bpe": "tokenizer.json"}, "line 1: expected a BPE code"),
        ({"bpe": "dict.txt"}, "is a dictionary"),
        ({"bpe": "empty"}, "has no BPE codes"),
        ({"gpt2": "."}, "folder with encoder.json and vocab.bpe"),
        ({"gpt2": ["codes", "codes"]}, "not GPT-2's encoder.json"),
        ({"gpt2": ["gpt2/encoder.json", "dict.txt"]}, "line 1: .* of one model"),
        ("gpt2/encoder.json", "not a tokenizer.json .*gpt2: FOLDER"),
        ({"bpe": "codes", "gpt2": "gpt2"}, "takes one of"),
        ({"codes": "codes"}, "takes one of"),
        ({"source": "space"}, "takes `source` and `target`"),
        ({"bpe": "codes", "keep_unk": False}, "goes with `sentencepiece`"),
    ],
)
def test_a_wrong_file_or_key_is_named(models, monkeypatch, setting, message):
    monkeypatch.chdir(models)
    (models / "dict.txt").write_text("the 5\ndog 3\n")
    (models / "empty").write_text("#version: 0.2\n")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        make_tokenizer(setting)


@pytest.mark.parametrize("kept", [0, 10])
def test_gpt2s_merges_cut_short_are_refused(tmp_path, kept):
    merges = write_gpt2(tmp_path / "g") / "vocab.bpe"
    merges.write_bytes(b"".join(merges.read_bytes().splitlines(True)[:kept]))
    with pytest.raises(ValueError, match="vocab.bpe has no line that makes"):
        make_tokenizer({"gpt2": merges.parent})


def test_a_missing_library_names_its_extra(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "subword_nmt.apply_bpe", None)
    with pytest.raises(ImportError, match=r"pip install subword-nmt.*\[bpe\]"):
        make_tokenizer({"bpe": models / "codes"})


@pytest.fixture(scope="module")
def roberta(models):
    """A dictionary of GPT-2's ids in another order, and a folder numbered by it."""
    ids = json.loads((models / "gpt2/encoder.json").read_text())
    tokens = random.Random(0).sample(list(ids), len(ids))
    dictionary = Dictionary(extra_special_symbols=[str(ids[t]) for t in tokens])
    places = {token: dictionary.index(str(ids[token])) for token in tokens}
    folder = models / "roberta"
    folder.mkdir()
    specials = {"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3}
    (folder / "vocab.json").write_text(json.dumps(specials | places))
    shutil.copy(models / "gpt2/vocab.bpe", folder / "merges.txt")
    return dictionary, folder, places


@pytest.mark.parametrize("kept", [1, 3])
def test_ids_that_the_dictionary_would_misread_are_refused(
    tmp_path, models, roberta, kept
):
    whole, folder, _ = roberta
    dictionary = Dictionary(extra_special_symbols=whole.symbols[4::kept])  # Trimmed.
    for setting in {"gpt2": folder}, {"gpt2": folder, "moses": True}:
        with pytest.raises(ValueError, match="vocab.json numbers .*community/gpt2"):
            dataset(tmp_path, ["a dog"], dictionary, setting)
    with pytest.raises(ValueError, match="lists GPT-2's ids, but .*tokenizer.json"):
        dataset(tmp_path, ["a dog"], dictionary, models / "tokenizer.json")


def test_gpt2s_own_folder_gives_the_released_models_ids(tmp_path, models, roberta):
    dictionary, _, places = roberta
    [row] = dataset(tmp_path, ["a dog runs"], dictionary, {"gpt2": models / "gpt2"})
    [tokens] = make_tokenizer(models / "tokenizer.json").split(["a dog runs"])
    assert row.tolist() == [*map(places.get, tokens), 2]


@pytest.mark.parametrize(
    "order", [sorted, lambda ids: sorted(ids, key=lambda n: n % 7)]
)
def test_a_renumbered_folder_serves_a_dictionary_made_with_it(tmp_path, roberta, order):
    _, folder, places = roberta
    dictionary = Dictionary(
        extra_special_symbols=list(map(str, order(places.values())))
    )
    [row] = dataset(tmp_path, ["a dog"], dictionary, {"gpt2": folder})
    symbols = [dictionary[number] for number in row[:-1]]
    assert make_tokenizer({"gpt2": folder}).readable(symbols) == "a dog"


def test_two_spellings_of_a_tokenizer_are_one_spec():
    model = Path("spm.model")
    spec = TokenizerSpec.of({"source": model, "target": {"gpt2": "g", "moses": "de"}})
    assert spec.side("source") == TokenizerSpec.of({"sentencepiece": model})
    assert spec.side("other").sentencepiece_model == model
    assert spec.paths == [model, Path("g")]
    assert spec.without_moses().side("target") == TokenizerSpec.of({"gpt2": "g"})
    assert TokenizerSpec.of({"moses": True}).without_moses().is_space
    assert TokenizerSpec.of({"sentencepiece": model, "moses": True}).paths == [model]


@pytest.mark.parametrize("kind", ["pieces", "codes", "gpt2", "json"])
def test_one_table_recognises_lines_corpora_and_dictionaries(kinds, kind):
    tokenizer, raw = kinds[kind][0], sentences(50)
    rows = tokenizer.split(raw)
    assert tokenizer.scheme.is_in([" ".join(row) for row in rows])
    assert not tokenizer.scheme.is_in(raw)
    symbols = sorted({token for row in rows for token in row})
    assert schemes.of_symbols(symbols) == tokenizer.scheme
    assert schemes.of_symbols(WORDS) is None
