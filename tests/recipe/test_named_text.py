"""A list of columns for a field of text, and a file for each field."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairseq_ext.cli import prepare
from support.language_models import LM
from support.raw import TRANSLATION, RawFolder

FIELDS = "fields: {source: [instruction, input], target: output}"
RECORDS = [
    {"instruction": "a b", "input": "", "output": "x"},
    {"instruction": "c", "input": "d e", "output": "y"},
    {"instruction": None, "input": "f", "output": "z"},
]
ROWS = [("a b", "x"), ("c d e", "y"), ("f", "z")]


@pytest.fixture
def raw(tmp_path):
    files = {"one.src": "a b\nc d e\n", "one.tgt": "x\ny\n", "two.tgt": "z\n"}
    files["two.src.gz"] = gzip.compress(b"f\n")
    return RawFolder(tmp_path).write(files, "f 3.10")


def write_jsonl(raw, rows):
    raw.write({"a.jsonl": "".join(json.dumps(r) + "\n" for r in rows).encode()})


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_columns_are_joined_in_every_format(raw, name):
    write_jsonl(raw, [{k: v for k, v in r.items() if v} for r in RECORDS])
    pq.write_table(pa.Table.from_pylist(RECORDS), raw.path / "a.parquet")
    raw.write({"a.csv": b"instruction,input,output\na b,,x\nc,d e,y\n,f,z\n"})
    assert raw.rows(f"train: {{records: {name}, {FIELDS}}}") == ROWS


def test_a_number_among_the_columns_keeps_its_spelling(raw):
    raw.write({"a.jsonl": b'{"instruction": "a", "input": 3.10, "output": "x"}\n'})
    assert raw.rows(f"train: {{records: a.jsonl, {FIELDS}}}") == [("a 3.10", "x")]


@pytest.mark.parametrize(
    ("row", "message"),
    [({}, "the value is missing"), ({"input": ["a"]}, "a list.*'input.0'")],
)
def test_a_row_without_any_of_the_columns_or_with_a_list_is_bad(raw, row, message):
    write_jsonl(raw, [*RECORDS * 4, {**row, "output": "x"}])
    with pytest.raises(ValueError, match=f"a.jsonl, line 13.*{message}"):
        raw.rows(f"train: {{records: a.jsonl, {FIELDS}}}")
    counts = raw.counts(f"train: {{records: a.jsonl, {FIELDS}, bad_rows: skip}}")
    assert counts == {"train": {"rows": 12, "bad_rows": 1}}


def test_a_misspelt_column_is_not_taken_for_an_empty_one(raw):
    write_jsonl(raw, RECORDS[:2])
    with pytest.raises(ValueError, match="there is no column 'inptu'"):
        raw.rows(f"train: {{records: a.jsonl, {FIELDS.replace('input', 'inptu')}}}")


def test_cleaning_compares_the_joined_text(raw):
    write_jsonl(raw, [*RECORDS, {**RECORDS[1], "input": "d"}, RECORDS[1]])
    recipe = f"train: {{records: a.jsonl, {FIELDS}, filter: {{unique: true}}}}"
    assert raw.rows(recipe) == [*ROWS, ("c d", "y")]


def test_placeholders_are_filled_in_lists_and_in_named_files(raw):
    write_jsonl(raw, [{"title_de": "a", "de": "b", "en": "x"}])
    raw.write({"de.txt": "a\n", "en.txt": "x\n"})
    fields = '{source: ["title_{source}", "{source}"], target: "{target}"}'
    recipe = f"train: {{records: a.jsonl, pair: de-en, fields: {fields}}}"
    assert raw.rows(recipe) == [("a b", "x")]
    files = '{source: "{source}.txt", target: "{target}.txt"}'
    recipe = f"train: {{text: {files}, pairs: [de-en, en-de]}}"
    assert raw.rows(recipe) == [("a", "x"), ("x", "a")]


@pytest.mark.parametrize(
    "files",
    [
        "{source: [one.src, two.src], target: [one.tgt, two.tgt]}",
        '{target: "*.tgt", source: "*.src*"}',
    ],
)
def test_each_field_names_its_files(raw, files):
    recipe = f"train: {{text: {files}, filter: {{unique: true}}}}"
    assert not prepare.main(raw.arguments(recipe, TRANSLATION).split())
    assert raw.rows(recipe) == ROWS


def test_a_test_split_and_a_language_model_need_only_a_source(raw):
    task = raw.task("test: {text: {source: one.src}}", split="test")
    assert len(task.dataset("test")) == 2
    task = raw.task("train: {text: {source: one.src}}", LM)
    assert len(task.dataset("train")[0]["target"]) == 7


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("{source: one.src}", "names no file for `target`"),
        ("{source: one.src, taget: one.tgt}", "no field `taget`"),
        ("{source: one.src, target: none.tgt}", "none.tgt does not exist"),
        ("{source: one.src, target: one.tgt}, pair: tgt-src", "stands for tgt, but"),
        ("{source: one.src, target: two.tgt}", "has 2 lines, but .* has 1"),
        ('{source: one.src, target: "*.tgt"}', "1 for `source` and 2 for `target`"),
        ("{source: one.src, target: one.tgt}, pairs: [de-en, en-de]", "the same files"),
    ],
)
def test_files_that_do_not_pair_up_are_refused(raw, node, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        raw.rows(f"train: {{text: {node}}}")
