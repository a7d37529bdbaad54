"""``rows``, ``verify`` and ``exclude`` on clips from tables and from manifests."""

import json
from collections import Counter
from pathlib import Path

import pytest

from fairseq_ext.formats.dictionary import load_dictionary
from support.clips import write_table
from support.commands import train
from support.corpora import set_up, write_recipe
from support.labelled_speech import CTC, write_dictionary, write_folder
from support.speech import WAV2VEC
from support.tracing import spelled, traced, verified

pytestmark = pytest.mark.slow

MIX = """
train:
  filter: {}
  corpora:
    manifest: {task: a}
    table:
      records: t/clips.tsv
      map: [speed: [0.9, 1.1]]
"""


def check_lines(found):
    """Each row's line is the one that names its clip."""
    for row in found:
        line = Path(row["file"]).read_text().splitlines()[row["line"] - 1]
        assert Path(row["text"]["audio"]).name == line.split("\t")[0]


def test_pretraining_and_fine_tuning_are_traced_to_their_clips(tmp_path):
    write_folder(tmp_path / "a", 12, letters="abc")
    write_table(tmp_path / "t", 8)
    write_dictionary(tmp_path / "a" / "dict.ltr.txt", "|abc")
    common = f"{tmp_path}/a --max-epoch 1 --disable-validation"
    line = f"{common} --task ext_audio_pretraining {WAV2VEC} --min-sample-size 2500"
    batches = train(line, tmp_path / "first")
    found = traced(tmp_path / "first", f"1-{len(batches)}")
    assert len(found) == sum(len(batch["rows"]) for batch in batches) < 12
    check_lines(found)

    line = f"{common} --task ext_audio_finetuning {CTC} --max-tokens 24000"
    line += f" --recipe {write_recipe(tmp_path, MIX)}"
    start = f"--w2v-path {tmp_path}/first/checkpoint_last.pt"
    batches = train(f"{line} {start}", tmp_path / "second")
    found = traced(tmp_path / "second", f"1-{len(batches)}")
    check_lines(found)
    letters = load_dictionary(tmp_path / "a" / "dict.ltr.txt")
    assert Counter((r["update"], r["text"]["label"]) for r in found) == Counter(
        (batch["update"], spelled(letters, row["target"]))
        for batch in batches
        for row in batch["rows"]
    )

    bad = [next(r for r in found if r["corpus"] == c) for c in ("manifest", "table")]
    (tmp_path / "bad.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in bad))
    write_recipe(tmp_path, MIX.replace("filter: {}", "filter: {exclude: bad.jsonl}"))
    assert len(set_up(line).load_dataset("train")) == len(found) - 2
    assert verified(tmp_path / "second") == (0, "all is as training read it: 5 files\n")
