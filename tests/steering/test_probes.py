"""The cosines that a probe gives, and the memory that it takes."""

import itertools

import pytest
import torch
from torch.profiler import profile

from support.trainers import parameters_of, probe, trained, transformer

pytestmark = pytest.mark.slow

HALF = "--fp16 --fp16-no-flatten-grads"


def plain_cosines(trainer, batches):
    """Work the cosines out on whole vectors, in double precision."""
    model, state = trainer.get_model().eval(), trainer.optimizer.optimizer.state
    used = [p for p in model.parameters() if p in state]
    moments = torch.cat([state[p]["exp_avg_sq"].view(-1) for p in used]).double()

    def vector(own):
        loss = sum(trainer.get_criterion()(model, batch)[0] for batch in own)
        gradient = torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss, used)])
        return gradient / (moments.sqrt() + 1e-8).sqrt()

    vectors = [vector(own) for own in (batches[:2], batches[2:4], batches[4:5])]
    return [float(torch.cosine_similarity(v, vectors[0], dim=0)) for v in vectors]


def test_a_score_is_the_cosine_under_adams_scaling(folder):
    trainer, batches = trained(folder / "a", f"--cpu {transformer(64, 1)}")
    found = probe(trainer, batches)
    assert found == pytest.approx(plain_cosines(trainer, batches), abs=1e-4)
    assert found[0] == pytest.approx(1) and max(found[1:]) < 0.9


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
