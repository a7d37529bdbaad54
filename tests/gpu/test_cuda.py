"""What only a GPU can show. Run with ``-s`` to see the memory of a probe."""

import gc
import math
import shutil

import pytest
import torch

import fairseq_ext as fx
from support.commands import (
    OPTIMIZER,
    RECORDER,
    TRANSFORMER,
    checkpoint,
    free_port,
    logged,
    run,
)
from support.corpora import pair_dataset, write_recipe
from support.trainers import parameters_of, probe, trained, transformer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("gpu"),
    pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU"),
]

MIX = """
train: {corpora: {a: {binarized: a}, b: {binarized: b}, c: {binarized: c}}}
valid: {corpora: {a: {binarized: a}, b: {binarized: b}}}
"""
ADAPTING = MIX.replace("train: {", "train: {adapt: {toward: valid/b, every: 4}, ")
PRECISIONS = ["", "--fp16", "--amp", "--memory-efficient-fp16"]


@pytest.fixture(autouse=True)
def no_earlier_trainer():
    gc.collect()  # Or its memory could be freed in the middle of a measurement.


def train_on_gpu(folder, recipe, name, flags):
    """Train with two workers, and return the log and the batches that were trained."""
    record = folder / f"{name}{len(list(folder.glob(f'{name}*.jsonl')))}"
    log = run(
        f"fairseq-train {folder / 'a'} --user-dir {RECORDER} --task ext_translation "
        f"--recipe {write_recipe(folder, recipe)} --save-dir {folder / name} "
        f"{TRANSFORMER} {OPTIMIZER.replace('--cpu', '')} --max-tokens 150 "
        "--num-workers 2 --distributed-world-size 1 --fp16-init-scale 4 "
        f"--corpus-metrics --log-interval 1 {flags}",
        env={"RECORD": str(record)},
    )
    assert "CUDA enviroments" in log  # As fairseq spells it.
    batches = folder / f"{record.name}.0.jsonl"
    return log, batches.read_text().splitlines() if batches.exists() else []


def weights_in(log):
    stats = logged(log, "train_inner")[-1]
    return [float(stats[f"weight/{name}"]) for name in "abc"]


@pytest.mark.parametrize("precision", ["", "--fp16", "--amp"])
def test_adapt_steers_and_a_resumed_run_gets_the_same_batches(folder, precision):
    def until(update, name):
        flags = f"{precision} --max-update {update}"
        return train_on_gpu(folder, ADAPTING, name, flags)

    # Atomic additions may change a later decision, so the run is copied in mid-round.
    _, first = until(5, "whole")
    shutil.copytree(folder / "whole", folder / "copy")
    log, rest = until(8, "whole")
    _, one = until(6, "copy")
    _, two = until(8, "copy")
    assert len(first) == 5 and len(rest) == 3 and one + two == rest
    assert "no finite gradient" not in log
    assert weights_in(log) != pytest.approx([1 / 3, 1 / 9, 5 / 9], abs=0.02)
    valid = logged(log)[-1]
    parts = (
        float(valid[f"valid_share/{name}"]) * float(valid[f"valid_nll_loss/{name}"])
        for name in "ab"
    )
    assert sum(parts) == pytest.approx(float(valid["valid_loss"]), abs=0.02)


def test_a_resumed_run_in_fp16_gets_the_batches_of_an_unbroken_one(folder):
    flags = "--fp16 --update-freq 2 --max-update"
    _, whole = train_on_gpu(folder, MIX, "whole", f"{flags} 25")
    _, first = train_on_gpu(folder, MIX, "parts", f"{flags} 7")
    _, rest = train_on_gpu(folder, MIX, "parts", f"{flags} 25")
    assert first + rest == whole
    assert checkpoint(folder / "parts")["extra_state"]["train_iterator"]["epoch"] > 1


