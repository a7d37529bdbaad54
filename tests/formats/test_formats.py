"""Archives, JSON, Parquet and TMX; ``where`` and ``bad_rows``; tables in blocks."""

import csv
import io
import json
import pickle
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from fairseq.data import FileAudioDataset
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from fairseq_ext import Feature, RecordDataset
from fairseq_ext.formats import streams
from fairseq_ext.formats.lines import read_lines
from fairseq_ext.formats.manifests import read_manifest
from fairseq_ext.formats.tables import writer

PAIR = {"de": Feature("de", str), "en": Feature("en", str)}


@pytest.fixture
def load(tmp_path):
    def load(name, content, features=None, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return RecordDataset(path, features, **options)

    return load


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 24)
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 1)


def values(dataset):
    return [
        tuple(v.tolist() if torch.is_tensor(v) else v for v in row.values())
        for row in dataset
    ]


def dropped(dataset):
    return {drop.reason: drop.rows for drop in dataset.drops(1)}


def saved(suffix, rows):
    """Return dicts as the usual writer of a format saves them."""
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), 2)
        return file.getvalue()
    if suffix in ("json", "jsonl"):
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        return lines if suffix == "jsonl" else json.dumps(rows, indent=1)
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("suffix", ["gz", "xz", "bz2", "zst"])
def test_archives_may_be_joined_and_misnamed_but_not_cut_short(tmp_path, suffix):
    lines = [f"line {number}" for number in range(500)]
    with xopen(tmp_path / f"a.{suffix}", "w", threads=0) as file:
        file.writelines(f"{line}\n" for line in lines)
    packed, path = (tmp_path / f"a.{suffix}").read_bytes(), tmp_path / "b.txt"
    path.write_bytes(packed * 2)
    assert list(read_lines(path)) == lines * 2
    for damaged in packed[:-5], packed + packed[: len(packed) // 2]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="b.txt is truncated or damaged"):
            list(read_lines(path))


TEXT = st.text('aé ,"\\[]{}\n\u2028😀', max_size=8).map(lambda text: f"x{text}")
ROWS = st.lists(
    st.fixed_dictionaries({"de": TEXT, "en": TEXT, "n": st.integers(-3, 3)}), min_size=1
)


@given(ROWS, st.sampled_from(["csv", "jsonl", "json", "parquet"]), st.integers(-3, 3))
def test_rows_come_back_however_blocks_fall(load, small_blocks, rows, suffix, least):
    where = {"n": {"min": least}}
    found = load(f"a.{suffix}", saved(suffix, rows), PAIR, where=where)
    expected = [(row["de"], row["en"]) for row in rows if row["n"] >= least]
    assert values(pickle.loads(pickle.dumps(found))) == expected
    assert dropped(found).get("where", 0) == len(rows) - len(expected)


@pytest.mark.parametrize(
    ("name", "text", "last"),
    [
        ("a.csv", "n\n" + "1\n" * 40 + "2.5\n", (1.0, 2.5)),
        ("a.csv", "n\n" + "1\n" * 40 + "007\n", ("1", "007")),
        ("a.csv", "n;m\n" + "1.234;a\n" * 40 + "2,5;a\n", (1234.0, 2.5)),
        ("a.jsonl", '{"n": 1}\n' * 40 + '{"n": 2.5}\n', (1.0, 2.5)),
        ("a.jsonl", '{"n": []}\n' * 40 + '{"n": [2]}\n', ([], [2])),
    ],
)
def test_a_late_row_settles_the_type_of_all(load, small_blocks, name, text, last):
    rows = values(load(name, text, {"n": "n"}))
    assert rows == [last[:1]] * 40 + [last[1:]]
    assert type(rows[0][0]) is type(last[0])


def test_files_of_one_glob_share_their_types(tmp_path):
    for name, text in {"a": "n\n1\n", "b": "n\n", "c": "n\n2.5\n"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    rows = RecordDataset(tmp_path / "*.csv")
    assert values(rows) == [(1.0,), (2.5,)]
    assert rows.locate(1, 1).endswith("c.csv, line 2")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_a_real_column_wins_over_a_nested_one(load, suffix):
    rows = [{"a.b": "real", "a": {"b": "nested", "c": {"d": 3}}}]
    features = {"x": "a.b", "y": "a.c.d"}
    assert values(load(f"a.{suffix}", saved(suffix, rows), features)) == [("real", 3)]
    with pytest.raises(ValueError, match="no column 'a.e', only .*'a.c.d'"):
        load(f"a.{suffix}", saved(suffix, rows), {"x": "a.e"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"a": 1},\n{"a": 2}', "line 3: .*ends before the closing"),
        ('[\n{"a": 1}\n{"a": 2}]', "line 3: .*out of place"),
        ('[\n{"a": 1},\n{"a": }]', "line 3: .*Expecting value"),
        ("[]", "is empty"),
    ],
)
def test_a_broken_array_names_its_line(load, text, message):
    with pytest.raises(ValueError, match=message):
        load("a.json", text)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["list", "struct", "dictionary"])
