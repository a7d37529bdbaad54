"""Files as they are published or typed, read through a recipe."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xopen import xopen

from fairseq_ext import RecordDataset
from fairseq_ext.cli import vocab
from fairseq_ext.recipe.nodes.parse import load_recipe
from support.raw import RawFolder

BY_POSITION = "train: {records: a.tsv, fields: {source: 0, target: 1}%s}"
BY_NAME = "train: {records: %s, fields: {source: de, target: en}%s}"
NESTED = (
    "train: {records: %s, fields: {source: translation.de, target: translation.en}}"
)


@pytest.fixture
def raw(tmp_path):
    return RawFolder(tmp_path)


def test_columns_by_position_need_to_be_told_of_a_header(raw):
    raw.write({f"{n}.tsv": f"Hallo{n}\tHi\nLauf!\tRun!\n" for n in range(3)})
    recipe = BY_POSITION.replace("a.tsv", '"*.tsv"')
    with pytest.raises(
        ValueError, match=r"0.tsv, line 1.*'Hallo0\\tHi'.*header: false"
    ):
        raw.rows(recipe % "")
    assert len(raw.rows(recipe % ", header: false")) == 6
    assert raw.rows(recipe % ", header: true") == [("Lauf!", "Run!")] * 3


def test_rows_above_the_header_are_not_taken_for_a_title(raw):
    raw.write({"a.tsv": "Hallo\tHi\nde\ten\nLauf!\tRun!\n"})
    with pytest.raises(ValueError, match="line 1 looks like a row.*skip_lines: 1"):
        raw.rows(BY_NAME % ("a.tsv", ""))
    assert raw.rows(BY_NAME % ("a.tsv", ", skip_lines: 1")) == [("Lauf!", "Run!")]


def test_a_first_row_of_the_fields_own_names_is_a_header(raw):
    raw.write({"a.tsv": "Source\tTarget\nLauf!\tRun!\n"})
    assert raw.rows(BY_POSITION % "") == [("Lauf!", "Run!")]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('de\ten\na\t"""b"" c"\nd\t"e\nf\tg\nh\ti"\n', 4),
        ('de\ten\n"say ""hi"""\tx\n5" nail\ty\n', 2),
    ],
)
def test_quotes_that_may_be_text_or_a_spreadsheets_need_quoting(raw, text, rows):
    raw.write({"a.tsv": text})
    with pytest.raises(ValueError, match="line 2 .*`quoting: true`.*`quoting: false`"):
        raw.rows(BY_NAME % ("a.tsv", ""))
    assert len(raw.rows(BY_NAME % ("a.tsv", ", quoting: false"))) == rows


@pytest.mark.slow
def test_an_empty_side_is_a_row_that_a_filter_drops_as_in_text(raw):
    raw.write(
        {
            "a.tsv": "ein Hund\ta dog\nnur links\t\neine Katze\ta cat\n",
            "a.de": "ein Hund\nnur links\neine Katze\n",
            "a.en": "a dog\n\na cat\n",
        }
    )
    rule = "filter: {min_length: 2}"
    table = raw.counts(BY_POSITION % f", header: false, {rule}")
    assert table == raw.counts(f"train: {{text: a, {rule}}}")
    assert table == {"train": {"rows": 2, "min_length": 1}}


def test_csv_cells_are_as_typed(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'a,b\r\n"",x\r\n"1\r\n2",y\r\n')
    assert [row["a"] for row in RecordDataset(tmp_path / "a.csv")] == ["", "1\r\n2"]


def test_a_stray_tab_names_the_way_past_it(raw):
    lines = [f"a{n}\tb{n}\n" for n in range(30)]
    lines[6] = "a6\tstray\tb6\n"
    raw.write({"a.tsv": "".join(lines)})
    with pytest.raises(ValueError, match="line 7: .*3 cells.*`bad_rows: skip`"):
        raw.rows(BY_POSITION % ", header: false")
    recipe = BY_POSITION % ", header: false, bad_rows: skip"
    assert raw.rows(recipe) == [(f"a{n}", f"b{n}") for n in range(30) if n != 6]
    assert raw.counts(recipe) == {"train": {"rows": 29, "bad_rows": 1}}


