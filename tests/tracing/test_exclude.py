"""The filter ``exclude`` drops the rows that ``rows --json`` has listed."""

import gzip
import json
from collections import Counter

import pytest

from fairseq_ext.cli import rows
from support.corpora import iterator
from support.tracing import printed, traced

CORPORA = """
train:
  filter: {FILTER}
  corpora:
    binarized: {binarized: b, slice: {stop: 30, shuffle: true}}
    stock: {task: b, split: valid}
    shards: {text: "part*", filter: {max_length: 5}}
    table:
      records: table.csv
      pairs: [de-en, en-de]
      fields: {source: "{source}", target: "{target}"}
      where: {keep: 1}
    made: {synthetic: {rows: 20, length: 4}}
"""


@pytest.fixture(autouse=True)
def files(folder):
    for part in range(2):
        lines = "".join(f"w{part} w{n}{' w9' * (n % 4)}\n" for n in range(20))
        (folder / f"part{part}.de").write_text(lines)
        (folder / f"part{part}.en.gz").write_bytes(gzip.compress(lines.encode()))
    cells = "".join(f'"w{n}\nw3",w{n},{n % 2}\n' for n in range(30))
    (folder / "table.csv").write_text(f"de,en,keep\n{cells}")


def epoch_rows(launch, folder, recipe):
    run = launch(recipe)
    run.train(len(run.iterator))
    found = traced(folder / "model", f"1-{run.updates}")
    return run, found


def counted(found):
    return Counter((r["corpus"], r["file"], r["line"], r.get("row")) for r in found)


def write_listed(folder, *listed):
    (folder / "bad.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in listed))


def test_exactly_the_listed_rows_go_and_are_counted(launch, folder):
    _, before = epoch_rows(launch, folder, CORPORA.replace("FILTER", ""))
    bad = before[::3]
    assert len({row["corpus"] for row in bad}) == 6
    write_listed(folder, *bad, bad[0])
    run, after = epoch_rows(
        launch, folder, CORPORA.replace("FILTER", "exclude: bad.jsonl")
    )
    assert counted(after) == counted(before) - counted(bad)
    figures = run.iterator.planner.figures(run.iterator.plan, [])
    dropped = {name: own["drops"]["exclude"]["rows"] for name, own in figures.items()}
    assert dropped == Counter(row["corpus"] for row in bad)
    for row in (row for row in after if row["corpus"].startswith("table")):
        number = (row["line"] - 2) // 2  # Each record takes two lines.
        assert row["text"]["source"].split()[0] == f"w{number}"


def test_a_join_loses_all_its_lines_and_no_other_join_takes_them(launch, folder):
    recipe = "train: {filter: {FILTER}, corpora: {t: {text: part0, map: [join: 0.5]}}}"

    def lines(found):
        return {place["line"] for r in found for place in (r, *r.get("others", []))}

    _, before = epoch_rows(launch, folder, recipe.replace("FILTER", ""))
    join = next(row for row in before if "others" in row)
    write_listed(folder, join)
    _, after = epoch_rows(
        launch, folder, recipe.replace("FILTER", "exclude: bad.jsonl")
    )
    assert lines(after) == lines(before) - lines([join])


def test_a_copy_does_not_take_an_excluded_rows_place(task_for, folder):
    for language in ("de", "en"):
        (folder / f"twice.{language}").write_text("w1\nw2\nw1\n")
    write_listed(folder, {"file": "twice.de", "line": 1.0, "others": None})
    task = task_for("train: {text: twice, filter: {unique: true, exclude: bad.jsonl}}")
    assert [row["source"].tolist() for row in task.load_dataset("train")] == [[6, 2]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_what_a_windows_shell_saves_is_read(launch, task_for, folder, encoding):
    launch("train: {text: part0}").train(1)
    _, output = printed(rows, folder / "model", "--update", 1, "--json")
    (folder / "bad.jsonl").write_text(f"{output}\n", encoding, newline="\r\n")
    (folder / "none").touch()
    # The corpus has another name now, so the files and lines alone decide.
    task = task_for(
        "train: {corpora: {t: {text: part0, filter: {exclude: [none, bad.jsonl]}}}}"
    )
    assert len(task.load_dataset("train")) == 20 - len(output.splitlines())


def test_other_lines_of_the_same_number_are_noticed_in_mid_epoch(task_for, folder):
    recipe = "train: {text: part0, filter: {exclude: bad.jsonl}}"
    write_listed(folder, {"file": "part0.de", "line": 1})
    first = iterator(task_for(recipe), max_tokens=20)
    next(first.next_epoch_itr())
    write_listed(folder, {"file": "part0.de", "line": 5})
    with pytest.raises(ValueError, match="the data of train"):
        iterator(task_for(recipe), max_tokens=20).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("17", "line 2: `exclude` takes lines as"),
        ("update 1, rank 0", "line 2: `exclude` takes lines as"),
        ('{"file": "part0.de"}', "line 2: `exclude` takes lines as"),
        ('{"file": "part0.de", "line": 0}', "counts from 1"),
        ('{"file": "part0.de", "line": "3"}', "counts from 1"),
        ('{"file": "prat0.de", "line": 3}', "line 2: its row cannot be found"),
        (
            '{"corpus": "t", "file": "/old/part0.de", "line": 3}',
            "If the data has moved",
        ),
        ('{"corpus": "s", "file": null, "row": 3}', "other rows in each epoch"),
    ],
)
def test_a_line_that_cannot_be_followed_is_an_error(task_for, folder, line, message):
    (folder / "bad.jsonl").write_text(f"\n{line}\n")
    task = task_for(
        "train: {filter: {exclude: bad.jsonl}, corpora: "
        "{t: {text: part0}, s: {synthetic: {length: 4}, epoch_size: 5}}}"
    )
    with pytest.raises(ValueError, match=message):
        task.load_dataset("train")
