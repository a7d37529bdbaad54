"""What users have stored must keep its meaning. Never edit these values to pass."""

import json
from pathlib import Path

import numpy as np

from fairseq_ext.core.permutation import permute
from fairseq_ext.samples.trees import digest
from support.corpora import iterator

RECIPE = """
version: 1
language_tags: [target]
train:
  weight_by: tokens
  corpora:
    inner:
      weight: {1: 2, 2: 1}
      corpora:
        large: {synthetic: {rows: 3000, length: [3, 30]}, ratio: 0.29}
        noisy:
          synthetic: {rows: 90, length: [3, 600], kind: random}
          slice: {stop: 0.9, shuffle: true}
          map: [word_dropout: 0.1, word_shuffle, word_mask: 0.1]
    fresh: {synthetic: {length: [2, 9], kind: reverse}, epoch_size: 50, weight: 1}
"""
STORED = json.loads((Path(__file__).parent / "position_v1.json").read_text())


def test_the_permutation_is_pinned():
    found = [permute(np.arange(3), size, 1).tolist() for size in (10, 10**6, 2**40)]
    assert found == STORED["permutations"]


def test_a_version_1_position_resumes_with_the_same_batches(task_for):
    task = task_for(RECIPE)
    itr = iterator(task, max_tokens=700, epoch=3, num_shards=3, grouped_shuffling=True)
    itr.load_state_dict(STORED["state"])
    assert digest(rows_by_id(itr.next_epoch_itr())) == STORED["rest"]
    assert task.state_dict() == STORED["task"]


def rows_by_id(batches):
    """torch orders a batch's ties as it likes, so they are put in order here."""
    for batch in filter(None, batches):
        order = batch["id"].argsort()
        yield [batch["id"][order], batch["net_input"]["src_tokens"][order]]
        yield [batch["target"][order], batch["corpus"][order]]
