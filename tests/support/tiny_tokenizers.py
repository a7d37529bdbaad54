"""Tiny tokenizers of every kind, and fairseq's own encoders for them."""

import contextlib
import io
import json
import random
from argparse import Namespace

import sentencepiece
from fairseq.data import Dictionary, encoders
from fairseq.data.encoders.gpt2_bpe_utils import bytes_to_unicode
from subword_nmt.learn_bpe import learn_bpe

_TEXT = """a the dog dogs cat runs running sleeps Hund Hunde läuft schläft Mädchen über
isn't it's l'eau well-known e.g. z.B. Mr. 3.5 1,000 2020 (so) "no" R&D no! ooo aaaa rrr
, . ? é"""
WORDS = _TEXT.split()


def sentences(count=300, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(count)]


def write_sentencepiece(path, lines=None, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines or sentences()),
        model_writer=model,
        **{"vocab_size": 90, "hard_vocab_limit": False, "minloglevel": 2, **options},
    )
    path.write_bytes(model.getvalue())
    return path


def learned_codes(lines, merges=40):
    codes = io.StringIO()
    with contextlib.redirect_stderr(io.StringIO()):
        learn_bpe(lines, codes, merges)
    return codes.getvalue()


def write_codes(path, lines=None, merges=40):
    path.write_text(learned_codes(lines or sentences(), merges), encoding="utf-8")
    return path


def _byte_level(lines):
    """Return the ids and merges of a byte-level model."""
    letters = bytes_to_unicode()
    words = [f" {word}" for line in lines for word in line.split()]
    # The mark at the end takes subword-nmt's </w>, which GPT-2 does not have.
    spelt = ["".join(letters[byte] for byte in w.encode()) + "\u0400" for w in words]
    codes = learned_codes([" ".join(spelt)], 90).splitlines()[1:]
    merges = [code for code in codes if "\u0400" not in code]
    tokens = dict.fromkeys([*letters.values(), *(m.replace(" ", "") for m in merges)])
    return {token: number for number, token in enumerate(tokens)}, merges


def write_gpt2(folder, lines=None):
    ids, merges = _byte_level(lines or sentences())
    folder.mkdir()
    (folder / "encoder.json").write_text(json.dumps(ids))
    text = "\n".join(["#version: 0.2", *merges, ""])
    (folder / "vocab.bpe").write_text(text, encoding="utf-8")
    return folder


def write_json(path, lines=None, **settings):
    """Write the model of ``write_gpt2`` as a tokenizer.json."""
    ids, merges = _byte_level(lines or sentences())
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    parts = {"pre_tokenizer": level, "decoder": level, "model": model}
    path.write_text(
        json.dumps({"version": "1.0", "added_tokens": [], **parts, **settings})
    )
    return path


def stock_encoder(bpe=None, moses=None, **options):
    """Return what fairseq-interactive does to a line. ``moses`` is a language."""
    steps = []
    if moses:
        flags = {"moses_no_dash_splits": False, "moses_no_escape": False, **options}
        languages = {"source_lang": moses, "target_lang": moses}
        settings = Namespace(tokenizer="moses", **languages, **flags)
        steps.append(encoders.build_tokenizer(settings))
    if bpe:
        steps.append(encoders.build_bpe(Namespace(bpe=bpe, **options)))

    def encode(line):
        line = line.strip()
        for step in steps:
            line = step.encode(line)
        return line

    return encode


def stock_gpt2(folder):
    files = {"gpt2_encoder_json": "encoder.json", "gpt2_vocab_bpe": "vocab.bpe"}
    return stock_encoder("gpt2", **{k: str(folder / v) for k, v in files.items()})


def stock_rows(encode, lines):
    """Return a dictionary of the encoded lines, and their ids as fairseq binarizes."""
    words = Dictionary()
    return words, [words.encode_line(encode(line)).tolist() for line in lines]
