"""An entry that release 0.2.0 misread is never served, and a sound one is kept.

The folder misread has small tables, and the cache that the release made of their
column ``de``. Never edit them to pass.
"""

import shutil
from pathlib import Path

import pytest
from fairseq.data import Dictionary

from fairseq_ext import Feature, RecordDataset, TextDataset
from fairseq_ext.formats.tables import rechecking
from fairseq_ext.formats.tables.writer import TableReader


@pytest.fixture(params=["small", "large"])
def read(request, tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "misread", tmp_path / "copy")
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(folder / "cache"))
    if request.param == "large":
        monkeypatch.setattr(rechecking, "_SMALL_BYTES", 0)

    def read(name):
        where = {"domain": "web"} if name.startswith(("tag", "domains")) else None
        return RecordDataset(folder / name, {"de": Feature("de", str)}, where=where)

    return read


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("plain.jsonl", ["Hund"]),
        ("brackets.jsonl", ["[1]", "2.5"]),
        ("tag.jsonl", ["Hund"]),
        ("plain.tmx", ["Hund"]),
    ],
)
def test_a_sound_entry_is_used(read, monkeypatch, name, texts):
    monkeypatch.delattr(TableReader, "write")
    if name == "plain.jsonl":  # Its own cells show that it is sound.
        monkeypatch.delattr(TableReader, "read")
    assert [row["de"] for row in read(name)] == texts


def test_a_large_file_is_compared_only_once(read, monkeypatch):
    monkeypatch.setattr(rechecking, "_SMALL_BYTES", 0)
    read("plain.tmx")
    monkeypatch.delattr(TableReader, "read")
    assert len(read("plain.tmx")) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("float.jsonl", "3.10"),
        ("tags.jsonl", "Hund"),
        ("break.tmx", "Ende Anfang"),
        ("domains.tmx", "Hund"),
    ],
)
def test_a_misread_entry_is_read_again(read, monkeypatch, name, text):
    assert list(read(name)) == [{"de": text}]
    monkeypatch.delattr(TableReader, "read")
    assert list(read(name)) == [{"de": text}]


def test_the_tokens_of_a_misread_entry_are_not_used(read, tmp_path):
    words = Dictionary(extra_special_symbols=["Ende", "Anfang", "EndeAnfang"])
    # Tokens are keyed by a column's text, so these have the key of the old entry's.
    (tmp_path / "old.csv").write_text("de\nEndeAnfang\n")
    TextDataset.from_column(RecordDataset(tmp_path / "old.csv"), "de", words)
    [row] = TextDataset.from_column(read("break.tmx"), "de", words)
    assert words.string(row) == "Ende Anfang"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("list.jsonl", "a list"), ("nan.jsonl", "missing"), ("struct.parquet", "object")],
)
def test_a_value_that_had_become_text_is_now_an_error(read, name, cause):
    with pytest.raises(ValueError, match=f"column 'de': .*{cause}"):
        read(name)
