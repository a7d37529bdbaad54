"""Filling the cache file by file, alone and together."""

import errno
import os
import pickle
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from fairseq_ext.cache import file_digests
from fairseq_ext.cli import cache, prepare
from fairseq_ext.formats import streams
from support.commands import OPTIMIZER, PLUGIN, SCRIPTS, TRANSFORMER, free_port, run
from support.corpora import assert_same, batches
from support.raw import RawFolder

pytestmark = pytest.mark.slow

RECIPE = """
train:
  filter: {unique: true, not_in: valid}
  corpora:
    plain: {text: "plain/*"}
    table: {records: "table/*.tsv"}
valid: {text: valid}
"""
# It has an effect on a file, so it needs a key; and it takes long enough to share.
SLOW = """
import os, time

def note(line):
    if line.startswith("first"):
        with open(os.path.join(os.path.dirname(__file__), "built"), "a") as file:
            file.write(f"{os.environ.get('RANK')} {line}\\n")
        if line == os.environ.get("DIE_AT"):
            os._exit(9)
        time.sleep(0.2)
    return line

note.cache_key = "1"
"""
NOTED = 'train: {text: "plain/*", preprocess: ["noting:note"]}'


def shard(number):
    de, en = ([f"first {side}{number}", f"{side} {number} x"] for side in "de")
    table = "".join(f"t {a}\tt {b}\n" for a, b in zip(de, en, strict=True))
    return {
        f"plain/{number:04d}.de": "\n".join([*de, ""]),
        f"plain/{number:04d}.en": "\n".join([*en, ""]),
        f"table/{number:04d}.tsv": f"source\ttarget\n{table}",
    }


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    files = {name: text for n in range(6) for name, text in shard(n).items()}
    (tmp_path / "noting.py").write_text(SLOW)
    return RawFolder(tmp_path).write({**files, "valid.de": "d 0 x", "valid.en": "x"})


def entries(raw, kind="*"):
    found = raw.path.glob(f"cache/v2/{kind}/*/manifest.json")
    return {path.parent for path in found if path.parents[1].name != "digests"}


def prepared(raw, capsys, flags="", recipe=RECIPE):
    assert prepare.main(shlex.split(f"{raw.arguments(recipe)} {flags}")) == 0
    return capsys.readouterr().out


def assert_ready(raw, monkeypatch, recipe=RECIPE):
    """Training builds nothing, and has the batches of a build by one process."""
    before = entries(raw)
    ours = batches(raw.task(recipe), max_tokens=16)
    assert entries(raw) == before
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(raw.path / "alone"))
    assert_same(ours, batches(raw.task(recipe), max_tokens=16), ignore=())


def builders(raw):
    return [
        line.split(" ", 1) for line in (raw.path / "built").read_text().splitlines()
    ]


def test_prepare_does_all_that_training_would(raw, capsys, monkeypatch):
    output = prepared(raw, capsys)
    assert "prepared 20 files; 0 were" in output and "train is ready: 23 rows" in output
    assert "prepared 0 files; 20 were" in prepared(raw, capsys)
    assert_ready(raw, monkeypatch)


@pytest.mark.parametrize("first", [0, 1])
def test_a_job_array_may_count_from_0_or_1(raw, capsys, monkeypatch, first):
    outputs = [prepared(raw, capsys, f"--shard {first + n}/3") for n in range(3)]
    counts = [int(re.search(r"prepared (\d+)", output)[1]) for output in outputs]
    assert sum(counts) == 20 and min(counts) >= 5
    assert ["is ready" in output for output in outputs] == [False, False, True]
    assert_ready(raw, monkeypatch)


@pytest.mark.parametrize("text", ["4/3", "1/0", "-1/3", "2"])
def test_a_shard_that_is_none_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        prepare.main([f"--shard={text}"])
    assert "is no shard" in capsys.readouterr().err


@pytest.mark.parametrize("node", ['text: "plain/*"', 'records: "table/*"'])
def test_a_new_shard_costs_only_itself(raw, monkeypatch, node):
    monkeypatch.setattr(file_digests, "_SETTLED_NANOSECONDS", 0)
    recipe = f"train: {{{node}, filter: {{unique: true}}}}"
    raw.write({}, " ".join(shard(6).values())).task(recipe)
    before, opened = entries(raw, "tokens"), set()
    for module, name in (streams, "_open"), (file_digests, "hash_file"):
        read = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda p, f=read: opened.add(Path(p).stem) or f(p)
        )
    settings = {"mix", "dict.de", "dict.en"}
    assert len(raw.rows(recipe)) == 12 and opened <= settings
    assert len(raw.write(shard(6)).rows(recipe)) == 14
    assert opened - settings == {"0006"}
    assert len(entries(raw, "tokens") - before) == 2