def test_parquet_beyond_two_gigabytes(tmp_path, monkeypatch, layout):
    cells = pa.array(["x" * (1 << 20)] * 21)
    column = {
        "list": pa.ListArray.from_arrays(range(22), cells),
        "struct": pa.StructArray.from_arrays([cells], ["text"]),
        "dictionary": cells.dictionary_encode(),
    }[layout]
    path, table = tmp_path / "a.parquet", pa.table({"cell": column})
    pq.write_table(pa.concat_tables([table] * 100), path, compression="zstd")
    with tempfile.TemporaryDirectory(dir=tmp_path) as cache:
        monkeypatch.setenv("FAIRSEQ_EXT_CACHE", cache)
        rows = RecordDataset(path)
        assert len(rows) == 2100
        assert rows[0] == rows[2099] == table.to_pylist()[0]


def memory(*units, head=""):
    body = "\n".join(f"<tu>{unit}</tu>" for unit in units)
    return f'{head}<tmx version="1.4"><header/><body>\n{body}\n</body></tmx>'


def unit(**texts):
    return "".join(
        f'<tuv xml:lang="{code.replace("_", "-")}"><seg>{text}</seg></tuv>'
        for code, text in texts.items()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_tmx_gives_text_without_markup(load, encoding):
    marked = '<bpt i="1">&lt;b&gt;</bpt>Tür<ept i="1">&lt;/b&gt;</ept> <hi>zu</hi>'
    text = memory(
        unit(de_DE=marked, EN="R&amp;D &#233;"),
        unit(en="b", de="<![CDATA[<a>]]>"),
        head=f'<?xml version="1.0" encoding="{encoding}"?>\n',
    )
    rows = load("a.tmx", text.encode(encoding), PAIR)
    assert values(rows) == [("Tür zu", "R&D é"), ("<a>", "b")]
    assert rows.locate(1, 1).endswith("line 4")


def test_tmx_properties_can_be_tested_and_lone_segments_skipped(load):
    scored = [
        f'<prop type="score">{n / 10}</prop>{unit(de=n, en=n)}' for n in range(10)
    ]
    text = memory(*scored, f'<prop type="score">1</prop>{unit(de="allein")}')
    with pytest.raises(ValueError, match="line 12, column 'en': .*missing"):
        load("a.tmx", text, PAIR)
    rows = load("a.tmx", text, PAIR, where={"score": {"min": 0.8}}, bad_rows="skip")
    assert values(rows) == [("8", "8"), ("9", "9")]
    assert dropped(rows) == {"where": 8, "bad_rows": 1}


def test_tmx_reads_no_dtd_and_expands_no_entity(load, tmp_path):
    (tmp_path / "tmx14.dtd").write_text('<!ENTITY word "from the DTD">')
    outside = f'<!DOCTYPE tmx SYSTEM "{tmp_path}/tmx14.dtd">'
    plain = memory(unit(de="a", en="b"), head=outside)
    assert values(load("a.tmx", plain, PAIR)) == [("a", "b")]
    for head in outside, '<!DOCTYPE tmx [<!ENTITY word "declared">]>':
        with pytest.raises(ValueError, match="the entity 'word' is never expanded"):
            load("a.tmx", memory(unit(de="&word;", en="b"), head=head), PAIR)


SCORED = [
    {"id": "a", "score": 1.5, "lang": "de", "ok": True},
    {"id": "b", "score": -2.0, "lang": "de-AT", "ok": False},
    {"id": "c", "score": None, "lang": "fr", "ok": True},
    {"id": "d", "score": 1.06, "lang": None, "ok": False},
]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"score": {"min": 1.06}}, "ad"),
        ({"score": {"min": -2, "max": 1.1}}, "bd"),
        ({"score": -2}, "b"),
        ({"score": None}, "c"),
        ({"lang": ["de", "de-AT"]}, "ab"),
        ({"lang": [" DE-at", "ｆｒ"]}, "bc"),
        ({"lang": {"not": "de"}}, "bcd"),
        ({"ok": True, "score": {"not": None}}, "a"),
        ({"lang": "it"}, ""),
    ],
)
def test_where_is_the_same_in_every_format(load, suffix, where, kept):
    rows = load(f"a.{suffix}", saved(suffix, SCORED), {"id": "id"}, where=where)
    assert "".join(row["id"] for row in rows) == kept
    assert dropped(rows) == {"where": 4 - len(kept)}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"lang": {"min": 1}}, "line 2, column 'lang': 'de' is not a number"),
        ({"scor": 1}, "no column 'scor'"),
        ({"score": {"least": 1}}, "`bottom` or `not`"),
        ({"score": {"min": 2, "max": 1}}, "`min` is more than `max`"),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_test_that_cannot_be_meant_is_refused(load, suffix, where, message):
    message = message.replace("line 2", "line 1") if suffix == "jsonl" else message
    with pytest.raises(ValueError, match=message):
        load(f"a.{suffix}", saved(suffix, SCORED), {"id": "id"}, where=where)


