"""Every kind of entry is rebuilt if it is damaged."""

import os
import pickle

import numpy as np
import pytest
import soundfile

from fairseq_ext import FilteredDataset, TextDataset
from fairseq_ext.cache.arrays import StoredArray
from fairseq_ext.cache.entries import entry_holding
from fairseq_ext.cache.file_digests import remembered
from fairseq_ext.formats.headers import read_headers


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "v2"


def array(_):
    pickle.dumps(StoredArray(np.arange(1, 200)))


def clips(folder):
    if not (path := folder / "a.wav").exists():
        soundfile.write(path, np.ones(99) / 2, 16_000)
    read_headers(path, "k", 1, lambda rows: [str(path)] * len(rows))


OPENERS = {
    "arrays/*/array": array,
    "clips/*/headers": clips,
    "tokenizers/*/m": lambda _: entry_holding("tokenizers", "k", {"m": b"a model"}),
    "digests/*/digest": lambda _: remembered("k", lambda: "1f" * 16),
}


def zero(file, start, size):
    with open(file, "rb+") as stream:
        stream.seek(start)
        stream.write(bytes(size))


@pytest.mark.parametrize("pattern", OPENERS)
def test_a_sound_entry_is_kept_and_a_damaged_one_rebuilt(cache, tmp_path, pattern):
    OPENERS[pattern](tmp_path)
    [file] = cache.glob(pattern)
    good, before = file.read_bytes(), file.stat()
    OPENERS[pattern](tmp_path)
    assert (file.stat().st_ino, file.stat().st_ctime_ns) == (
        before.st_ino,
        before.st_ctime_ns,
    )
    zero(file, len(good) // 2, len(good) // 4)
    assert file.read_bytes() != good
    OPENERS[pattern](tmp_path)
    assert file.read_bytes() == good


def test_a_filters_zeroed_array_does_not_bring_dropped_rows_back(cache, tmp_path):
    (tmp_path / "text").write_text("a\na a a\n" * 165_000)
    (tmp_path / "dict").write_text("a 1\n")

    def lengths():
        text = TextDataset(tmp_path / "text", tmp_path / "dict", workers=1)
        kept = FilteredDataset(text, max_length=2)
        return kept.num_tokens_vec(np.arange(len(kept))).tolist()

    assert lengths() == [2] * 165_000
    [file] = cache.glob("arrays/*/array")
    before = file.stat()
    zero(file, 1 << 19, 1 << 16)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert lengths() == [2] * 165_000
