import csv
import gzip
import io
import json
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.corpus.sources.records import Feature, ImageFeature, RecordDataset
from fairseq_ext.corpus.sources.text import TextDataset
from fairseq_ext.formats.tables import jsonl
from fairseq_ext.samples.trees import measure
from fairseq_ext.testing import check_dataset

FIELDS = {"text": Feature("text", str), "score": "score"}
ROWS = [{"text": "a, b", "score": 0.5}, {"text": "007", "score": 1234.25}]


@pytest.fixture
def load(tmp_path):
    def load(name, content, features=None, **options):
        path = tmp_path / name
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path, row_group_size=1)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return RecordDataset(path, features, **options)

    return load


def plain(dataset):
    return [
        {k: v.tolist() if torch.is_tensor(v) else v for k, v in row.items()}
        for row in dataset
    ]


SAVED = {
    "clean.csv": 'text,score\n"a, b",0.5\n007,1234.25\n',
    "windows.CSV": '\ufefftext,score\r\n"a, b",0.5\r\n007,1234.25',
    "german.csv": "text;score\na, b;0,5\n007;1.234,25\n",
    "hint.csv": "sep=|\ntext|score\na, b|0.5\n007|1234.25\n",
    "title.csv": "Scores, 2024\n\ntext;score\na, b;0,5\n007;1234,25\n",
    "padded.csv": 'Title,,\n,,\ntext,score,\n"a, b",0.5,\n,,\n007,1234.25,\n,,\n',
    "trailing.csv": 'text,score\n"a, b",0.5,\n \n007,1234.25,\n',
    "spaced.csv": 'text, score\n"a, b", "0.5"\n007, 1.23425e3\n',
    "tabs.csv": "text\tscore\na, b\t0.5\n007\t1234.25\n",
    "unicode.tsv": "text\tscore\r\na, b\t0.5\r\n007\t1234.25\r\n".encode("utf-16"),
    "quoted.tsv": '"text"\t"score"\n"a, b"\t0.5\n"007"\t1234.25\n',
    "packed.tsv.gz": gzip.compress(b"text\tscore\na, b\t.5\n007\t1234.25\n", mtime=0),
    "rows.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "table.parquet": {"text": ["a, b", "007"], "score": [0.5, 1234.25]},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_saved_another_way_reads_the_same(load, name):
    assert plain(load(name, SAVED[name], FIELDS)) == ROWS
    if name != "title.csv":
        assert plain(load(name, SAVED[name])) == ROWS


def test_header_names_match_in_any_case_and_order(load):
    text = 'SCORE ,other, Text\n0.5,,"a, b"\n1234.25,x,007\n'
    assert plain(load("a.csv", text, FIELDS)) == ROWS
    assert plain(load("a.csv", "A,a\n1,2\n", {"x": "a"})) == [{"x": 2}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,score\n"a\nb",1\nc,\n', "line 4, column 'score': .* missing"),
        ("a.csv", "text,score\na,1\nb, c,2\n", "line 3: this row has 3 cells"),
        ("a.csv", "text,score\na,1\nb\n", "line 3: this row has 1 cells"),
        ("a.csv", "text,score,\na,1,\nb,2,3\n", "line 3: this row has 3 cells"),
        ("a.csv", 'text,score\n"a,1\nb,2\n', "line 2: .* unclosed quote"),
        ("a.csv", "text,score\na,1\ntext,score\n", "line 3: the header again"),
        ("a.csv", "text,score\na,1\nb,n/a\n", "line 3, .*'n/a' is not a number"),
        ("a.csv", "text,score\na,.5\nb,.2\nc,ca. 3\n", "line 4, .* not a number"),
        ("a.csv", "text;score\na;1.234\n", "line 2, .* decimals or thousands"),
        ("a.csv", "text,scor\na,1\n", "line 1: there is no column 'score', only"),
        ("a.csv", "text,score,score\na,1,2\n", "line 1: columns 1 and 2"),
        ("a.csv", b"text,score\n\xe9,1\n", "line 2: .*encoding:"),
        ("a.csv", "\n", "is empty"),
        ("a.tsv", "text\tscore\na\tb\t1\n", "line 2: this row has 3 cells"),
        ("a.jsonl", '{"text": "a", "score": 1}\n\n{"text": "b"}', "line 3, .* missing"),
        ("a.jsonl", '{"text": "a", "score": 1}\n{"text": ', "line 2: not a row"),
        ("a.jsonl", '{"text": 1, "score": 1}\n{"text": 1, "score": "n/a"}', "line 2, "),
        ("a.jsonl", '{"text": "a", "score": NaN}', "line 1, .* not a finite"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: .* appears twice"),
        ("a.jsonl", '{"text": "\\ud83d", "score": 1}', "line 1: .*surrogate"),
        ("a.json", '[["a", 1]]', "line 1: .* one whole object a line"),
        ("a.parquet", {"text": ["a", None], "score": [1, 2]}, "row 2, .* missing"),
        ("a.parquet", b"PAR1 cut short", "not a Parquet file, or is damaged"),
        ("a.parquet", b"", "not a Parquet file"),
        ("a.dat", "text,score\n", "does not tell its format"),
    ],
)
def test_faults_name_file_line_and_cause(load, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(name, content, FIELDS)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Title,,\na,b,c\n1,2,3\n", {}, "line 1: .* skip_lines"),
        ("Title\na,b\n1,2\n", {}, "line 2: .* skip_lines"),
        ("a;0,5\nb;1,5\n", {"header": False}, "line 1: .* ',' or by ';'"),
        ("text\na\n\nb\n", {}, "line 3: .* may be a missing value"),
    ],
)
def test_ambiguous_tables_are_refused(load, text, options, message):
    with pytest.raises(ValueError, match=message):
        load("a.csv", text, **options)


