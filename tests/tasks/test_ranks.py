"""Several ranks with fairseq's defaults: its own spawn, and each way of averaging."""

import pytest
import torch

from support.commands import (
    OPTIMIZER,
    PLUGIN,
    TRANSFORMER,
    checkpoint,
    logged,
    rows_of,
    run,
    train,
)
from support.corpora import origin, write_recipe

pytestmark = pytest.mark.slow


@pytest.fixture
def command(folder):
    recipe = write_recipe(
        folder, "train: {corpora: {a: {binarized: a}, b: {binarized: b, ratio: 2}}}"
    )
    return (
        f"{folder / 'a'} --task ext_translation --recipe {recipe} {TRANSFORMER} "
        "--dropout 0 --log-interval 1"
    )


def test_fairseqs_own_spawn_trains_validates_and_resumes(folder, command):
    flags = f"{command} --max-tokens 100 --update-freq 2 --distributed-world-size 2"
    first = train(f"{flags} --max-update 3 --num-workers 1", folder / "model")
    rest = train(f"{flags} --max-epoch 1", folder / "model")
    assert {batch["rank"] for batch in first} == {0, 1}
    rows = [origin(row["target"]) for row in rows_of(first + rest)]
    assert (len(rows), len(set(rows))) == (200, 160)
    settings = checkpoint(folder / "model")["cfg"].distributed_training
    assert settings.ddp_backend == "pytorch_ddp"
    assert "valid_loss" in (folder / "model/log").read_text()


def norms(folder):
    return [
        float(s["gnorm"]) for s in logged((folder / "log").read_text(), "train_inner")
    ]


@pytest.mark.parametrize("backend", ["pytorch_ddp", "c10d", "legacy_ddp", "no_c10d"])
def test_two_ranks_make_the_updates_that_one_does(folder, command, backend):
    # 200 rows are 7 batches: in the last update, one rank has one and the other two.
    flags = f"{command} --batch-size 32 --max-epoch 1"
    train(f"{flags} --update-freq 4", folder / "one")
    flags += f" --update-freq 2 --ddp-backend {backend}"
    train(f"{flags} --max-update 1", folder / "two", ranks=2)
    found = norms(folder / "two")
    train(flags, folder / "two", ranks=2)
    assert found + norms(folder / "two") == pytest.approx(
        norms(folder / "one"), abs=2e-3
    )
    one, two = (logged((folder / n / "log").read_text())[-1] for n in ("one", "two"))
    assert float(two["valid_loss"]) == pytest.approx(float(one["valid_loss"]), abs=0.01)


@pytest.mark.parametrize(("ranks", "freq"), [(1, 4), (2, 4)])
def test_a_skipped_remainder_resumed_otherwise_ends_on_an_ordinary_update(
    folder, command, ranks, freq
):
    flags = f"{command} --batch-size 16 --skip-remainder-batch --lr 0 --stop-min-lr -1"
    train(f"{flags} --max-update 3", folder / "model")
    usual = max(norms(folder / "model"))
    rest = train(
        f"{flags} --max-epoch 1 --update-freq {freq}", folder / "model", ranks=ranks
    )
    assert [batch["update"] for batch in rest].count(rest[-1]["update"]) == 1
    assert usual / 2 < norms(folder / "model")[-1] < usual * 2


def test_checkpoints_keep_the_optimizer_state_that_unpatched_fairseq_expects(folder):
    line = f"fairseq-train {folder / 'a'} {TRANSFORMER} {OPTIMIZER} --max-tokens 200"
    line += f" --num-workers 0 --save-dir {folder}"
    run(f"{line} --max-update 2 --user-dir {PLUGIN} --task ext_translation", ranks=2)
    state = torch.load(folder / "checkpoint_last.pt", weights_only=False)
    parameters = [n for n in state["model"] if n.endswith(("weight", "bias"))]
    [group] = state["last_optimizer_state"]["param_groups"]
    assert len(group["params"]) == len(parameters)
    assert "@ 2 updates" in run(f"{line} --max-update 4", ranks=2)
