"""Compressed and binary files give every row as it was written, or an error."""

import bz2
import gzip
import lzma
import random

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from fairseq_ext import RecordDataset
from fairseq_ext.formats import streams
from fairseq_ext.formats.lines import read_lines

LINES = [f"Zeile {number}" for number in range(2000)]
HALVES = [
    "".join(f"{x}\n" for x in part).encode() for part in (LINES[:1000], LINES[1000:])
]
COMPRESSORS = [bz2.compress, lzma.compress, gzip.compress]
ROWS = [
    {"translation": {"de": f"Hund {n}", "zh": f"狗{n}"}, "ids": [n, 1]}
    for n in range(9000)
]


def lines_of(folder, content):
    (folder / "text").write_bytes(content)
    return list(read_lines(folder / "text"))


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_damaged_last_stream_never_loses_rows_silently(tmp_path, compress):
    first, last = map(compress, HALVES)
    assert lines_of(tmp_path, first + last) == LINES
    places = [*range(12), *random.Random(0).sample(range(len(last)), 30), len(last) - 2]
    flipped = [last[:n] + bytes([last[n] ^ 0x55]) + last[n + 1 :] for n in places]
    refused = 0
    for damaged in [*flipped, *(last[:n] for n in places if n)]:
        try:
            assert lines_of(tmp_path, first + damaged) == LINES
        except ValueError as error:
            # Bytes that are no text may come before the stream's checksum does.
            assert "truncated or damaged" in str(error) or "not valid" in str(error)
            refused += 1
    assert refused > len(places)


def test_a_bzip2_stream_may_end_anywhere_in_a_read(tmp_path, monkeypatch):
    first, last = map(bz2.compress, HALVES)
    for size in [1, *range(len(first) - 12, len(first) + 12)]:
        monkeypatch.setattr(streams, "_BZIP2_INPUT_BYTES", size)
        assert lines_of(tmp_path, first + last) == LINES


@pytest.mark.parametrize("padding", [4, 8, 1 << 16])
def test_xz_may_have_padding_between_and_after_its_streams(tmp_path, padding):
    content = b"".join(lzma.compress(half) + bytes(padding) for half in HALVES)
    assert lines_of(tmp_path, content) == LINES


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_empty_streams_are_passed_over(tmp_path, compress):
    assert lines_of(tmp_path, compress(b"")) == []
    parts = b"", HALVES[0], b"", HALVES[1], b""
    assert lines_of(tmp_path, b"".join(map(compress, parts))) == LINES


def test_a_parquet_page_whose_checksum_fails_is_an_error(tmp_path):
    path = tmp_path / "a.parquet"
    options = {"compression": None, "write_statistics": False}
    pq.write_table(
        pa.table({"t": ["alive"]}), path, write_page_checksum=True, **options
    )
    assert list(RecordDataset(path)) == [{"t": "alive"}]
    path.write_bytes(path.read_bytes().replace(b"alive", b"olive"))
    with pytest.raises(ValueError, match="a.parquet is not .* or is damaged"):
        RecordDataset(path)


def arrow_stream(rows, chunk):
    sink, table = pa.BufferOutputStream(), pa.Table.from_pylist(ROWS).slice(0, rows)
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, chunk)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", ["datasets", "one batch", "gzip", "feather"])
def test_arrow_is_read(tmp_path, kind):
    if kind == "datasets":
        datasets = pytest.importorskip("datasets")
        datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=2)
    elif kind == "feather":
        feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    else:
        pack = gzip.compress if kind == "gzip" else bytes
        (tmp_path / "a.arrow").write_bytes(pack(arrow_stream(len(ROWS), None)))
    table = RecordDataset(tmp_path / "*.arrow", {"zh": "translation.zh", "n": "ids.0"})
    assert table.column("zh").to_pylist() == [row["translation"]["zh"] for row in ROWS]
    assert table.numbers("n").tolist() == list(range(len(ROWS)))
    assert table.origin(8999).endswith("row 4500" if kind == "datasets" else "row 9000")


def test_an_arrow_stream_that_is_cut_anywhere_or_doubled_is_an_error(tmp_path):
    path, whole = tmp_path / "a.arrow", arrow_stream(4, 2)
    for content in [whole[:end] for end in range(0, len(whole), 8)] + [2 * whole]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not an Arrow file, or is damaged"):
            RecordDataset(path)
    path.write_bytes(arrow_stream(0, 2))
    assert len(RecordDataset(path, {"de": "translation.de"})) == 0
