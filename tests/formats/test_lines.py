import bz2
import codecs
import gzip
import lzma
import os
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.formats import lines, streams
from fairseq_ext.formats.lines import read_lines, read_text
from fairseq_ext.formats.streams import list_files

COMPRESSORS = [gzip.compress, lzma.compress, bz2.compress]


def read(tmp_path, data, **options):
    path = tmp_path / "in.txt"
    path.write_bytes(data)
    return list(read_lines(path, **options))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", []),
        (codecs.BOM_UTF8, []),
        (b"\n", [""]),
        (b"a\n\n b \nc", ["a", "", " b ", "c"]),
        (b"a\r\nb\nc\r\n", ["a", "b", "c"]),
        (b"a\rb\nc\n", ["a\rb", "c"]),
        (b"a\r\rb\r", ["a", "", "b"]),
        ("a\u2028b\x85c\x0cd\n".encode(), ["a\u2028b\x85c\x0cd"]),
    ],
)
def test_only_lf_and_crlf_end_a_line_unless_there_is_no_lf(tmp_path, data, expected):
    assert read(tmp_path, data) == expected


@pytest.mark.parametrize("name", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, name):
    data = "\ufeffé\r\nb\r\n".encode(name)
    assert read(tmp_path, data) == read(tmp_path, data, encoding="cp1252") == ["é", "b"]


@given(
    st.text("aé😀 \r\n"), st.integers(4, 9), st.sampled_from(["utf-8-sig", "utf-16"])
)
def test_block_size_changes_nothing(tmp_path, text, size, encoding):
    ending = "\n" if "\n" in text else "\r"
    closed = text if text.endswith(ending) or not text else text + ending
    expected = closed.replace("\r\n", "\n").split(ending)[:-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_BYTES", size)
        assert read(tmp_path, text.encode(encoding)) == expected


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"a\nb\xff\n", 2),
        (b"a\rb\rc\xff\r", 3),
        (b"a\nb\n\xc3", 3),
        (b"word\n" * 300_000 + b"\xe9\n", 300_001),
        ("no mark\nhere\n".encode("utf-16-le"), 1),
    ],
    ids=["stray", "cr", "cut", "late", "utf-16"],
)
def test_undecodable_bytes_name_the_line_and_the_option(tmp_path, data, line):
    with pytest.raises(ValueError, match=f"in.txt, line {line}: .*encoding:"):
        read(tmp_path, data)


def test_another_encoding_can_be_named(tmp_path):
    assert read(tmp_path, b"caf\xe9\n", encoding="cp1252") == ["café"]
    with pytest.raises(ValueError, match="'klingon' is not a text encoding"):
        read(tmp_path, b"a\n", encoding="klingon")


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(tmp_path, compress):
    part = compress(b"".join(b"%d\n" % n for n in range(5000)))
    assert read(tmp_path, part * 2) == [str(n) for n in range(5000)] * 2
    for cut in (part[: len(part) // 2], part[:-3], part + part[:50]):
        with pytest.raises(ValueError, match="in.txt is truncated or damaged"):
            read(tmp_path, cut)


def test_an_empty_download_and_a_zip_are_refused(tmp_path):
    (tmp_path / "a.gz").touch()
    with pytest.raises(ValueError, match="truncated"):
        list(read_lines(tmp_path / "a.gz"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", "b\n")
    with pytest.raises(ValueError, match="zip archive"):
        list(read_lines(tmp_path / "a.zip"))


def test_long_rows_pass_and_endless_ones_are_refused(tmp_path):
    assert len(read(tmp_path, b"anticonstitutional " * 100_000)[0].split()) == 100_000
    with pytest.raises(ValueError, match="line 2: longer than the limit"):
        read(tmp_path, b"a\n" + b"b" * (lines.MAX_LINE_CHARACTERS + 1) + b"\n")


def test_a_cr_file_may_be_larger_than_the_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 8)
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 20)
    assert read(tmp_path, b"ab\r" * 50) == ["ab"] * 50
    with pytest.raises(ValueError, match="line 1: longer than the limit"):
        read(tmp_path, b"ab\r" * 50 + b"\nc")


def test_read_text_has_a_size_limit(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_bytes("a: 1\r\nb: 2".encode("utf-16"))
    assert read_text(path, max_bytes=10) == "a: 1\nb: 2\n"
    with pytest.raises(ValueError, match="limit of 9 bytes"):
        read_text(path, max_bytes=9)


def test_globs_are_sorted_and_brackets_in_folders_are_literal(tmp_path):
    folder = tmp_path / "data [old]"
    folder.mkdir()
    for name in ("b.txt", "a.txt"):
        (folder / name).touch()
    assert list_files(folder / "*.txt") == [folder / "a.txt", folder / "b.txt"]
    with pytest.raises(FileNotFoundError, match=r"\*.csv does not exist"):
        list_files(folder / "*.csv")
    os.mkfifo(folder / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        list_files(folder / "pipe")