@pytest.mark.parametrize("at", [0, 7, 20])
@pytest.mark.parametrize(
    ("suffix", "bad"),
    [
        ("csv", "a,b,c\n"),
        ("csv", "a\n"),
        ("jsonl", '{"de": "a", "en": \n'),
        ("jsonl", '{"de": "a"}\n'),
        ("jsonl", '{"de": "a", "en": null}\n'),
        ("jsonl", "[1]\n"),
        ("jsonl", '{"de": "a", "en": "b"} {"de": "a", "en": "b"}\n'),
    ],
)
def test_a_bad_row_is_skipped_wherever_it_is(load, suffix, bad, at):
    rows = [{"de": f"a{n}", "en": f"b{n}"} for n in range(20)]
    lines = saved(suffix, rows).splitlines(keepends=True)
    lines.insert(at + (suffix == "csv"), bad)
    found = load(f"a.{suffix}", "".join(lines), PAIR, bad_rows="skip")
    assert list(found) == rows
    assert dropped(found) == {"bad_rows": 1}


@pytest.mark.parametrize("text", ["a;b\nc;d\n", "Exported today\na\tb\n"])
def test_a_first_line_of_one_cell_names_its_likely_causes(load, text):
    with pytest.raises(ValueError, match="line 1: .*`delimiter`.*skip_lines"):
        load("a.tsv", text, {"de": 0, "en": 1}, header=False)


