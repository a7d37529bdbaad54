#!/usr/bin/env python
"""Check each tokenizer against fairseq's own encoder and ``fairseq-preprocess``.

It compares the ids of every line of NTREX and WikiText-2. It also checks that, with
RoBERTa's dictionary, each of Hugging Face's folders gives RoBERTa's own ids or is
refused. It downloads the tokenizers of openai-community/gpt2, FacebookAI/roberta-base
and FacebookAI/xlm-roberta-base from Hugging Face, and so is not among the tests.
"""

import argparse
import contextlib
import io
import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tokenizers
from fairseq import options
from fairseq.data import Dictionary, data_utils, encoders
from fairseq_cli import preprocess
from huggingface_hub import hf_hub_download
from subword_nmt.learn_bpe import learn_bpe

from fairseq_ext import TextDataset

CORPORA = ("ntrex_de-en/*.de", "ntrex_de-en/*.en", "wikitext2_en/*.en")
MERGES = 4000
GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"
GPT2_FILES = ("vocab.json", "merges.txt", "tokenizer.json")

Encode = Callable[[list[str]], list[str]]
#: A name, our setting, and what gives fairseq-preprocess its input.
Case = tuple[str, Any, Encode]


def stock(bpe: str | None, moses: str | None = None, **flags: Any) -> Encode:
    """Return what fairseq does with these values of --bpe and --tokenizer moses."""
    words = {"tokenizer": moses and "moses", "source_lang": moses, "target_lang": moses}
    settings = argparse.Namespace(bpe=bpe, **words, **flags)
    steps = [encoders.build_tokenizer(settings), encoders.build_bpe(settings)]

    def encode(lines: list[str]) -> list[str]:
        for step in filter(None, steps):
            lines = list(map(step.encode, lines))
        return lines

    return encode


def downloaded() -> Iterator[Case]:
    ids, merges, gpt2_json = (str(tokenizer_folder(GPT2) / name) for name in GPT2_FILES)
    gpt2 = stock("gpt2", gpt2_encoder_json=ids, gpt2_vocab_bpe=merges)
    yield "GPT-2", {"gpt2": Path(ids).parent}, gpt2
    tokens = {str(n): token for token, n in json.loads(Path(ids).read_bytes()).items()}
    yield (
        "GPT-2's tokenizer.json",
        gpt2_json,
        lambda lines: [" ".join(tokens[n] for n in row.split()) for row in gpt2(lines)],
    )

    model, xlmr_json = (
        hf_hub_download("FacebookAI/xlm-roberta-base", name)
        for name in ("sentencepiece.bpe.model", "tokenizer.json")
    )
    pieces = stock("sentencepiece", sentencepiece_model=model)
    yield "XLM-R's SentencePiece", {"sentencepiece": model, "keep_unk": False}, pieces
    yield (
        "XLM-R's SentencePiece, keeping <unk>",
        model,
        lambda lines: [" <unk> ".join(pieces(line.split("<unk>"))) for line in lines],
    )
    # fairseq has no encoder for this file, so the library itself is the reference.
    library = load_json_tokenizer(xlmr_json)
    yield (
        "XLM-R's tokenizer.json",
        xlmr_json,
        lambda lines: [
            " ".join(map(library.id_to_token, row.ids))
            for row in library.encode_batch(lines, add_special_tokens=False)
        ],
    )


