"""``fairseq-ext vectors``: an embedding file for a dictionary."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.core.files import atomic_write
from fairseq_ext.formats.dictionary import load_dictionary
from fairseq_ext.formats.vectors import match_word_vectors


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    dest: Path = args.dest
    if dest.is_dir():
        raise ValueError(f"--dest {dest} is a folder. Give the path of a file")
    if dest.resolve() in (args.file.resolve(), args.dict.resolve()):
        raise ValueError(f"--dest {dest} is one of the inputs. Give another path")
    if dest.exists() and not args.force:
        raise ValueError(f"{dest} exists. Give --force to replace it")
    dictionary = load_dictionary(args.dict)
    matrix, found = match_word_vectors(
        args.file,
        dictionary,
        seed=args.seed,
        lowercase=args.lowercase,
        encoding=args.encoding,
    )
    _write(dest, dictionary, matrix)
    print(_coverage(dictionary, found))
    print(
        f"Wrote {dest}. Train with --encoder-embed-path {dest} --encoder-embed-dim "
        f"{matrix.shape[1]}"
    )
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext vectors",
        description="Write a vector for each symbol of a dictionary, in the form that "
        "fairseq's --encoder-embed-path and --decoder-embed-path read.",
    )
    add = parser.add_argument
    add("file", type=Path, help="GloVe, word2vec (text or binary) or fastText .vec")
    add("--dict", type=Path, required=True, help="a fairseq dictionary")
    add("--dest", type=Path, required=True, help="the file to write")
    add("--seed", type=int, default=1, help="chooses the values of missing words")
    add("--lowercase", action="store_true", help="look up missing words in lower case")
    add("--encoding", help="the encoding of a text file (default: UTF-8)")
    add("--force", action="store_true", help="replace --dest if it exists")
    return parser


def _write(dest: Path, dictionary: Dictionary, matrix: np.ndarray) -> None:
    # fairseq's parse_embedding would split a symbol that has a space, and then fail.
    rows = [
        row
        for row, symbol in enumerate(dictionary.symbols)
        if symbol and not set(symbol) & set(" \r\n")
    ]
    if len(rows) < len(matrix):
        print(f"Left out {len(matrix) - len(rows):,} symbols that hold a space")
    # Nine digits give back every float32 exactly.
    template = "%s" + " %.9g" * matrix.shape[1] + "\n"
    with atomic_write(dest) as file:
        file.write(f"{len(rows)} {matrix.shape[1]}\n".encode())
        for row in rows:
            file.write((template % (dictionary[row], *matrix[row].tolist())).encode())


def _coverage(dictionary: Dictionary, found: np.ndarray) -> str:
    found = found[dictionary.nspecial :]
    counts = np.array(dictionary.count[dictionary.nspecial :], np.float64)
    report = f"Found {found.sum():,} of {len(found):,} words"
    if counts.sum() > 0:
        report += (
            f", which make up {counts[found].sum() / counts.sum():.1%} of the text"
        )
    return report + ("" if found.all() else ". The others get seeded random values")
