"""``columns``, and the tests ``top`` and ``bottom`` of ``where``."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext import RecordDataset
from fairseq_ext.cli import prepare, vocab
from support.corpora import iterator, make_dictionary, origin, sentences, write_recipe

WORDS = make_dictionary()
LINES = [WORDS.string(row) for row in sentences(10, 0)]
GAINS = [3.5, None, -1.25, 9, 0, 7, None, 2, 8.5, None]
TOP_HALF = [0, 3, 5, 8]


def tsv(*columns, header="gain"):
    rows = zip(*columns, strict=True)
    cells = (["" if cell is None else str(cell) for cell in row] for row in rows)
    return "".join(f"{line}\n" for line in [header, *map("\t".join, cells)])


def jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


@pytest.fixture
def kept(folder, task_for):
    """Returns the lines that a node keeps."""
    for language in ("de", "en"):
        (folder / f"crawl.{language}").write_text("\n".join(LINES) + "\n")
    (folder / "s.tsv").write_text(tsv(GAINS))

    def lines(node):
        rows = task_for(f"train: {{{node}}}", "-s de -t en").load_dataset("train")
        return [origin(sample["source"])[1] for sample in rows]

    return lines


@pytest.mark.parametrize(
    ("test", "lines"),
    [
        ("{top: 0.5}", TOP_HALF),
        ("{bottom: 0.5}", [2, 4, 7]),
        ("{top: 1}", [0, 2, 3, 4, 5, 7, 8]),
        ("{top: 0.5, max: 8}", [0, 5]),
        ("{top: 0.7, bottom: 0.7}", [0, 7]),
        ("[{top: 0.1}, {bottom: 0.2}]", [2, 3]),
        ("{not: {top: 0.5}}", [1, 2, 4, 6, 7, 9]),
        ("{min: 7}", [3, 5, 8]),
        ("null", [1, 6, 9]),
    ],
)
def test_where_chooses_lines_by_their_columns(kept, test, lines):
    assert kept(f"text: crawl, columns: s.tsv, where: {{gain: {test}}}") == lines


TWO = tsv(range(10), GAINS, header="loss\tgain")
FORMS = {
    "one.tsv": tsv(GAINS),
    "pandas.tsv": tsv(['""' if gain is None else gain for gain in GAINS]),
    "pandas.csv": tsv(['""' if gain is None else gain for gain in GAINS]),
    "quoted.tsv": tsv(
        [gain if gain is None else f'"{gain}"' for gain in GAINS], header='"gain"'
    ),
    "blank_rows.tsv": tsv(GAINS, GAINS, header="loss\tgain"),
    "trimmed.tsv": tsv(GAINS, GAINS, header="loss\tgain").replace("\n\t", "\n"),
    "extra_lines.tsv": tsv(GAINS, GAINS, header="loss\tgain") + "\n\n",
    "excel.csv": "\ufeff" + TWO.translate({9: ";", 10: "\r\n", 46: ","}),
    "absent.tsv": tsv(["n/a" if gain is None else gain for gain in GAINS]),
    "s.jsonl": jsonl({} if gain is None else {"gain": gain} for gain in GAINS),
}


@pytest.mark.parametrize("name", [*FORMS, "s.parquet"])
def test_a_row_with_no_value_keeps_its_line(kept, folder, name):
    if name in FORMS:
        (folder / name).write_bytes(FORMS[name].encode())
    else:
        pyarrow.parquet.write_table(pa.table({"gain": GAINS}), folder / name)
    node = f"text: crawl, columns: {name}, where: {{gain: {{top: 0.5}}}}"
    assert kept(node) == TOP_HALF


def test_a_list_of_numbers_needs_no_header(kept, folder):
    (folder / "laser.txt").write_text(tsv(GAINS).removeprefix("gain\n"))
    columns = "{file: laser.txt, format: tsv, header: false}"
    node = f"text: crawl, columns: {columns}, where: {{0: {{top: 0.5}}}}"
    assert kept(node) == TOP_HALF


@pytest.mark.parametrize(
    "gains", [GAINS[:9], [*GAINS, 1], [*GAINS, None], [None, *GAINS]]
)
@pytest.mark.parametrize(
    "use", ["where: {gain: {top: 0.5}}", "slice: {stop: 0.5, by: gain}"]
)
def test_a_table_of_another_length_is_an_error_with_both_counts(
    kept, folder, gains, use
):
    (folder / "s.tsv").write_text(tsv(gains))
    with pytest.raises(ValueError, match=f"s.tsv has {len(gains)} rows.* has 10 lines"):
        kept(f"text: crawl, columns: s.tsv, {use}")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("where: {gain: {top: 0.5}}", "line 1: `where` goes with `records`, or with"),
        ("columns: s.tsv, where: {gain: {top: 50}}", "0.5 for half. It cannot be 50"),
        ("columns: s.tsv, where: {gian: {top: 0.5}}", "no column 'gian', only 'gain'"),
        ("columns: bad.tsv, where: {gain: {top: 0.5}}", "line 3, .*'high' is not a"),
    ],
)
def test_mistakes_are_named(kept, folder, node, message):
    (folder / "bad.tsv").write_text(tsv([1, "high", *range(8)]))
    with pytest.raises(ValueError, match=message):
        kept(f"text: crawl, {node}")


def test_where_comes_after_the_slice_and_is_counted(kept, task_for):
    node = "text: crawl, columns: s.tsv, where: {gain: {top: 0.5}}"
    assert kept(f"{node}, slice: {{start: 1, stop: 6}}") == [3, 5]
    part = "slice: {start: 3, shuffle: true}"
    sliced = kept(f"text: crawl, {part}")
    assert kept(f"{node}, {part}") == [line for line in sliced if line in TOP_HALF]
    rows = task_for(f"train: {{{node}}}", "-s de -t en").load_dataset("train")
    assert [drop[:2] for drop in rows.drops(1)] == [("where", 6)]


def test_a_binarized_corpus_and_a_stock_folder_take_columns(kept, folder):
    (folder / "b.tsv").write_text(tsv(range(40)))
    for kind in ("binarized", "task"):
        node = f"{kind}: b, columns: b.tsv, where: {{gain: {{top: 0.1}}}}"
        assert kept(node) == [36, 37, 38, 39]


def test_each_direction_has_its_own_columns(kept, folder):
    (folder / "de-en.tsv").write_text(tsv(GAINS, header="de"))
    (folder / "en-de.tsv").write_text(tsv(range(10), header="en"))
    node = 'text: crawl, pairs: [de-en, en-de], columns: "{pair}.tsv"'
    lines = kept(f'{node}, where: {{"{{source}}": {{top: 0.5}}}}')
    assert lines == [*TOP_HALF, 5, 6, 7, 8, 9]


def test_a_slice_by_a_column_divides_as_a_tables_own_does(kept, folder):
    sites = [f"сайт{line % 5}" for line in range(10)]
    (folder / "s.tsv").write_text(tsv(sites, header="site"))
    (folder / "t.tsv").write_text(
        tsv(LINES, LINES, sites, header="source\ttarget\tsite")
    )
    part = "slice: {stop: 0.5, by: site}"
    lines = kept(f"text: crawl, columns: s.tsv, {part}")
    assert lines == kept(f"records: t.tsv, {part}") and 0 < len(lines) < 10


@pytest.mark.parametrize("ending", ["jsonl", "tsv"])
def test_a_tables_dropped_and_bad_rows_have_their_lines(kept, folder, ending):
    lines = [WORDS.string(row) for row in sentences(40, 0)]
    rows = [{"source": s, "target": s, "own": n % 3} for n, s in enumerate(lines)]
    texts = jsonl(rows).splitlines(keepends=True)
    header, broken = "", "{broken\n"
    if ending == "tsv":
        texts = ["\t".join(map(str, row.values())) + "\n" for row in rows]
        header, broken = "source\ttarget\town\n", "too few cells\n"
    texts[4] = texts[19] = texts[31] = broken
    (folder / f"part1.{ending}").write_text(header + "".join(texts[:20]))
    (folder / f"part2.{ending}").write_text(header + "".join(texts[20:]))
    (folder / "s.tsv").write_text(tsv(range(40)))
    node = f"records: part*.{ending}, bad_rows: skip, columns: s.tsv"
    lines = kept(f"{node}, where: {{own: {{not: 0}}, gain: {{top: 0.25}}}}")
    assert lines == [32, 34, 35, 37, 38]
    # 14 rows have 0, 10 have 1, and 13 have 2. Of equal values, the first are highest.
    assert kept(f"{node}, where: {{own: {{top: 0.1}}}}") == [2, 5, 8, 11]


@given(
    st.lists(
        st.lists(st.none() | st.integers(-3, 3), min_size=1), min_size=1, max_size=3
    ),
    st.integers(1, 99),
)
def test_top_and_bottom_divide_the_values_of_all_files(
    tmp_path_factory, files, percent
):
    folder, values = tmp_path_factory.mktemp("ranks"), []
    for number, own in enumerate(files):
        ids = range(len(values), len(values) + len(own))
        (folder / f"{number}.tsv").write_text(tsv(ids, own, header="id\tscore"))
        values += own

    def chosen(test):
        table = RecordDataset(folder / "*.tsv", {"id": "id"}, where={"score": test})
        return [int(row["id"]) for row in table]

    known = [row for row, value in enumerate(values) if value is not None]
    rising = sorted(known, key=lambda row: (values[row], -row))
    cut = len(known) * percent // 100
    assert chosen({"bottom": percent / 100}) == sorted(rising[:cut])
    assert chosen({"top": (100 - percent) / 100}) == sorted(rising[cut:])


def test_vocab_and_prepare_heed_columns_and_ranks(folder, capsys):
    for part in (1, 2):
        words = [f"{letter}{part}" for letter in "ab"]
        table = tsv(words, words, [part, part + 0.5], header="source\ttarget\tscore")
        (folder / f"t{part}.tsv").write_text(table)
    (folder / "s.tsv").write_text(tsv([1, 1, 0, 1]))
    where = "{score: {top: 0.75}, gain: 1}"
    recipe = write_recipe(
        folder, f"train: {{records: t*.tsv, columns: s.tsv, where: {where}}}"
    )
    flags = f"--recipe {recipe} -s de -t en"
    vocab.main(f"{flags} --dest {folder}/v".split())
    assert (folder / "v/dict.de.txt").read_text().startswith("b1 1\nb2 1\n<mask>")
    for shard in ("1/2", "2/2"):
        prepare.main(f"{folder}/v {flags} --shard {shard}".split())
    assert "train is ready: 2 rows" in capsys.readouterr().out


def test_a_resume_notices_scores_that_keep_as_many_other_rows(kept, folder, task_for):
    recipe = "train: {text: crawl, columns: s.tsv, where: {gain: {top: 0.5}}}"
    before = iterator(task_for(recipe, "-s de -t en"), max_tokens=15)
    next(before.next_epoch_itr())
    (folder / "s.tsv").write_text(tsv(GAINS[::-1]))
    after = iterator(task_for(recipe, "-s de -t en"), max_tokens=15)
    with pytest.raises(ValueError, match="the data of train"):
        after.load_state_dict(before.state_dict())
