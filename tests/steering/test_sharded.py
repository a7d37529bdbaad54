"""What differs on GPUs, as far as a CPU can show it: sharding, and the size of logs."""

import re
import shutil
from pathlib import Path

import pytest

from support.commands import TRANSFORMER, logged, rows_of, same_weights, train
from support.corpora import iterator, set_up, write_recipe
from support.speech import WAV2VEC, write_speech

pytestmark = pytest.mark.slow

SHARDED = (
    f"--user-dir {Path(__file__).parents[1] / 'support/sharded_on_cpu'} "
    "--ddp-backend fully_sharded"
)
MIX = "train: {corpora: {a: {binarized: a}, b: {binarized: b}, c: {binarized: c}}}"
ADAPTING = MIX.replace("{corpora", "{adapt: {toward: valid, every: 2}, corpora")


def flags(folder, recipe, model=TRANSFORMER):
    return (
        f"{folder / 'a'} --task ext_translation {model} "
        f"--recipe {write_recipe(folder, recipe)} --max-tokens 150 "
        "--disable-validation --log-interval 1"
    )


def test_a_fully_sharded_run_resumes_but_does_not_grow(folder):
    line = f"{flags(folder, MIX)} {SHARDED} --corpus-metrics"
    whole = train(f"{line} --max-update 4", folder / "whole", ranks=2)
    first = train(f"{line} --max-update 2", folder / "parts", ranks=2)
    shutil.copytree(folder / "parts", folder / "grown")
    rest = train(f"{line} --max-update 4", folder / "parts", ranks=2)
    assert "FullyShardedDataParallel(" in (folder / "parts/log").read_text()
    assert rows_of(rest) and first + rest == whole
    assert same_weights(folder / "parts", folder / "whole")

    for path in folder.glob("a/dict.*.txt"):
        path.write_text(path.read_text() + "new 1\n")
    train(f"{line} --max-update 4", folder / "grown", ranks=2, fails=True)
    assert "Run `fairseq-ext adopt`" in (folder / "grown/log").read_text()


@pytest.mark.parametrize(
    "flag",
    [
        "--ddp-backend fully_sharded",
        "--base-layers 1",
        "--model-parallel-size 2",
        "--pipeline-model-parallel",
    ],
)
def test_adapt_is_refused_at_the_start_where_the_model_is_split(folder, flag):
    assert len(iterator(set_up(f"{flags(folder, MIX)} {flag}")))
    task = set_up(f"{flags(folder, ADAPTING)} {flag}")
    with pytest.raises(ValueError, match=f"`adapt` cannot run with {flag.split()[0]}"):
        iterator(task)


def test_adapt_decides_under_zero_sharding_as_without_it(folder):
    found = {}
    for sharding in ("none", "os"):
        line = f"{flags(folder, ADAPTING)} --max-update 5 --zero-sharding {sharding}"
        train(line, folder / sharding, ranks=2)
        stats = logged((folder / sharding / "log").read_text(), "train_inner")[-1]
        found[sharding] = [float(stats[f"weight/{name}"]) for name in "abc"]
    assert found["os"] == pytest.approx(found["none"], abs=1e-3)
    assert found["os"] != pytest.approx([1 / 3, 1 / 9, 5 / 9], abs=0.02)


def test_one_rank_out_of_memory_skips_the_decision_on_all(folder):
    plugin = folder / "short_of_memory"
    plugin.mkdir()
    (plugin / "__init__.py").write_text(OUT_OF_MEMORY)
    line = f"{flags(folder, ADAPTING)} --max-update 5 --user-dir {plugin}"
    train(line, folder / "run", ranks=2)
    log = (folder / "run/log").read_text()
    assert "update 2: adapt ran out of memory on rank 1" in log
    weights = [float(stats["weight/a"]) for stats in logged(log, "train_inner")]
    assert weights[:4] == pytest.approx([1 / 3] * 4, abs=1e-5)
    assert weights[4] != pytest.approx(1 / 3, abs=1e-3)


#: Rank 1 runs out of memory in the first backward pass outside training.
OUT_OF_MEMORY = """
import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion

import support.recorder

forward, failures = CrossEntropyCriterion.forward, ["CUDA out of memory."]


def fail(gradient):
    raise torch.OutOfMemoryError(failures.pop())


def forward_and_fail(self, model, sample):
    result = forward(self, model, sample)
    if failures and not model.training and torch.distributed.get_rank() == 1:
        result[0].register_hook(fail)
    return result


CrossEntropyCriterion.forward = forward_and_fail
"""


def test_the_logs_of_53_corpora_and_32_batches_fit_in_16_kb(tmp_path):
    write_speech(tmp_path / "clips", "audio_pretraining", 2)
    corpora = ", ".join(f"c{number}: {{task: clips}}" for number in range(53))
    recipe = write_recipe(tmp_path, f"train: {{corpora: {{{corpora}}}}}")
    line = (
        f"{tmp_path / 'clips'} --task ext_audio_pretraining --recipe {recipe} "
        f"{WAV2VEC} --corpus-metrics --one-corpus-batches --update-freq 32 "
        "--max-update 1 --disable-validation --no-save --log-interval 1 "
        "--ddp-backend legacy_ddp"
    )
    train(line, tmp_path / "fits", ranks=2)
    [stats] = logged((tmp_path / "fits/log").read_text(), "train_inner")
    shares = [float(value) for key, value in stats.items() if key.startswith("share/")]
    assert (len(shares), sum(share > 0 for share in shares)) == (53, 32)
    assert sum(shares) == pytest.approx(1, abs=1e-3)

    train(f"{line} --all-gather-list-size 1000", tmp_path / "no", ranks=2, fails=True)
    error = r"encoded data size \((\d+)\) exceeds max_size \(1000\)"
    assert int(re.search(error, (tmp_path / "no/log").read_text())[1]) < 8000