def test_over_a_tenth_of_bad_rows_is_an_error_each_time(load):
    assert len(load("a.csv", "de,en\n" + "a,b\n" * 9 + "a\n", bad_rows="skip")) == 9
    for _ in ("cold", "warm"):
        with pytest.raises(ValueError, match="1 of 9 rows are bad.*a.csv, line 10"):
            load("a.csv", "de,en\n" + "a,b\n" * 8 + "a\n", bad_rows="skip")


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ('Ende<ph type="lb">&lt;br/&gt;</ph>Anfang', "Ende Anfang"),
        ("Ende.<ph>&lt;BR&gt;</ph><ut>\\par</ut>Anfang", "Ende. Anfang"),
        ('eins.<ept i="1">&lt;/p&gt;</ept><bpt i="2">&lt;p&gt;</bpt>2', "eins. 2"),
        ('<ph type="lb"/>Ende <ph type="lb"/>Anfang<ph type="lb"/>', "Ende Anfang"),
        ('Ende<ph x="1"/>Anfang', "Ende Anfang"),
        ('Wort<ph type="fnote">1<sub>Fußnote</sub></ph>.', "Wort."),
        ('<bpt i="1" type="bold"/>H<ept i="1"/>und', "Hund"),
        ("H<ph>&lt;sub&gt;</ph>2<ph>&lt;/sub&gt;</ph>O", "H2O"),
        ('Haus<it pos="begin">{\\b </it>tür', "Haustür"),
    ],
)
def test_a_tmx_code_parts_words_unless_it_is_a_style(load, segment, text):
    assert load("a.tmx", memory(unit(de=segment, en="x")), PAIR)[0]["de"] == text


@pytest.mark.parametrize("dtype", [str, None])
@pytest.mark.parametrize("at", [0, 1])
def test_a_units_id_is_not_indonesian(load, small_blocks, dtype, at):
    units = [f'<tu id="17">{unit(en="dog", id="anjing")}</tu>']
    units.insert(at, f'<tu id="18">{unit(en="door")}</tu>')
    text, features = (
        "<tmx>\n" + "\n".join(units) + "</tmx>",
        {"x": Feature("id", dtype)},
    )
    with pytest.raises(ValueError, match=f"line {at + 2}, column 'id': .*missing"):
        load("a.tmx", text, features)
    rows = load("a.tmx", text, features, where={"id": {"not": None}})
    assert values(rows) == [("anjing",)]


def test_without_indonesian_the_id_serves_where_but_no_field_of_text(load):
    text = f'<tmx><tu id="18">{unit(en="door")}</tu></tmx>'
    assert values(load("a.tmx", text, {"n": "id"}, where={"id": 18})) == [("18",)]
    with pytest.raises(ValueError, match="column 'id': .*missing"):
        load("a.tmx", text, {"x": Feature("id", str)})


@pytest.mark.parametrize(
    ("test", "kept"), [("law", "a"), ("web", "ab"), ({"not": "law"}, "bc")]
)
def test_where_tests_each_of_a_units_repeated_properties(load, test, kept):
    law, web = (f'<prop type="domain">{name}</prop>' for name in ("law", "web"))
    text = memory(law + web + unit(de="a"), web + unit(de="b"), unit(de="c"))
    rows = load("a.tmx", text, {"de": "de"}, where={"domain": test})
    assert "".join(row["de"] for row in rows) == kept


WRAPPED = {"version": 1, "data": [{"de": "a", "en": "b"}] * 2}


@pytest.mark.parametrize("bad_rows", ["error", "skip"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(WRAPPED, indent=2),
        json.dumps(WRAPPED),
        '{"version": 1, "data": [\r\n{"de": "a", "en": "b"}\r\n]}',
        json.dumps(WRAPPED["data"][0], indent=1) * 2,
    ],
)
def test_rows_below_the_top_level_of_json_are_explained(load, text, bad_rows):
    with pytest.raises(ValueError, match="must be the file's top level") as caught:
        load("a.json", text, PAIR, bad_rows=bad_rows)
    assert "bad_rows" not in str(caught.value)


def test_a_manifests_first_line_may_be_empty(tmp_path):
    path, clips = tmp_path / "train.tsv", "/audio/a.wav\t100\n/audio/b.wav\t200\n"
    path.write_text(f"\n{clips}")
    manifest = read_manifest(path)
    assert (manifest.sizes.tolist(), manifest.root) == ([100, 200], "")
    assert FileAudioDataset(str(path), 16_000).sizes.tolist() == [100, 200]
    path.write_text(f"\n/audio/c.wav\t\n{clips}")
    with pytest.raises(ValueError, match="line 2: expected a file, a tab and its num"):
        read_manifest(path)
    path.write_text(clips)
    with pytest.raises(ValueError, match="first line must be the folder"):
        read_manifest(path)
