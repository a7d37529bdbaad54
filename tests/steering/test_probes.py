"""The cosines that a probe gives, and the memory that it takes."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from fairseq.optim.adafactor import Adafactor
from fairseq.optim.composite import CompositeOptimizer
from torch.profiler import profile

from fairseq_ext.epochs.steering import probes
from fairseq_ext.epochs.steering.moments import SecondMoments
from support.trainers import parameters_of, probe, trained, transformer

pytestmark = pytest.mark.slow

HALF = "--fp16 --fp16-no-flatten-grads"


def divisor(state):
    """Return what the optimizer divides a parameter's step by."""
    if "exp_avg_sq_row" in state:
        factors = state["exp_avg_sq_row"], state["exp_avg_sq_col"]
        return 1 / Adafactor._approx_sq_grad(None, *factors)
    if "exp_inf" in state:
        return state["exp_inf"]
    if "momentum_buffer" in state:
        return torch.ones_like(state["momentum_buffer"])
    [key] = {"exp_avg_sq", "sum", "square_avg"} & set(state)
    return state[key].sqrt()


def plain_cosines(trainer, batches):
    """Work the cosines out on whole vectors, in double precision."""
    model, state = trainer.get_model().eval(), trainer.optimizer.optimizer.state
    used = [p for p in model.parameters() if p in state]
    divisors = torch.cat([divisor(state[p]).view(-1) for p in used]).double()

    def vector(own):
        loss = sum(trainer.get_criterion()(model, batch)[0] for batch in own)
        gradients = torch.autograd.grad(loss, used, materialize_grads=True)
        gradient = torch.cat([g.reshape(-1) for g in gradients])
        return gradient / (divisors + 1e-8).sqrt()

    vectors = [vector(own) for own in (batches[:2], batches[2:4], batches[4:5])]
    return [float(torch.cosine_similarity(v, vectors[0], dim=0)) for v in vectors]


@pytest.mark.parametrize(
    "optimizer", ["adam", "adafactor", "adamax", "adagrad", "adadelta", "nag"]
)
def test_a_score_is_the_cosine_under_the_optimizers_scaling(folder, optimizer):
    flags = f"--cpu {transformer(64, 1)} --optimizer {optimizer}"
    trainer, batches = trained(folder / "a", flags)
    found = probe(trainer, batches)
    assert found == pytest.approx(plain_cosines(trainer, batches), abs=1e-4)
    assert found[0] == pytest.approx(1) and max(found[1:]) < 0.9


def test_each_group_of_a_composite_optimizer_has_its_moments():
    torch.manual_seed(0)
    # A convolution's weight, which Adafactor takes for a stack of matrices.
    parameters = [torch.randn(*shape) for shape in [(30, 50, 7), (9,)]]
    groups = [Adafactor(parameters[:1]), torch.optim.Adam(parameters[1:])]
    for parameter, group in zip(parameters, groups, strict=True):
        parameter.grad = torch.randn_like(parameter) * parameter
        group.step()
    composite = CompositeOptimizer(
        {name: SimpleNamespace(optimizer=group) for name, group in enumerate(groups)}
    )
    moments = SecondMoments(SimpleNamespace(optimizer=composite), parameters)
    expected = sum(
        float((parameter**2 / divisor(group.state[parameter])).sum())
        for parameter, group in zip(parameters, groups, strict=True)
    )
    assert moments.products(parameters, parameters)[0] == pytest.approx(expected, 1e-3)


def test_a_probe_in_bf16_agrees_with_one_in_fp32(folder):
    flags = f"--cpu {transformer(64, 1)} --dropout 0"
    found = probe(*trained(folder / "a", flags, updates=20, bf16=True))
    expected = probe(*trained(folder / "a", flags, updates=20))
    assert found != expected and found == pytest.approx(expected, abs=0.03)


def test_a_probe_that_overflows_is_made_again(folder):
    trainer, batches = trained(folder / "a", f"--cpu {transformer(64, 1)} {HALF}")
    expected = probe(trainer, batches)[1:]
    trainer.optimizer.scaler.loss_scale = 2.0**17
    # As in a run, each of these can be read only once.
    target, *members = map(iter, [batches[:2], batches[2:4], batches[4:5]])
    found = probes.agreements(trainer, target, members, 1)
    assert found == pytest.approx(expected, abs=0.01)


def test_a_run_stops_when_three_decisions_in_a_row_fail(folder, caplog):
    trainer, batches = trained(folder / "a", f"--cpu {transformer(64, 1)}")
    no_loss = [
        {**batch, "target": torch.ones_like(batch["target"])} for batch in batches
    ]
    for _ in range(2):
        assert probe(trainer, batches)[0] == pytest.approx(1)
        for _ in range(2):
            assert all(map(math.isnan, probe(trainer, no_loss)))
    assert caplog.text.count("adapt found no finite gradient") == 4
    with pytest.raises(RuntimeError, match="3 decisions in a row that failed"):
        probe(trainer, no_loss)


@pytest.mark.parametrize(("flags", "most"), [("", 9), (HALF, 6)])
def test_a_probe_takes_few_more_bytes_a_parameter_than_an_update_leaves(
    folder, flags, most
):
    trainer, batches = trained(folder / "a", f"--cpu {transformer(256, 1)} {flags}")
    parameters = parameters_of(trainer)
    with profile(profile_memory=True) as recorded:
        # The profiler must see the last update's gradient made, to see it freed.
        held = 0
        for parameter in trainer.get_model().parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
                held += parameter.grad.nbytes
        assert probe(trainer, batches)[0] == pytest.approx(1)
    events = recorded.profiler.kineto_results.events()
    changes = sorted(
        (event.start_ns(), event.nbytes()) for event in events if event.nbytes()
    )
    peak = max(itertools.accumulate(size for _, size in changes))
    print(f"{(peak - held) / parameters:.2f} more bytes a parameter")
    assert held < peak - held <= most * parameters