def test_an_earlier_versions_entries_are_never_served_and_can_be_pruned(raw, capsys):
    prepared(raw, capsys)
    (raw.path / "cache/v2").rename(raw.path / "cache/v1")
    (raw.path / "cache/vocab/mine/too").mkdir(parents=True)
    assert "prepared 20 files" in prepared(raw, capsys)
    cache.main([])
    assert "tokens (old)" in capsys.readouterr().out
    cache.main(["--prune", "0"])
    assert not list(raw.path.glob("cache/v*/*/*/manifest.json"))
    assert (raw.path / "cache/vocab/mine/too").is_dir()


def test_a_prepared_cache_serves_spawned_workers_when_read_only(
    raw, capsys, monkeypatch
):
    recipe = "train: {text: big, augment: [upper_case: 0.5], filter: {max_length: 3}}"
    raw.write({f"big.{side}": "a b\na b c d\n" * 200 for side in ("de", "en")}, "A B")
    prepared(raw, capsys, recipe=recipe)

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(FileLock, "acquire", refuse)
    rows = raw.task(recipe).dataset("train")
    sent = pickle.loads(pickle.dumps(rows))
    assert len(sent) == 200 and sent[199]["source"].equal(rows[199]["source"])


def test_two_processes_under_torchrun_each_build_half(raw, monkeypatch):
    launcher = (
        f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-addr "
        f"127.0.0.1 --master-port {free_port()} --no-python {SCRIPTS}/fairseq-ext"
    )
    line = f"{launcher} prepare {raw.arguments(NOTED)}"
    done = subprocess.run(shlex.split(line), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(rank for rank, _ in builders(raw)) == ["0"] * 6 + ["1"] * 6
    assert "train is ready: 12 rows" in done.stdout
    assert_ready(raw, monkeypatch, NOTED)


def test_the_ranks_of_training_share_a_cold_build(raw):
    run(
        f"fairseq-train {raw.arguments(NOTED)} --user-dir {PLUGIN} {TRANSFORMER} "
        f"{OPTIMIZER} --max-tokens 16 --max-update 1 --no-save --disable-validation "
        "--num-workers 0",
        ranks=2,
        cwd=raw.path,
    )
    ranks, lines = zip(*builders(raw), strict=True)
    assert len(lines) == len(set(lines)) == 12
    assert set(ranks) == {"0", "1"}


def test_a_killed_prepare_loses_only_the_file_in_hand(raw):
    line = f"fairseq-ext prepare {raw.arguments(NOTED)}"
    run(line, env={"DIE_AT": "first e3"}, fails=True)
    assert list(raw.path.glob("cache/v2/tokens/*.partial"))
    run(line)
    lines = [text for _, text in builders(raw)]
    assert len(lines) == 13 and lines.count("first e3") == 2
    assert not list(raw.path.glob("cache/v2/tokens/*.partial"))


def test_cache_lists_sources_and_prunes_what_no_run_has_opened(raw, capsys):
    old, used = (f"train: {{text: plain/000{number}}}" for number in (0, 1))
    rows, long_ago = [raw.rows(old), raw.rows(used)], time.time() - 40 * 86_400
    for entry in entries(raw):
        os.utime(entry, (long_ago, long_ago))
    raw.rows(used)
    assert cache.main([]) == 0
    listed = re.findall(r"tokens +[\d.]+k?B .*/(\S+)", capsys.readouterr().out)
    assert sorted(listed) == ["0000.de", "0000.en", "0001.de", "0001.en"]
    cache.main(["--prune", "30"])
    assert "removed 2 entries" in capsys.readouterr().out
    cache.main([])
    assert re.findall(r"/(\d+)\.", capsys.readouterr().out) == ["0001", "0001"]
    assert [raw.rows(old), raw.rows(used)] == rows


def test_augmented_rows_are_prepared_file_by_file(raw, capsys, monkeypatch):
    recipe = RECIPE.replace("train:", "train:\n  augment: [upper_case: 0.5]")
    assert "is ready" not in prepared(raw, capsys, "--shard 0/2", recipe)
    assert "is ready" in prepared(raw, capsys, "--shard 1/2", recipe)
    assert "prepared 0 files; 20 were" in prepared(raw, capsys, recipe=recipe)
    assert "prepared 18 files" in prepared(raw, capsys, "--seed 2", recipe)
    assert_ready(raw, monkeypatch, recipe)
