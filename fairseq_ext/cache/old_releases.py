"""Entries that earlier releases wrote in another way, and when they may still be used.

Release 0.1.0 made one entry for all the files of a glob, where there is now one for
each file. It also had other keys for the hashes of files and for SentencePiece.
Neither 0.1.0 nor 0.2.0 gave a checksum to every kind of entry.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fairseq_ext.cache.entries import cached_entry, existing_entry
from fairseq_ext.cache.fingerprint import digest

_TOKENS_VERSION = 1
# The hash of a file, or the two hashes, the size and the line breaks of a column.
_DIGEST = re.compile(rb'[0-9a-f]{32}|\[("[0-9a-f]{64}", ){2}\d+, (true|false)\]')


def is_digest(entry: Path) -> bool:
    """Check the form of a ``digests`` entry that has no checksum.

    Checking its value would mean hashing the user's file again. A wrong value of the
    right form names no other entry, so it can only cause a needless build.
    """
    return bool(_DIGEST.fullmatch((entry / "digest").read_bytes()))


def stored_digest(path: Path, status: os.stat_result) -> str | None:
    """Return the hash that 0.1.0 kept for a file, under a key with its device."""
    times = status.st_mtime_ns, status.st_ctime_ns
    key = digest(str(path), [status.st_dev, status.st_ino, status.st_size, *times])
    entry = existing_entry("digests", key, verify=is_digest)
    return (entry / "digest").read_text() if entry else None


def whole_table(key: str, accept: Callable[[Path], bool]) -> Path | None:
    """Return 0.1.0's entry for all the files of a table, whose own key is ``key``."""
    return existing_entry("tables", key, accept=accept)


def whole_tokens(
    files: Sequence[Path],
    contents: Sequence[object],
    encoder_key: str | None,
    is_right: Callable[[], bool] | None = None,
) -> Path | None:
    """Return 0.1.0's entry of tokens for one or more text files, if it may be used.

    Args:
        contents: Each file's ``Text.content``.
        encoder_key: The key that 0.1.0 gave the encoder.
        is_right: For a tokenizer that has been corrected since: reads the text, and
            says whether 0.1.0 gave it today's tokens. The answer is cached.
    """
    content = contents[0] if len(contents) == 1 else _joined(contents)
    if content is None or encoder_key is None:
        return None
    key = digest(_TOKENS_VERSION, content, encoder_key)
    entry = existing_entry("tokens", key)
    if entry is None or is_right is None:
        return entry

    def check(folder: Path) -> None:
        (folder / "is_right").write_bytes(b"1" if is_right() else b"0")

    verdict = cached_entry("checks", key, check, files)
    return entry if (verdict / "is_right").read_bytes() == b"1" else None


def _joined(contents: Sequence[object]) -> object:
    """Return the content of several text files as 0.1.0 wrote it; None for columns."""
    hashes: list[object] = []
    encoding: object = None
    for content in contents:
        match content:
            case [[file_hash], file_encoding]:
                hashes.append(file_hash)
                encoding = file_encoding
            case _:
                return None
    return [hashes, encoding]


def sentencepiece_key(model_hash: str) -> str:
    """Return the key that 0.1.0 gave a SentencePiece model."""
    return digest("sentencepiece", model_hash)


def sentencepiece_faults(encode: Callable[[str], object]) -> str:
    """Return a pattern (RE2) for the text that 0.1.0 may have tokenised wrongly.

    That is text straight after ``<unk>``, and any white space that the model does not
    treat as a space.
    """
    spaces = filter(str.isspace, map(chr, range(sys.maxunicode)))
    odd = [s for s in spaces if encode(f"{s}a{s}b{s}") != encode("a b")]
    return "|".join(["<unk>[^ ]", *(f"\\x{{{ord(s):x}}}" for s in odd)])
