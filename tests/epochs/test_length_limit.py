"""The length limit belongs to an iterator, and the shares hold under it."""

from collections import Counter

import pytest

from support.corpora import assert_same, batches, iterator, origins, write_pairs

MIX = """
train:
  %s
  corpora:
    a: {binarized: a, weight: %s}
    long: {binarized: long, weight: 1}
"""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("key", "weight"),
    [("epoch_size: 200", 1), ("", 1), ("schedule_by: updates", "{0: 1, 5: 2}")],
)
def test_validating_on_the_training_split_changes_no_batch(
    folder, task_for, key, weight, workers
):
    write_pairs(folder / "long", 80, 3, lengths=(4, 60))
    expected = batches(task_for(MIX % (key, weight)))
    task, found = task_for(MIX % (key, weight)), []
    sizes = {n: len(c) for n, c in task.load_dataset("train").corpora.items()}
    for step, batch in enumerate(iterator(task, num_workers=workers).next_epoch_itr()):
        found.append(batch)
        if step % 3 == 2:
            valid = iterator(task, max_tokens=30, max_positions=(1024, 1024))
            scored = list(valid.next_epoch_itr(shuffle=False, set_dataset_epoch=False))
            assert 0 < max(own["target"].numel() for own in scored) <= 30
    assert_same(found, expected, ignore=())
    assert sizes == {n: len(c) for n, c in task.dataset("train").corpora.items()}


LENGTHENING = """
import torch

def grow(sample, rng):
    extra = torch.full((40 * (rng.random() < 0.15),), 5)
    words, end = sample["target"][:-1], sample["target"][-1:]
    return {**sample, "target": torch.cat([words, extra, end])}
"""
GROWN = """
train:
  corpora:
    a: {binarized: a, weight: 1}
    c:
      binarized: c
      weight: 1
      map: [python: {function: "lengthening:grow", lengths: measure, seed: 1}%s]
"""


def test_lengths_that_cross_the_limit_need_a_bound(folder, task_for):
    (folder / "lengthening.py").write_text(LENGTHENING)
    with pytest.raises(ValueError, match="corpus 'c' would miss its share.*a bound"):
        iterator(task_for(GROWN % ""), max_tokens=40)
    for maps, budget in (", truncate: 40", 40), ("", 60):
        task = task_for(GROWN % maps)
        for epoch in 1, 2, 3:
            found = origins(batches(task, max_tokens=budget, epoch=epoch))
            assert Counter(seed for seed, _ in found) == {0: 160, 2: 160}
