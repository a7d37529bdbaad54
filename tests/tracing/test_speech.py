"""``rows``, ``verify`` and ``exclude`` on clips from tables and from manifests."""

import json
from collections import Counter
from pathlib import Path

import pytest

from fairseq_ext.formats.dictionary import load_dictionary
from support.clips import WORDS, write_table
from support.commands import train
from support.corpora import set_up, write_recipe
from support.labelled_speech import CTC, write_dictionary, write_folder
from support.speech import WAV2VEC, write_speech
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
    assert verified(tmp_path / "second") == (
        0,
        "all is as training read it: 5 files\n"
        "the audio clips that they list were not compared\n",
    )


S2T = """
train:
  corpora:
    features: {task: a}
    table: {records: t/clips.tsv, map: [speed: [0.9, 1.1], noise: t/clips0.wav]}
"""


def test_speech_to_text_is_traced_to_its_clips_and_features(tmp_path):
    write_speech(tmp_path / "a", "speech_to_text", 9)
    write_table(tmp_path / "t", 8)
    write_dictionary(tmp_path / "a/dict.txt", [*WORDS, *(f"w{n}" for n in range(9))])
    line = (
        f"{tmp_path}/a --task ext_speech_to_text --arch s2t_transformer_xs "
        "--encoder-layers 1 --decoder-layers 1 --conv-channels 16 --max-tokens 200 "
        f"--max-epoch 1 --disable-validation --recipe {write_recipe(tmp_path, S2T)}"
    )
    batches = train(line, tmp_path / "model")
    found = traced(tmp_path / "model", f"1-{len(batches)}")
    assert Counter(row["corpus"] for row in found) == {"features": 9, "table": 8}
    for row in found:
        line = Path(row["file"]).read_text().splitlines()[row["line"] - 1]
        assert Path(row["text"]["audio"]).name in line
        assert line.endswith(f"\t{row['text']['text']}")
    (tmp_path / "t/clips1.wav").replace(tmp_path / "t/clips0.wav")
    status, said = verified(tmp_path / "model")
    assert status == 1 and "clips0.wav has changed" in said
