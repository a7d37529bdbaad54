"""A tokenizer that can write white space is given a table's cells exactly."""

import json
import random

import pytest
import sentencepiece
import tokenizers
from fairseq.data import Dictionary
from fairseq.data.encoders.gpt2_bpe_utils import get_encoder

from fairseq_ext import RecordDataset, TextDataset
from fairseq_ext.cli import vocab
from fairseq_ext.tokenizers import make_tokenizer
from support import tiny_tokenizers as tiny
from support.corpora import set_up
from support.language_models import LM

CODE = "def f(x):\n    if x:\r\n\n\treturn 1  \n\n"
PARTS = [*" \n\t\r\xa0\u3000\u2028\x1f\x85\0", "  ", "\n\n", "\r\n", " \0| "]
PARTS += ["dog", "läuft", "天空", "שלום", "।", "'s", "3.5", "🙂"]
KINDS = ["gpt2", "byte-level", "prefixed", "pieces", "sampled", "metaspace", "prepend"]


def random_texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randrange(7))) for _ in range(count)]


def write_byte_fallback(path, kind):
    """Write a model like Llama's and Gemma's, which has line breaks as tokens."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\ndog", "\n\n", "▁d"]
    model = {"type": "BPE", "byte_fallback": True, "merges": [["\n", "\n"], ["▁", "d"]]}
    model["vocab"] = {piece: number for number, piece in enumerate(pieces)}
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": False}}
    steps["pre_tokenizer"]["prepend_scheme"] = "always"
    if kind == "prepend":
        normalizers = [{"type": "Prepend", "prepend": "▁"}, space]
        steps = {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
    back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoders = [back, {"type": "ByteFallback"}, {"type": "Fuse"}]
    steps["decoder"] = {"type": "Sequence", "decoders": decoders}
    settings = {"version": "1.0", "added_tokens": [], "model": model, **steps}
    path.write_text(json.dumps(settings))


def make(kind, folder):
    """Return the recipe's keys, and the library's own way from tokens to text."""
    if kind == "gpt2":
        files = tiny.write_gpt2(folder / "gpt2")
        encoder = get_encoder(files / "encoder.json", files / "vocab.bpe")
        return "tokenizer: {gpt2: gpt2}", lambda t: encoder.decode(map(int, t))
    if kind in ("pieces", "sampled"):
        path = tiny.write_sentencepiece(
            folder / "spm.model",
            vocab_size=340,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )
        sampling = ", sampling: {alpha: 0.1, variants: 2}" * (kind == "sampled")
        model = sentencepiece.SentencePieceProcessor(str(path))
        return f"tokenizer: spm.model{sampling}", model.decode_pieces
    path = folder / "tokenizer.json"
    if kind in ("metaspace", "prepend"):
        write_byte_fallback(path, kind)
    else:
        level = {"type": "ByteLevel", "trim_offsets": True}
        level["add_prefix_space"] = kind == "prefixed"
        tiny.write_json(path, pre_tokenizer=level)
    model = tokenizers.Tokenizer.from_file(str(path))
    model = model.compile() if hasattr(model, "compile") else model
    ids = model.get_vocab()
    return "tokenizer: tokenizer.json", lambda t: model.decode([ids[s] for s in t])


def decoded(folder, kind, records, keys, flags="", field="source"):
    """Return each row's text. All the rows of a prompt or a chat are in its source."""
    setting, decode = make(kind, folder)
    (folder / "a.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (folder / "mix.yaml").write_text(f"train: {{records: a.jsonl, {setting}, {keys}}}")
    recipe = f"--recipe {folder}/mix.yaml"
    vocab.main(f"{recipe} --dest {folder}/v --task ext_language_modeling".split())
    task = set_up(f"{folder}/v {recipe} {LM} --tokens-per-sample 9999 {flags}")
    task.load_dataset("train")
    texts = []
    for row in task.dataset("train"):
        tokens = [task.dictionary[token] for token in row[field]]
        texts.append("")
        while tokens:
            end = tokens.index("</s>") if "</s>" in tokens else len(tokens)
            # A decoder drops the first space, unless it comes after some text.
            run, lead = tokens[:end], texts[-1].strip("</s>") and kind == "pieces"
            text = decode(["<0x21>", *run])[1:] if lead else decode(run)
            texts[-1] += text + "</s>" * (end < len(tokens))
            tokens = tokens[end + 1 :]
    return texts


def opening(kind):
    """Return the space that a model itself puts before a row, if decoding keeps it."""
    return " " * (kind in ("prefixed", "metaspace", "prepend"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_and_its_response_are_the_cells_exact_text(tmp_path, kind):
    prompts = ["The sky is", *("a" + text for text in random_texts(150, 1))]
    if kind in ("gpt2", "byte-level"):
        prompts += random_texts(50, 3)
    responses = [" blue.", *random_texts(len(prompts) - 1, 2)]
    records = [{"p": p, "r": r} for p, r in zip(prompts, responses, strict=True)]
    found = decoded(tmp_path, kind, records, "fields: {prompt: p, response: r}")
    assert found == [f"</s>{opening(kind)}{r['p']}{r['r']}" for r in records]


@pytest.mark.parametrize("kind", ["gpt2", "byte-level", "pieces", "prepend"])
def test_a_chat_is_its_turns_exact_text(tmp_path, kind):
    chats = list(zip(*(random_texts(60, seed) for seed in range(4)), strict=True))
    roles = ["user", "assistant"] * 2
    records = [
        {"m": [{"role": r, "content": t} for r, t in zip(roles, chat, strict=True)]}
        for chat in chats
    ]
    keys = r'fields: {messages: m}, turns: {user: "Q: ", assistant: "\nA:"}'
    assert decoded(tmp_path, kind, records, keys) == [
        f"</s>{opening(kind)}Q: {a}\nA:{b}</s>Q: {c}\nA:{d}" for a, b, c, d in chats
    ]


def test_columns_that_are_not_empty_are_joined_by_a_line_break(tmp_path):
    records = [{"a": "x ", "b": b, "r": "!"} for b in ("", None, " y")]
    found = decoded(tmp_path, "gpt2", records, "fields: {prompt: [a, b], response: r}")
    assert found == ["</s>x !", "</s>x !", "</s>x \n y!"]


@pytest.mark.parametrize("kind", ["gpt2", "byte-level"])
@pytest.mark.parametrize("mode", ["none", "complete", "complete_doc", "eos"])
def test_a_document_is_its_exact_text_and_one_end(tmp_path, kind, mode):
    documents = [CODE, *filter(None, random_texts(40, 1))]
    records, flags = [{"text": d} for d in documents], f"--sample-break-mode {mode}"
    found = decoded(tmp_path, kind, records, "fields: {text: text}", flags, "target")
    assert "".join(found) == "".join(f"{document}</s>" for document in documents)
    assert len(found) == (1 if mode in ("none", "complete") else len(documents))


def test_a_line_is_stripped_as_stock_strips_it_and_a_cell_is_not(tmp_path):
    folder, words = tiny.write_gpt2(tmp_path / "gpt2"), Dictionary()
    tokenizer = make_tokenizer({"gpt2": folder})
    for symbol in tokenizer.symbols():
        words.add_symbol(symbol)
    (tmp_path / "a.txt").write_text("  a dog \n")
    (tmp_path / "a.jsonl").write_text('{"text": "  a dog "}\n')
    [line] = TextDataset(tmp_path / "a.txt", words, tokenizer=tokenizer)
    assert words.string(line) == tiny.stock_gpt2(folder)("  a dog ")
    table = RecordDataset(tmp_path / "a.jsonl")
    [cell] = TextDataset.from_column(table, "text", words, tokenizer=tokenizer)
    assert tokenizer.join_exactly(words.string(cell).split()) == "  a dog "


def test_a_model_that_cannot_write_white_space_is_not_given_it(tmp_path):
    pieces = tiny.write_sentencepiece(tmp_path / "spm.model")
    words = tiny.write_json(tmp_path / "a.json", pre_tokenizer={"type": "Whitespace"})
    for setting in (
        pieces,
        words,
        {"gpt2": tiny.write_gpt2(tmp_path / "g"), "moses": True},
    ):
        tokenizer = make_tokenizer(setting)
        assert not tokenizer.writes_white_space
        assert tokenizer.split_exactly([" a dog "]) == tokenizer.split(["a dog"])