@pytest.mark.slow
def test_multi30k_pasted_into_one_table(raw, shared_data):
    de, en = (
        (shared_data / f"multi30k_de-en/train.{language}").read_bytes().splitlines()
        for language in ("de", "en")
    )
    lines = [b"%s\t%s\n" % pair for pair in zip(de, en, strict=True)]
    raw.write({"a.tsv": b"".join(lines)})
    with pytest.raises(ValueError, match="line 7366: .*`bad_rows: skip`"):
        raw.task(BY_POSITION % ", header: false")
    counts = raw.counts(BY_POSITION % ", header: false, bad_rows: skip")
    assert counts == {"train": {"rows": 28_999, "bad_rows": 1}}


def test_where_runs_before_labels_are_checked(raw):
    raw.write({"a.csv": "t,y\na,0\nb,1\nc,-1\nd,2\n"})
    recipe = "train: {records: a.csv, fields: {input0: t, label: y}%s}"
    flags = "--task ext_sentence_prediction --arch roberta --num-classes 3"
    with pytest.raises(ValueError, match="line 4"):
        raw.task(recipe % "", flags)
    rows = raw.task(recipe % ", where: {y: {min: 0}}", flags).dataset("train")
    assert sorted(rows.collater(list(rows))["target"].ravel().tolist()) == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.json", "a.parquet"])
def test_hugging_faces_translation_layout(raw, name):
    row = {"translation": {"de": "Hund", "en": "dog"}}
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist([row]), raw.path / name)
    else:
        with xopen(raw.path / name, "w", threads=0) as file:
            json.dump([row] if name == "a.json" else row, file)
    assert raw.write({}, "Hund dog").rows(NESTED % name) == [("Hund", "dog")]


