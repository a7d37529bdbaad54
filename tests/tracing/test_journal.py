"""What ``rows`` and ``verify`` make of a journal, and of files that have changed."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from fairseq_ext import BatchLoader, open_recipe
from fairseq_ext.cli import rows
from support.commands import ROOT
from support.corpora import make_dictionary, origin
from support.tracing import printed, spelled, traced, verified

MIX = "train: {corpora: {a: {binarized: a, ratio: 0.5}, b: {binarized: b}}}"
WORDS = make_dictionary()


def targets(folder, update):
    return sorted(row["text"]["target"] for row in traced(folder / "model", update))


def texts(turn):
    return sorted(spelled(WORDS, row) for row in turn)


def write_text(folder, name, lines):
    for language in ("de", "en"):
        (folder / f"{name}.{language}").write_text("".join(f"{t}\n" for t in lines))


def test_a_run_has_the_same_batches_with_a_journal_and_without(launch, folder):
    with_one = launch(MIX).train(30)
    without = launch(MIX, save_dir="other")
    without.task.ext_iterators.tracing._turns.journal = None
    assert without.train(30) == with_one
    assert not (folder / "other" / "fairseq-ext.journal").read_bytes()


def test_a_resume_replaces_what_followed_its_checkpoint(launch, folder):
    first = launch(MIX)
    turns, early = first.train(3), first.saved()
    turns, late = turns + first.train(6), first.saved()
    other = launch(MIX, "--update-freq 2", saved=early).train(2)
    assert [targets(folder, n) for n in range(1, 6)] == [*map(texts, turns[:3] + other)]
    with pytest.raises(
        ValueError, match="no update 6. Its first is 1, and its last is 5"
    ):
        traced(folder / "model", 6)
    # The first run's later checkpoint brings its own past back.
    turns += launch(MIX, saved=late).train(2)
    assert [targets(folder, n) for n in range(1, 12)] == [*map(texts, turns)]


def test_a_checkpoint_without_a_journal_resumes_and_is_traced_from_there(
    launch, folder
):
    first = launch(MIX)
    first.train(4)
    saved, later = {**first.saved(), "extra_state": {}}, first.train(3)
    shutil.rmtree(folder / "model")
    assert launch(MIX, saved=saved).train(3) == later
    assert targets(folder, 7) == texts(later[-1])
    with pytest.raises(ValueError, match="no update 4. Its first is 5"):
        traced(folder / "model", "4-5")
    assert "from update 5 on" in verified(folder / "model")[1]


def test_a_journal_that_is_cut_anywhere_gives_right_rows_or_none(launch, folder):
    run = launch(MIX)
    turns, saved = run.train(30, overflows=[20]), run.saved()
    del turns[20]
    file = folder / "model" / "fairseq-ext.journal"
    whole, lasts = file.read_bytes(), set()
    for size in (*range(len(whole) - 330, len(whole), 22), len(whole)):
        file.write_bytes(whole[:size])
        try:
            last = rows.read_run(file)[-1].updates[-1]
        except ValueError as error:
            assert "holds no update" in str(error)
            continue
        lasts.add(last)
        if last != 21:  # That may be the turn that overflowed, as after a kill in it.
            assert targets(folder, last) == texts(turns[last - 1])
    assert len(lasts) > 2
    file.write_bytes(whole[:-15])
    later = launch(MIX, saved=saved).train(1)
    assert targets(folder, 30) == texts(later[0])


def test_the_journal_has_no_text_and_about_a_byte_for_each_update(launch, folder):
    write_text(folder, "t", [f"w{n % 50} w7 w8" for n in range(9000)])
    run, file = launch("train: {text: t}"), folder / "model" / "fairseq-ext.journal"
    run.train(1)
    size = file.stat().st_size
    run.train(300)
    assert file.stat().st_size == size + 300
    assert "w7 w8" not in file.read_text()


@pytest.mark.parametrize(
    "name", ["t.en", "b/train.de-en.de.bin", "a/dict.en.txt", "x.py"]
)
def test_a_changed_file_is_named_and_no_row_is_printed(launch, folder, name, capsys):
    write_text(folder, "t", [f"w{n % 50} w7" for n in range(30_000)])
    (folder / "x.py").write_text("def same(line):\n    return line\n")
    recipe = "train: {corpora: {t: {text: t, preprocess: 'x:same'}, b: {binarized: b}}}"
    launch(recipe).train(2)
    file, model = folder / name, folder / "model"
    before, status = file.read_bytes(), file.stat()
    file.touch()
    (folder / "mix.yaml").unlink()
    (folder / "b" / "valid.de-en.de.bin").write_bytes(b"")
    assert verified(model)[0] == 0
    assert traced(model, 2)
    # One byte in the middle, with the size and the time as they were.
    middle = len(before) // 2
    file.write_bytes(
        before[:middle] + bytes([before[middle] ^ 1]) + before[middle + 1 :]
    )
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert verified(model) == (1, f"{file} has changed since update 2\n")
    capsys.readouterr()
    with pytest.raises(ValueError, match=f"{file} has changed"):
        rows.main([str(model), "--update", "1"])
    assert not capsys.readouterr().out
    file.unlink()
    assert verified(model) == (1, f"{file} is missing since update 2\n")
    file.write_bytes(before)
    assert verified(model)[0] == 0


def test_data_that_grew_between_launches_is_traced_since_it_grew(launch, folder):
    write_text(folder, "t", ["w1 w2"] * 10)
    first = launch("train: {text: t}")
    first.train(len(first.iterator))
    write_text(folder, "t", ["w1 w2"] * 10 + ["w3"])
    later = launch("train: {text: t}", saved=first.saved()).train(1)
    assert targets(folder, first.updates + 1) == texts(later[0])
    with pytest.raises(ValueError, match=r"t\.de has changed since update \d"):
        traced(folder / "model", 1)


def test_a_path_that_leads_back_out_of_a_link_is_followed(launch, folder):
    (folder / "b" / "deep").mkdir()
    (folder / "link").symlink_to(folder / "b" / "deep")
    write_text(folder, "b/t", ["w1 w2"])
    launch("train: {text: link/../t}").train(1)
    assert traced(folder / "model", 1)[0]["file"] == str(folder / "b" / "t.de")
    write_text(folder, "b/t", ["w2 w1"])
    assert verified(folder / "model")[0] == 1


STREAM = """\
import itertools, os
def rows(task, split):
    open(os.path.join(os.path.dirname(__file__), "ran"), "w").close()
    word = os.environ.get("WORD", "w1")
    return ({"source": f"w{n % 9}", "target": word} for n in itertools.count())
