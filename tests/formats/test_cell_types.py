"""Every format against every type of cell: the value, or an error that names both."""

import csv
import datetime as dt
import io
import json
import math
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from fairseq_ext import Feature, RecordDataset
from fairseq_ext.formats import streams
from fairseq_ext.recipe.building.files import open_records
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.nodes import RecordsNode


class Refused(NamedTuple):
    cause: str


LIST, OBJECT = Refused("holds a list"), Refused("holds an object")
MISSING = Refused("the value is missing")
DAY, NOON = dt.date(2024, 5, 1), dt.datetime(2024, 5, 1, 12)

# For each format: a cell as the file has it, then as a field of text, then as inferred.
TYPED = [
    ("007", "007", "007"),
    ("3.10", "3.10", 3.1),
    ("true", "true", "true"),
    ("[1, 2]", "[1, 2]", "[1, 2]"),
    ("NaN", "NaN", "NaN"),
]
JSON = [
    ('"a dog"', "a dog", "a dog"),
    ('"[1, 2]"', "[1, 2]", "[1, 2]"),
    ("42", "42", 42),
    ("1" * 25, "1" * 25, "1" * 25),
    ("3.10", "3.10", 3.1),
    ("1e3", "1e3", 1000.0),
    ("true", "true", True),
    ("null", MISSING, MISSING),
    ("NaN", MISSING, Refused("nan is not a finite number")),
    ('["a", "dog"]', LIST, ["a", "dog"]),
    ("[1, 2]", LIST, [1, 2]),
    ("[]", LIST, []),
    ('[1, "a"]', LIST, LIST),
    ('[{"a": "b"}]', LIST, [{"a": "b"}]),
    ('{"a": "b"}', OBJECT, {"a": "b"}),
]
PARQUET = [
    (pa.array(["a dog"]), "a dog", "a dog"),
    (pa.array(["a dog"]).dictionary_encode(), "a dog", "a dog"),
    (pa.array([b"a dog"]), "a dog", b"a dog"),
    (pa.array([b"\xff"]), Refused("bytes that are not UTF-8"), b"\xff"),
    (pa.array([42], pa.uint8()), "42", 42),
    (pa.array([0.5], pa.float32()), "0.5", 0.5),
    (pa.array([0.5], pa.float32()).cast(pa.float16()), "0.5", 0.5),
    (pa.array([math.nan]), MISSING, Refused("nan is not a finite number")),
    (pa.array([Decimal("3.10")]), "3.10", 3.1),
    (pa.array([True]), "true", True),
    (pa.array([None]), MISSING, MISSING),
    (pa.array([DAY]), "2024-05-01", DAY),
    (pa.array([NOON]), "2024-05-01 12:00:00", NOON),
    (pa.array([NOON.time()]), "12:00:00", NOON.time()),
    (pa.array([dt.timedelta(seconds=5)]), "0:00:05", dt.timedelta(seconds=5)),
    (pa.array([["a", "dog"]]), LIST, ["a", "dog"]),
    (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), LIST, [1, 2]),
    (pa.array([[{"a": "b"}]]), LIST, [{"a": "b"}]),
    (pa.array([{"a": "b"}]), OBJECT, {"a": "b"}),
    (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), LIST, [("a", 1)]),
]
CELLS = [
    *((suffix, *case) for suffix in ("csv", "tsv") for case in TYPED),
    *(("tmx", cell, text, text) for cell, text, _ in TYPED),
    *((suffix, *case) for suffix in ("jsonl", "json") for case in JSON),
    *(("parquet", *case) for case in PARQUET),
]


class Classifier(Schema):
    fields = ("input0",)

    def labels(self, node, records):
        return None


def write(folder, suffix, cell):
    """Write one row, with ``cell`` in the column ``de``."""
    path = folder / f"a.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.table({"de": cell, "en": ["x"]}), path)
    elif suffix == "tmx":
        unit = '<tuv xml:lang="%s"><seg>%s</seg></tuv>'
        units = unit % ("de", cell) + unit % ("en", "x")
        path.write_text(f"<tmx><body><tu>{units}</tu></body></tmx>")
    elif suffix in ("json", "jsonl"):
        row = f'{{"de": {cell}, "en": "x"}}'
        path.write_text(row if suffix == "jsonl" else f"[{row}]")
    else:
        rows, delimiter = [["de", "en"], [cell, "x"]], "," if suffix == "csv" else "\t"
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
        path.write_text(text.getvalue())
    return path


