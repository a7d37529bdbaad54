"""Errors name their cause and their place, in text that is safe to print."""

import json
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch

from fairseq_ext import BatchLoader, Feature, MappedDataset, RecordDataset, TextDataset
from fairseq_ext.cli.launcher.main import main
from fairseq_ext.core import files
from fairseq_ext.core.errors import errors_from, explained, printable
from fairseq_ext.core.parallel import ordered_map
from support.raw import RawFolder

ODD, SPELLED = "a\x1b[31m\nb", r"a\x1b[31m\nb"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a.xlsx", "a spreadsheet.*CSV"),
        ("a.zip", "an archive. Unpack"),
        ("a.tar.gz", "an archive. Unpack"),
        ("a.XML", "XML.*format: tmx"),
        ("a.po", "gettext.*TMX"),
        ("a.txt", "does not tell its format.*`text`"),
    ],
)
def test_a_file_that_is_no_table_is_named_for_what_it_is(tmp_path, name, advice):
    (tmp_path / name).write_text("some content")
    with pytest.raises(ValueError, match=advice):
        RecordDataset(tmp_path / name)


@pytest.mark.parametrize(
    ("item", "key", "is_chat"),
    [
        ({"from": "human", "value": "Hi"}, "value", True),
        ({"role": "assistant", "content": "Hi"}, "content", True),
        ({"id": 7, "by": "Ann", "said": "Good morning"}, "said", False),
    ],
)
def test_a_list_in_a_text_field_points_to_the_text(tmp_path, item, key, is_chat):
    (tmp_path / "a.jsonl").write_text(json.dumps({"turns": [item]}))
    with pytest.raises(ValueError, match=f"as in 'turns.0.{key}'") as caught:
        RecordDataset(tmp_path / "a.jsonl", {"text": Feature("turns", str)})
    assert ("fields: {messages: turns}" in str(caught.value)) == is_chat


class CodedError(OSError):
    def __init__(self, code):
        self.code = code

    def __str__(self):
        return f"fault {self.code:d}"


@pytest.mark.parametrize(
    "error",
    [
        CodedError(3),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        json.JSONDecodeError("no value", "", 0),
        FileNotFoundError(2, "gone", "a"),
        KeyError("de"),
        StopIteration("early"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_of_any_class_keeps_its_cause_and_gains_its_place(error):
    found = explained(error, "row 7")
    assert "row 7" in str(found) and str(error) in str(found)
    for kind in OSError, ValueError, KeyError:
        assert isinstance(found, kind) == isinstance(error, kind)
    assert not isinstance(found, StopIteration)


def test_soundfiles_error_keeps_its_cause_and_its_row(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    (tmp_path / "a.wav").write_text("no sound")
    rows = MappedDataset([0], lambda _: soundfile.read(tmp_path / "a.wav"))
    with pytest.raises(RuntimeError, match="row 0.*a.wav.*not recognised"):
        list(BatchLoader(rows, batch_size=1))


def test_only_characters_that_spell_no_word_are_escaped():
    assert (
        printable(f"{ODD}\u202e می\u200cروم 狗") == f"{SPELLED}\\u202e می\u200cروم 狗"
    )
    with pytest.raises(ValueError) as caught, errors_from(ODD):
        raise ValueError(ODD)
    assert str(caught.value) == f"{SPELLED}: {SPELLED}"


@pytest.mark.parametrize("content", [None, b"a\n\xff\n"])
@pytest.mark.parametrize("read", [lambda path, _: RecordDataset(path), TextDataset])
def test_a_files_name_is_escaped_in_errors(tmp_path, read, content):
    (tmp_path / "dict").write_text("a 1\n")
    if content:
        (tmp_path / f"{ODD}.csv").write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        read(tmp_path / f"{ODD}.csv", tmp_path / "dict")
    assert SPELLED in str(caught.value) and str(caught.value).isprintable()


def test_a_files_name_is_escaped_in_the_log(tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / f"{ODD}.csv").write_text("title\na,b\n1\n" + "1,2\n" * 20)
    RecordDataset(tmp_path / f"{ODD}.csv", {"a": "a"}, bad_rows="skip")
    assert [SPELLED in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize("node", ["{text: %s}", "{}", "{text: a, %s: 1}"])
def test_a_command_prints_no_name_raw(tmp_path, capsys, node):
    name, raw = json.dumps(ODD), RawFolder(tmp_path).write({})
    line = raw.arguments(f"train: {{corpora: {{{name}: {node.replace('%s', name)}}}}}")
    assert main(["prepare", *line.split()]) == 1
    error = capsys.readouterr().err.rstrip("\n")
    assert SPELLED in error and error.isprintable()


def test_the_limit_on_memory_maps_is_named_before_it_is_met(tmp_path):
    if files._map_limit() > 100_000:
        pytest.skip("this machine's limit takes too long to reach")
    (tmp_path / "a").write_text("a")
    held = []
    with pytest.raises(OSError, match="fewer files.*vm.max_map_count"):
        while True:
            held.append(files.map_file(tmp_path / "a"))
    assert np.ones(1 << 24).sum() == 1 << 24  # There is still room to allocate.
    held.clear()
    assert files.map_file(tmp_path / "a").tobytes() == b"a"


def test_a_killed_worker_is_named_as_the_cause():
    rows = MappedDataset(range(500), lambda n: torch.full((3,), n))
    before = set(multiprocessing.active_children())
    batches = iter(BatchLoader(rows, batch_size=1, num_workers=1))
    next(batches)
    [worker] = set(multiprocessing.active_children()) - before
    time.sleep(0.3)  # It sends a batch, whose tensor must then be fetched from it.
    # Without torch's handler, the death is met only on fetching, as on a thread.
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        worker.kill()
        with pytest.raises(RuntimeError, match="killed by signal 9.*memory"):
            list(batches)
    finally:
        signal.signal(signal.SIGCHLD, handler)


def test_a_killed_tokenising_process_is_named_as_the_cause():
    def die(_):
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(OSError, match="was killed.*memory"):
        list(ordered_map(die, range(4), holds_gil=True, workers=2))