"""


def test_a_stream_has_numbers_for_lines_and_must_give_its_rows_again(
    launch, folder, monkeypatch
):
    (folder / "made.py").write_text(STREAM)
    launch("train: {python: 'made:rows', epoch_size: 8}").train(2)
    found = traced(folder / "model", 2)
    assert {(r["file"], r["line"]) for r in found} == {(None, None)}
    assert {r["row"]: r["text"]["source"] for r in found} == {
        n + 1: f"w{n % 9}" for n in range(8, 16)
    }
    assert (
        "of a source that names no file"
        in printed(rows, folder / "model", "--update", 1)[1]
    )
    monkeypatch.setenv("WORD", "w2")
    with pytest.raises(ValueError, match="epoch 2 has other rows now"):
        traced(folder / "model", 2)


@pytest.mark.parametrize("how", ["copied", "edited"])
def test_only_a_journal_that_training_wrote_here_runs_code(
    launch, folder, how, monkeypatch
):
    (folder / "made.py").write_text(STREAM)
    launch("train: {python: 'made:rows', epoch_size: 8}").train(1)
    model = folder / "model"
    if how == "copied":
        model = shutil.copytree(model, folder / "copy")
    else:
        file = model / "fairseq-ext.journal"
        file.write_text(file.read_text().replace("epoch_size: 8", "epoch_size:  8"))
    (folder / "ran").unlink()
    with pytest.raises(ValueError, match="would run made:rows"):
        traced(model, 1)
    assert verified(model)[0] == 0
    assert not (folder / "ran").exists()
    monkeypatch.setenv("FAIRSEQ_EXT_TRUST_CHECKPOINT", "1")
    assert len(traced(model, 1)) == 8


def test_a_second_run_in_the_folder_stops_unless_it_saves_nothing(
    launch, folder, caplog
):
    (folder / "model").mkdir()
    hold = (
        "import fcntl, sys; file = open(sys.argv[1], 'a'); "
        "fcntl.lockf(file, fcntl.LOCK_EX); print(); input()"
    )
    file, pipe = folder / "model" / "fairseq-ext.journal", subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-uc", hold, file], stdin=pipe, stdout=pipe
    ) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="another run.*another --save-dir"):
            launch(MIX)
        launch(MIX, "--no-save").train(2)
        other.communicate(b"\n")
    assert "keeps no journal" in caplog.text
    assert not file.read_bytes()


def test_any_script_is_shown_and_control_characters_are_spelled_out(launch, folder):
    words = ["кошка", "猫", "بِسْمِ", "\x1b[2J", "a\u202eb"]
    for language in ("de", "en"):
        with open(folder / "a" / f"dict.{language}.txt", "a") as file:
            file.writelines(f"{word} 1\n" for word in words)
    write_text(folder, "данные \x1b", [" ".join(words) + " nowhere"])
    launch('train: {text: "данные \\e"}').train(1)
    for flags in [], ["--json"]:
        _, output = printed(rows, folder / "model", "--update", 1, *flags)
        assert "кошка 猫 بِسْمِ" in output
        assert not {"\x1b", "\u202e"} & set(output)
    assert json.loads(output) == {
        "update": 1,
        "rank": 0,
        "corpus": "train",
        "file": str(folder / "данные \x1b.de"),
        "line": 1,
        "text": dict.fromkeys(["source", "target"], " ".join(words) + " <unk>"),
    }


@pytest.mark.parametrize(
    ("path", "updates", "message"),
    [
        ("model", "0", "count from 1"),
        ("model", "3-2", "cannot read '3-2'"),
        ("model", "1,,2", "cannot read ''"),
        ("model", "1-99999999999", "at most 1,000,000"),
        ("a", "1", "fairseq-ext.journal does not exist"),
        ("mix.yaml", "1", "is no journal"),
    ],
)
def test_bad_arguments_are_explained(launch, folder, path, updates, message):
    launch(MIX).train(1)
    with pytest.raises((ValueError, OSError), match=message):
        traced(folder / path, updates)


def test_batch_loader_has_other_batches_than_training_and_rows_has_its_own(
    launch, folder
):
    """So the manual sends whoever looks for an update's rows to ``rows``."""
    run = launch(MIX)
    turns = run.train(len(run.iterator))
    dataset = open_recipe(folder / "mix.yaml", data=folder / "a")
    loaded = [
        sorted(map(origin, batch["target"].tolist()))
        for batch in BatchLoader(dataset, max_tokens=100, seed=1)
    ]
    assert loaded != [sorted(map(origin, turn)) for turn in turns]
    assert [targets(folder, n + 1) for n in range(len(turns))] == [*map(texts, turns)]
    assert "fairseq-ext rows" in (ROOT / "docs" / "pytorch.md").read_text()