def check(read, expected):
    if isinstance(expected, Refused):
        with pytest.raises(ValueError, match=f"\\d, column 'de': .*{expected.cause}"):
            read()
    else:
        found = read()
        found = found.tolist() if torch.is_tensor(found) else found
        assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(("suffix", "cell", "as_text", "inferred"), CELLS)
def test_a_cell_gives_its_value_or_an_error(tmp_path, suffix, cell, as_text, inferred):
    path = write(tmp_path, suffix, cell)

    def in_recipe(text, label):
        fields = {"input0": text, "label": label}
        node = RecordsNode(name="a", where="", paths=[path], fields=fields)
        return open_records(node, Classifier)[0]

    check(lambda: in_recipe("de", "en")["input0"], as_text)
    check(lambda: in_recipe("en", "de")["label0"], as_text)
    check(lambda: RecordDataset(path, {"x": "de"})[0]["x"], inferred)


@pytest.fixture
def load(tmp_path):
    def load(suffix, rows, features, **options):
        path = tmp_path / f"a.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif suffix == "json":
            path.write_text(json.dumps(rows))
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return RecordDataset(path, features, **options)

    return load


@pytest.mark.parametrize("block_bytes", [24, 1 << 20])
@pytest.mark.parametrize("dtype", [None, str, bytes])
@pytest.mark.parametrize("at", [0, 20])
def test_one_list_among_texts_is_found(load, monkeypatch, block_bytes, dtype, at):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    rows = [{"de": "a", "n": 1}] * 20
    rows.insert(at, {"de": ["b"], "n": 2})
    features = {"x": Feature("de", dtype)}
    with pytest.raises(ValueError, match=f"line {at + 1}, .*a list.*'de.0'"):
        load("jsonl", rows, features)
    assert len(load("jsonl", rows, features, where={"n": 1})) == 20
    if dtype is str:
        assert len(load("jsonl", rows, features, bad_rows="skip")) == 20


@pytest.mark.parametrize("cell", [[["a"]], [{"a": 1}], '[["a"]]', {"a": 1}])
def test_the_items_of_a_list_do_not_become_json_either(load, cell):
    with pytest.raises(ValueError, match="column 'de': .*single value"):
        load("jsonl", [{"de": cell}], {"x": Feature("de", str, (None,))})


def chat(*texts, score=1):
    return {"messages": [{"content": t, "score": score} for t in texts], "tags": texts}


NESTED = ["jsonl", "json", "parquet"]


@pytest.mark.parametrize("suffix", NESTED)
def test_a_position_names_an_item_of_a_list(load, suffix):
    rows = [chat("a", "b"), chat("c", "d", "e", score=2), chat("f", "g", score=0)]
    features = {
        "first": Feature("messages.0.content", str),
        "second": "Messages.1.content",
        "last": "tags.-1",
    }
    found = load(suffix, rows, features, where={"messages.1.score": {"min": 1}})
    assert ["".join(row.values()) for row in found] == ["abb", "cde"]
    third = {"x": Feature("messages.2.content", str, default="-")}
    assert [row["x"] for row in load(suffix, rows, third)] == ["-", "e", "-"]
    with pytest.raises(ValueError, match="1, column 'tags.2': the value is missing"):
        load(suffix, rows, {"x": "tags.2"})
    with pytest.raises(ValueError, match="no column .*'messages.0.content'"):
        load(suffix, rows, {"x": "messages.content"})


@pytest.mark.parametrize("suffix", NESTED)
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"tags": "b"}, [0]),
        ({"tags": {"not": ["b", "z"]}}, [1, 2, 3]),
        ({"tags": None}, [2, 3]),
        ({"scores": {"min": 2, "max": 4}}, [1]),
        ({"messages": {"not": None}}, [0, 1]),
    ],
)
def test_where_tests_the_items_of_a_list(load, suffix, where, kept):
    rows = [
        {**chat("a", "b"), "scores": [1, 5]},
        {**chat("c"), "scores": [3]},
        {**chat(), "scores": []},
        {},
    ]
    rows = [{"n": n, **row} for n, row in enumerate(rows)]
    assert [row["n"] for row in load(suffix, rows, {"n": "n"}, where=where)] == kept


@pytest.mark.parametrize("suffix", NESTED)
def test_where_refuses_to_compare_an_object(load, suffix):
    with pytest.raises(ValueError, match="column 'meta': it holds an object.*meta.by"):
        load(suffix, [{"meta": {"by": "a"}}], None, where={"meta": "a"})