def learned(
    text: Path, language: str, folder: Path, fast: str | None
) -> Iterator[Case]:
    codes = folder / f"codes.{language}"
    with (
        open(text, encoding="utf-8") as lines,
        open(codes, "w", encoding="utf-8") as file,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        learn_bpe(lines, file, MERGES)
    yield "subword-nmt", {"bpe": codes}, stock("subword_nmt", bpe_codes=str(codes))
    both = stock("subword_nmt", language, bpe_codes=str(codes))
    yield "Moses and subword-nmt", {"bpe": codes, "moses": language}, both
    if fast:

        def run(*arguments: object, given: str = "") -> bytes:
            command = [fast, *map(str, arguments)]
            return subprocess.run(
                command, input=given.encode(), capture_output=True, check=True
            ).stdout

        def encode(lines: list[str]) -> list[str]:
            given = "".join(f"{line}\n" for line in stock(None, language)(lines))
            return run("applybpe_stream", codes, given=given).decode().split("\n")[:-1]

        codes.write_bytes(run("learnbpe", MERGES, text))
        yield "Moses and fastBPE", {"bpe": codes, "moses": language}, encode


def stripped_lines(files: list[Path]) -> list[str]:
    lines: list[str] = []
    for path in files:
        with open(path, encoding="utf-8") as file:
            lines += map(str.strip, file)  # As fairseq's scripts do.
    return lines


def load_json_tokenizer(path: str | Path) -> Any:
    loaded = tokenizers.Tokenizer.from_file(str(path))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def tokenizer_folder(model: str) -> Path:
    paths = [hf_hub_download(model, name) for name in GPT2_FILES]
    return Path(paths[0]).parent


def robertas_dictionary(gpt2: Path, roberta: Path) -> Dictionary:
    """Return RoBERTa's ``dict.txt``: GPT-2's ids, in the order of RoBERTa's own."""
    gpt2_ids, places = (
        json.loads((folder / "vocab.json").read_bytes()) for folder in (gpt2, roberta)
    )
    dictionary = Dictionary()
    for token in sorted(places, key=places.get)[dictionary.nspecial :]:
        dictionary.add_symbol(str(gpt2_ids.get(token, token)))
    return dictionary


def roberta_results(files: list[Path]) -> Iterator[tuple[str, int, int | None]]:
    """Yield each setting, the lines, and those that differ; None if it is refused."""
    folders = {model: tokenizer_folder(model) for model in (GPT2, ROBERTA)}
    dictionary = robertas_dictionary(*folders.values())
    # fairseq reads "<unk>" as text, where Hugging Face would see a special token.
    reference = json.loads((folders[ROBERTA] / "tokenizer.json").read_bytes())
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({**reference, "added_tokens": []}, file)
        file.flush()
        library = load_json_tokenizer(file.name)
    lines = stripped_lines(files)
    expected = [
        [*row.ids, dictionary.eos()]
        for row in library.encode_batch(lines, add_special_tokens=False)
    ]
    for model, folder in folders.items():
        settings = {
            f"{{gpt2: {model}}}": {"gpt2": folder},
            f"{model}/tokenizer.json": folder / "tokenizer.json",
        }
        for name, setting in settings.items():
            try:
                rows = TextDataset(files, dictionary, tokenizer=setting)
            except ValueError as error:
                if "the dictionary lists GPT-2's ids" not in str(error):
                    raise
                yield name, len(lines), None
                continue
            pairs = zip(rows, expected, strict=True)
            yield name, len(lines), sum(row.tolist() != ids for row, ids in pairs)


def differences(files: list[Path], case: Case, parent: Path) -> tuple[int, int]:
    """Return the number of lines, and of those whose ids differ."""
    _, setting, encode = case
    folder = Path(tempfile.mkdtemp(dir=parent))
    lines = stripped_lines(files)
    tokenised = "".join(f"{row}\n" for row in encode(lines))
    (folder / "tokens").write_bytes(tokenised.encode())
    flags = ["--only-source", f"--trainpref={folder}/tokens", f"--destdir={folder}"]
    preprocess.main(options.get_preprocessing_parser().parse_args(flags))
    theirs = data_utils.load_indexed_dataset(str(folder / "train"))
    ours = TextDataset(files, folder / "dict.txt", tokenizer=setting)
    wrong = sum(ours[n].tolist() != theirs[n].tolist() for n in range(len(theirs)))
    return len(theirs), wrong + abs(len(ours) - len(theirs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"holds {', '.join(CORPORA)}")
    parser.add_argument("--fast", help="fastBPE's program, to check its codes too")
    args = parser.parse_args()
    corpora = {name: sorted(args.data.glob(name)) for name in CORPORA}
    for name in (name for name, files in corpora.items() if not files):
        parser.error(f"{args.data} has no {name}")
    logging.disable(logging.INFO)
    released, faults = list(downloaded()), 0
    print("| Tokenizer | Text | Lines | Lines that differ |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        os.environ["FAIRSEQ_EXT_CACHE"] = os.path.join(work, "cache")
        for name, files in corpora.items():
            own = learned(files[0], name[-2:], Path(work), args.fast)
            for case in itertools.chain(released, own):
                lines, wrong = differences(files, case, Path(work))
                print(f"| {case[0]} | {name} | {lines:,} | {wrong} |", flush=True)
                faults += wrong
            for setting, lines, differing in roberta_results(files):
                result = "refused" if differing is None else differing
                title = f"RoBERTa's dictionary with `{setting}`"
                print(f"| {title} | {name} | {lines:,} | {result} |", flush=True)
                faults += differing or 0
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
