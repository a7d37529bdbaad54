"""BPE codes, as subword-nmt and fastBPE write them."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.formats.lines import read_lines
from fairseq_ext.tokenizers import schemes
from fairseq_ext.tokenizers.base import SpacedTokenizer, library, read_model

_VERSIONS = "#version: 0.1", "#version: 0.2"
_MAX_CACHED_WORDS = 1 << 19


class CodesTokenizer(SpacedTokenizer):
    """Splits on spaces, and then each word into pieces such as ``un@@ do``."""

    scheme = schemes.BPE

    def __init__(self, path: PathLike) -> None:
        file, _, checksum = read_model(path, "the file of BPE codes")
        apply_bpe = library("subword_nmt.apply_bpe", "bpe")
        self._bpe = apply_bpe.BPE(io.StringIO(_as_subword_nmt(file)))
        self.key = digest("bpe", checksum)

    def spaced(self, lines: list[str]) -> list[str]:
        if len(self._bpe.cache) > _MAX_CACHED_WORDS:
            self._bpe.cache.clear()
        return list(map(self._bpe.segment, lines))

    def join(self, tokens: list[str]) -> str:
        return " ".join([*tokens, ""]).replace("@@ ", "").strip()

    def word_starts(self, symbols: Sequence[str]) -> list[bool]:
        # Any piece can begin a word: a continuation is marked on the piece before it.
        return [True] * len(symbols)


def _as_subword_nmt(file: Path) -> str:
    """Check a file of codes, and return them in subword-nmt's format.

    subword-nmt would exit the process at a faulty line. fastBPE's codes have a count
    after each pair, and merge as subword-nmt's version 0.2 does.
    """
    lines = [(n, line.strip(" ")) for n, line in enumerate(read_lines(file), 1)]
    lines = [(number, line) for number, line in lines if line]
    version = lines.pop(0)[1] if lines and lines[0][1] in _VERSIONS else None
    if not lines:
        raise ValueError(f"{file} has no BPE codes. Give the file that learning wrote")
    has_counts = version is None and lines[0][1].count(" ") == 2
    pairs = []
    for number, line in lines:
        parts = line.split(" ")
        if len(parts) != 2 + has_counts or (has_counts and not parts[2].isdigit()):
            example = "'t h 120'" if has_counts else "'t h'"
            raise ValueError(
                f"{file}, line {number}: expected a BPE code such as {example}, but "
                f"found {line[:80]!r}. Give the codes that subword-nmt or fastBPE wrote"
            )
        pairs.append(parts[:2])
    if not version and not has_counts and all(p[1].isdigit() for p in pairs):
        raise ValueError(f"{file} is a dictionary. Give the file of BPE codes")
    return "\n".join([version or _VERSIONS[has_counts], *map(" ".join, pairs)])