def test_options_settle_what_is_ambiguous(load):
    options = {"header": False, "delimiter": ";", "skip_lines": 1, "decimal": ","}
    rows = load("a.txt", "Title\na;1,250;\nb;2;note\n", {"x": 1}, **options)
    assert plain(rows) == [{"x": 1.25}, {"x": 2}]
    assert rows.locate(1, 1).endswith("a.txt, line 3")
    assert plain(load("a.csv", 'a\n"b\n', quoting=False)) == [{"a": '"b'}]


CELL = st.text('ab ,;"\t\n', max_size=6).map(lambda text: f"{text}x")


@given(st.lists(st.tuples(CELL, CELL), min_size=1), st.sampled_from(",;"))
def test_what_a_csv_writer_wrote_comes_back(load, rows, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("p", "q"), *rows])
    found = load("a.csv", out.getvalue(), {"p": "p", "q": "q"})
    assert [(row["p"], row["q"]) for row in found] == rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Hello."\t1\nb\t2\n', ['"Hello."', "b"]),
        ('"opens\t1\ncloses"\t2\n', ['"opens', 'closes"']),
        ('"A" and b\t1\n"say ""x"""\t2\n', ['"A" and b', '"say ""x"""']),
        ('"a, b"\t1\n"say ""x"""\t2\n', ["a, b", 'say "x"']),
        ('"two\nlines"\t1\nb\t2\n', ["two\nlines", "b"]),
    ],
)
def test_tsv_quotes_are_text_unless_a_spreadsheet_wrote_them(load, text, expected):
    rows = load("a.tsv", "text\tn\n" + text)
    assert rows.column("text").to_pylist() == expected


def test_str_gives_text_as_typed(load):
    cells, field = ["007", "NA", "1e3", " x ", "null"], {"v": Feature("v", str)}
    assert (
        load("a.csv", "\n".join(["v", *cells]), field).column("v").to_pylist() == cells
    )
    rows = load("a.jsonl", '{"v": 1}\n{"v": 2.0}\n{"v": true}\n{"v": ""}', field)
    assert rows.column("v").to_pylist() == ["1", "2.0", "true", ""]
    assert plain(load("a.parquet", {"v": [5]}, field)) == [{"v": "5"}]