def test_a_fully_sharded_run_resumes_on_one_rank(folder):
    pytest.importorskip("fairscale")
    # On one rank fairseq makes no process group, and fairscale no longer has the
    # stand-in that fairseq would import.
    plugin = folder / "one_rank_group"
    plugin.mkdir()
    (plugin / "__init__.py").write_text(
        "import torch\nimport support.recorder\n"
        "torch.distributed.init_process_group("
        f"'nccl', 'tcp://127.0.0.1:{free_port()}', rank=0, world_size=1)\n"
    )
    flags = f"--user-dir {plugin} --ddp-backend fully_sharded --fp16 --max-update"
    log, whole = train_on_gpu(folder, MIX, "whole", f"{flags} 6")
    _, first = train_on_gpu(folder, MIX, "parts", f"{flags} 3")
    _, rest = train_on_gpu(folder, MIX, "parts", f"{flags} 6")
    assert "FullyShardedDataParallel(" in log
    assert rest and first + rest == whole


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_feed_the_gpu_through_pinned_memory(start_method):
    torch.zeros(1, device="cuda")  # So that the workers start after CUDA has.
    mix = fx.ConcatDataset({"a": pair_dataset(300), "b": pair_dataset(100, 1)})
    settings = {"max_tokens": 200, "seed": 1}
    loader = fx.BatchLoader(
        mix, device="cuda", num_workers=2, start_method=start_method, **settings
    )
    batches = list(loader)  # All at once, so that a buffer reused too early shows.
    for ours, plain in zip(batches, fx.BatchLoader(mix, **settings), strict=True):
        assert ours["target"].is_cuda
        assert torch.equal(ours["target"].cpu(), plain["target"])
        assert torch.equal(ours["corpus"].cpu(), plain["corpus"])


def test_probes_agree_in_every_precision(folder):
    def cosines(precision="", **options):
        flags = f"{transformer(64, 1)} --dropout 0 {precision}"
        return probe(*trained(folder / "a", flags, updates=20, **options))

    found = {precision: cosines(precision) for precision in PRECISIONS}
    found["bf16"] = cosines(bf16=True)
    print(found)
    for precision in found:
        assert found[precision] == pytest.approx(found[""], abs=0.03), precision


@pytest.mark.parametrize("precision", ["--fp16", "--amp"])
def test_a_probe_that_overflows_is_made_again(folder, precision):
    trainer, batches = trained(folder / "a", f"{transformer(64, 1)} {precision}")
    expected, scaler = probe(trainer, batches), trainer.optimizer.scaler
    if precision == "--amp":
        scaler.update(new_scale=2.0**17)
    else:
        scaler.loss_scale = 2.0**17
    assert probe(trainer, batches) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "flags", ["--optimizer adafactor", "--arch lstm --encoder-embed-dim 64"]
)
def test_a_probe_leaves_the_generator_alone(folder, flags):
    model = "" if "--arch" in flags else transformer(64, 1)
    trainer, batches = trained(folder / "a", f"{model} {flags}")
    before = torch.cuda.get_rng_state()
    found = probe(trainer, batches)
    assert found[0] == pytest.approx(1) and max(found[1:]) < 0.9
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize(("precision", "most"), [("", 9), ("--fp16", 6), ("--amp", 9)])
def test_a_probe_takes_few_bytes_a_parameter(folder, precision, most):
    trainer, batches = trained(folder / "a", f"{transformer(1024, 6)} {precision}")
    parameters, after_update = parameters_of(trainer), torch.cuda.memory_allocated()
    trainer.zero_grad()
    without_gradient = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert probe(trainer, batches)[0] == pytest.approx(1, abs=1e-3)
    peak = torch.cuda.max_memory_allocated()
    print(
        f"{precision or 'fp32'}, {parameters:,} parameters: a probe takes "
        f"{(peak - without_gradient) / parameters:.2f} bytes a parameter, or "
        f"{(peak - after_update) / parameters:.2f} above the end of an update"
    )
    assert peak - after_update <= most * parameters


def test_a_probe_that_runs_out_of_memory_is_skipped(folder, caplog):
    trainer, batches = trained(folder / "a", transformer(1024, 6))
    parameters = parameters_of(trainer)
    trainer.zero_grad()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    # Room for one gradient but not for two, once the allocator's spare blocks are used.
    room = max(before + 6 * parameters, torch.cuda.memory_reserved())
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(room / total)
    try:
        assert all(map(math.isnan, probe(trainer, batches)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "adapt ran out of memory on rank 0" in caplog.text
    assert torch.cuda.memory_allocated() - before < 0.1 * parameters
    trainer.train_step(batches[:1])
    assert trainer.get_num_updates() == 3
    assert probe(trainer, batches)[0] == pytest.approx(1)