def test_zstd_may_be_spelled_out(raw):
    with xopen(raw.path / "a.jsonl.zstd", "w", format="zst", threads=0) as file:
        json.dump({"de": "Hund", "en": "dog"}, file)
    rows = raw.write({}, "Hund dog").rows(BY_NAME % ("a.jsonl.zstd", ""))
    assert rows == [("Hund", "dog")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_of_lists_is_refused_with_a_fix_for_the_recipe(raw, name):
    row = {"de": ["Hund", "Tür"], "en": ["dog", "door"]}
    raw.write({"a.jsonl": json.dumps(row)}, "Tür")
    pq.write_table(pa.Table.from_pylist([row]), raw.path / "a.parquet")
    with pytest.raises(ValueError, match="column 'de': it holds a list.*'de.0'") as e:
        raw.rows(BY_NAME % (name, ""))
    assert "Feature" not in str(e.value)
    recipe = f"train: {{records: {name}, fields: {{source: de.1, target: en.1}}}}"
    assert raw.rows(recipe) == [("Tür", "door")]


def test_positions_serve_labels_and_where(raw):
    rows = [
        {"t": [t], "votes": [{"y": y}, {"y": 1 - y}]}
        for t, y in zip("abc", (0, 1, 1), strict=True)
    ]
    raw.write({"a.json": json.dumps(rows)})
    recipe = (
        "train: {records: a.json, fields: {input0: t.0, label: votes.1.y}, "
        "where: {t.0: {not: b}}}"
    )
    flags = "--task ext_sentence_prediction --arch roberta --num-classes 2"
    rows = raw.task(recipe, flags).dataset("train")
    assert rows.collater(list(rows))["target"].ravel().tolist() == [1, 0]


def test_a_memory_without_the_runs_languages_or_without_text(raw):
    unit = '<tuv xml:lang="de-DE">%s</tuv><tuv xml:lang="en-US">%s</tuv>'
    memory = f"<tmx><body><tu>{unit}</tu></body></tmx>"
    raw.write({"a.tmx": memory % ("<seg>Hund</seg>", "<seg>dog</seg>")})
    recipe = "train: {records: a.tmx, pair: deu_Latn-eng_Latn%s}"
    fix = "fields: {source: de-DE, target: en-US}"
    with pytest.raises(ValueError, match=f"no column 'deu_Latn', .*`{fix}`"):
        raw.rows(recipe % "")
    assert raw.rows(recipe % f", {fix}") == [("Hund", "dog")]
    raw.write({"a.tmx": memory % ("Hund", "dog")})
    with pytest.raises(ValueError, match="line 1: no unit has a <seg>"):
        raw.rows("train: {records: a.tmx}")


def test_a_json_array_over_several_lines(raw):
    raw.write({"a.json": '[\n {"q":"x","a":"y"}\n]\n'})
    recipe = "train: {records: a.json, fields: {source: q, target: a}}"
    assert raw.rows(recipe) == [("x", "y")]


def test_a_column_is_found_under_another_spelling(raw):
    raw.write({"a.csv": "DE,En,Z Mean\na,b,0.5\nc,d,-1\n"})
    recipe = BY_NAME % ("a.csv", ", where: {z_mean: {min: 0}}")
    assert raw.rows(recipe) == [("a", "b")]


def test_joined_files_that_each_began_with_a_byte_order_mark(raw):
    raw.write({"a.de": "\ufeffa b\n\ufeffc\n", "a.en": "\ufeffd\r\n\ufeffe f\r\n"})
    assert raw.rows("train: {text: a}") == [("a b", "d"), ("c", "e f")]


@pytest.mark.parametrize("node", ['text: "t*"', 'records: "t*.tsv"'])
def test_brackets_in_the_recipes_folder_are_no_pattern(tmp_path, node):
    for name, word in ("run1", "theirs"), ("run[1]", "ours"):
        table = f"source\ttarget\n{word}\t{word}\n"
        files = {"t.de": word, "t.en": word, "t.tsv": table}
        raw = RawFolder(tmp_path / name).write(files, "theirs")
    assert raw.rows(f"train: {{{node}}}") == [("ours", "ours")]


def test_a_translation_memory_is_read_by_the_nodes_languages(raw):
    variants = {"EN-us": "dog", "de-DE": "Hund", "fr": "chien"}
    unit = "".join(
        f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>'
        for code, text in variants.items()
    )
    raw.write({"a.tmx": f"<tmx><body><tu>{unit}</tu></body></tmx>"})
    assert raw.rows("train: {records: a.tmx}") == [("Hund", "dog")]
    assert raw.rows("train: {records: a.tmx, pair: fr-de}") == [("chien", "Hund")]


def test_arguments_are_typed_as_other_keys_are(tmp_path):
    path = tmp_path / "mix.yaml"
    path.write_text('train: {python: "a:b", args: {lang: no, p: 1e-3, on: true}}')
    arguments = load_recipe(path).splits["train"].args
    assert arguments == {"lang": "no", "p": 0.001, "on": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "node",
    [
        "synthetic: {rows: 10, length: [5, 2000000000]}",
        "text: a, ratio: 10000000",
    ],
)
def test_an_epoch_beyond_memory_is_refused_with_its_size(raw, node, monkeypatch):
    sizes = {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 1 << 21}
    monkeypatch.setattr("os.sysconf", sizes.get)
    raw.write({"a.de": "a\n" * 200, "a.en": "b\n" * 200})
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GB of memory"):
        raw.counts(f"train: {{{node}}}")


def test_too_many_characters_for_sentencepiece_names_our_flag(raw):
    text = "".join(chr(0x4E00 + n) + "\n" * (n % 20 == 0) for n in range(3000))
    raw.write({"a.de": text, "a.en": text})
    raw.arguments("tokenizer: spm.model\ntrain: {text: a}")
    flags = f"--recipe {raw.path}/mix.yaml --dest {raw.path}/out --sentencepiece 2000"
    with pytest.raises(ValueError, match="--character-coverage") as caught:
        vocab.main(f"{flags} --source-lang de --target-lang en".split())
    assert "character_coverage" not in str(caught.value)