def test_numbers_tells_integers_floats_and_text(load):
    features = {name: Feature(name, str) for name in "ift"}
    rows = load("a.csv", "i;f;t\n5;0,5;1\n-1;2;other\n", features)
    assert (rows.numbers("i").dtype, rows.numbers("i").tolist()) == (np.int64, [5, -1])
    assert (rows.numbers("f").dtype, rows.numbers("f").tolist()) == (float, [0.5, 2])
    assert rows.numbers("t") is None
    with pytest.raises(
        ValueError, match="line 3, field 'f': '#DIV/0!' is not a number"
    ):
        load("a.csv", "i,f,t\n1,2,3\n1,#DIV/0!,3\n", features).numbers("f")


@pytest.mark.parametrize(
    ("cell", "feature", "expected", "dtype"),
    [
        ("12.0", Feature(0, int), 12, torch.int64),
        (3, Feature(0, float), 3.0, torch.float32),
        (3.0, Feature(0, torch.uint8), 3, torch.uint8),
        (True, Feature(0, np.int32), 1, torch.int32),
        ("TRUE", Feature(0, bool), True, torch.bool),
        (None, Feature(0, int, default=-1), -1, torch.int64),
        ([1, 2], Feature(0, float, shape=2), [1, 2], torch.float32),
        ([[1], [2]], Feature(0, shape=(2, 1)), [[1], [2]], torch.int64),
        ([[1], [2]], Feature(0, shape=(None, 1)), [[1], [2]], torch.int64),
        ("[0.5, 2]", Feature(0, float, shape=(None,)), [0.5, 2], torch.float32),
        ("1 2", Feature(0, int, shape=(-1,)), [1, 2], torch.int64),
        (["a", "b"], Feature(0), ["a", "b"], None),
        ("é", Feature(0, bytes), "é".encode(), None),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_conversions(load, name, cell, feature, expected, dtype):
    content = {"v": [cell]} if "parquet" in name else json.dumps({"v": cell})
    rows = load(name, content, {"v": feature})
    assert plain(rows) == [{"v": expected}]
    assert getattr(rows[0]["v"], "dtype", None) == dtype
    lengths = rows.lengths(np.arange(1), 1)
    assert {k: v.tolist() for k, v in measure([rows[0]]).items()} == {
        k: v.tolist() for k, v in lengths.items()
    }


@pytest.mark.parametrize(
    ("cells", "feature", "message"),
    [
        ([1, 300], Feature("v", np.uint8), "300 is out of range for uint8"),
        ([1, 1.5], Feature("v", int), "1.5 is not an integer"),
        ([[1, 2], [3]], Feature("v", int, shape=(2,)), "does not have 2 values"),
        ([[1, 2], [3, None]], Feature("v"), "missing"),
        ([b"a", b"\xff"], Feature("v", str), "not UTF-8"),
    ],
)
def test_a_conversion_that_would_lose_something_is_refused(
    load, cells, feature, message
):
    with pytest.raises(ValueError, match=f"row 2, column 'v': .*{message}"):
        load("a.parquet", {"v": cells}, {"v": feature})


def test_json_types_may_change_late_in_the_file(load, monkeypatch):
    monkeypatch.setattr(jsonl, "BATCH_ROWS", 1)
    rows = load("a.jsonl", '{"a": 1, "b": 1, "c": []}\n{"a": 0.5, "b": "x", "c": [1]}')
    assert plain(rows) == [{"a": 1, "b": "1", "c": []}, {"a": 0.5, "b": "x", "c": [1]}]


def test_files_of_several_formats_follow_each_other(tmp_path):
    (tmp_path / "1.csv").write_text("id,label\n7,1\n")
    (tmp_path / "2.csv").write_text("id,label\n")
    (tmp_path / "3.jsonl").write_text('\n{"label": "other", "id": 9}\n')
    rows = RecordDataset(tmp_path / "[1-3].*")
    assert plain(rows) == [{"id": 7, "label": "1"}, {"id": 9, "label": "other"}]
    assert rows.locate(1, 1) == f"{tmp_path / '3.jsonl'}, line 2"


def test_prefix_and_transforms_survive_a_small_pickle(load):
    double = lambda row: {**row, "x_n": row["x_n"].repeat(2)}  # noqa: E731
    rows = load("a.csv", "n\n" + "3\n" * 50_000, prefix="x_", transforms=[double])
    data = pickle.dumps(rows)
    assert len(data) < 3000
    assert pickle.loads(data)[49_999]["x_n"].tolist() == [3, 3]


def test_a_column_becomes_token_rows_one_for_each_cell(load):
    words = Dictionary(extra_special_symbols="ab")
    rows = load("a.csv", 'text,n\n"a\nb",1\nb,2\n')
    tokens = TextDataset.from_column(rows, "text", words, bos=True)
    assert [row.tolist() for row in tokens] == [[0, 4, 5, 2], [0, 5, 2]]
    assert tokens.locate(1, 1).endswith("a.csv, line 4")
    moved = load("a.csv", 'text,n\na,1\n"\nbb",2\n')
    assert TextDataset.from_column(moved, "text", words, bos=True)[0].tolist() == [
        0,
        4,
        2,
    ]
    with pytest.raises(ValueError, match=r"Feature\(column, str\)"):
        TextDataset.from_column(rows, "n", words)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_images_are_decoded_and_resized(load, tmp_path, method):
    pillow = pytest.importorskip("PIL.Image")
    image = pillow.fromarray(np.arange(72, dtype=np.uint8).reshape(4, 6, 3))
    image.save(tmp_path / "i.png")
    data = (tmp_path / "i.png").read_bytes()
    expected = np.array(
        image.resize((3, 2), pillow.Resampling[method.upper()])
    ).tolist()
    features = {"i": ImageFeature("i", (2, 3), method)}
    for cell in (data, "i.png", {"bytes": data, "path": "gone.png"}):
        assert plain(load("a.parquet", {"i": [cell]}, features)) == [{"i": expected}]
    rows = load("a.parquet", {"i": [data, data[:40]]}, {"i": ImageFeature("i")})
    assert (rows[0]["i"].shape, rows[0]["i"].dtype) == ((4, 6, 3), torch.uint8)
    with pytest.raises(ValueError, match="row 2, column 'i': the image cannot be read"):
        rows[1]


def test_images_without_pillow_give_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r'pip install ".\[images\]"'):
        ImageFeature("i")


@pytest.mark.parametrize("transforms", [(), lambda row: {"v": row["v"][:1]}])
def test_it_keeps_fairseqs_contract(load, transforms):
    table = {"id": [7, 3, 5], "t": ["a", "b", "c"], "v": [[1, 2], [3], [4, 5, 6]]}
    check_dataset(load("a.parquet", table, transforms=transforms))
    check_dataset(load("a.csv", SAVED["clean.csv"]))


def test_mlqe_is_read_as_typed(shared_data):
    path = shared_data / "mlqe_en-de" / "train.tsv"
    typed = [line.split("\t") for line in path.read_text("utf-8").split("\n")[1:-1]]
    features = {"a": "original", "b": 2, "z": "z_mean"}
    rows = RecordDataset(path, {**features, "all": Feature("scores", int, (None,))})
    assert rows.column("a").to_pylist() == [cells[1] for cells in typed]
    assert rows.column("b").to_pylist() == [cells[2] for cells in typed]
    assert rows.numbers("z").tolist() == [float(cells[6]) for cells in typed]
    assert rows[0]["all"].tolist() == [100, 100, 100]


def test_banking77_keeps_line_breaks_inside_quotes(shared_data):
    folder = shared_data / "banking77"
    with open(folder / "test.csv", newline="", encoding="utf-8") as file:
        expected = list(csv.DictReader(file))
    assert len(expected) == 3080
    assert plain(RecordDataset(folder / "test.csv")) == expected
    both = RecordDataset([folder / "train.tsv", folder / "valid.jsonl"])
    assert (len(both), set(both.numbers("label"))) == (3335 + 667, set(range(77)))


def test_real_parquet_loads(shared_data):
    path = shared_data / "parquet_graphrag" / "text_units.parquet"
    table = pq.read_table(path)
    whole = [name for name in table.column_names if not table[name].null_count]
    rows = RecordDataset(path, {name: name for name in whole})
    assert plain(rows) == table.select(whole).to_pylist()
    assert len(RecordDataset(path)) == 42
