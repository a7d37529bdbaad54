"""The mixin is thin, and its parts work without it."""

from collections import Counter

import pytest
import torch
from fairseq.tasks.translation import TranslationTask

from fairseq_ext.compat.task_hooks import CARD_KEY
from fairseq_ext.tasks.checkpoint.card import Card
from fairseq_ext.tasks.metrics import Metrics
from fairseq_ext.tasks.splits import Splits
from fairseq_ext.tasks.text.translation_schema import TranslationSchema
from support.corpora import batches, config, origin, write_recipe

MIX = "train: {corpora: {b: {binarized: b, ratio: 2}}}"


def stock_task(folder):
    recipe = write_recipe(folder, MIX)
    cfg = config(f"{folder / 'a'} --task ext_translation --recipe {recipe}")
    return TranslationTask.setup_task(cfg.task)


def test_ext_translation_has_at_most_20_members_of_ours(task_for):
    task = task_for(MIX, "--corpus-metrics")
    assert batches(task)
    assert task.state_dict()
    ours = [name for name in dir(task) if name.lstrip("_").startswith("ext_")]
    assert "ext_splits" in vars(task)
    assert len(ours) <= 20, ours


def test_the_splits_load_a_recipe_for_a_task_that_has_no_mixin(folder):
    schema = TranslationSchema(stock_task(folder))
    rows = Splits(schema, Card(schema)).load("train")
    found = Counter(origin(row["source"]) for row in rows)
    assert found == {(1, row): 2 for row in range(40)}


def test_the_metrics_zero_the_counts_of_a_dummy_batch_and_keep_the_generator(folder):
    schema = TranslationSchema(stock_task(folder))
    metrics, before = Metrics(Splits(schema, Card(schema))), torch.get_rng_state()

    def step():
        return torch.rand(()), 7, {"ntokens": 7}

    _, size, log = metrics.train_step(step, {}, None, is_dummy=True)
    assert (size, log) == (0, {"ntokens": 0})
    assert torch.equal(torch.get_rng_state(), before)
    assert metrics.train_step(step, {}, None, is_dummy=False)[1:] == (7, {"ntokens": 7})


def test_a_card_refuses_a_dictionary_in_another_order(folder):
    card = Card(TranslationSchema(stock_task(folder)))
    checkpoint = {"task_state": card.own_entry()}
    card.write(checkpoint, {})
    assert set(checkpoint["task_state"][CARD_KEY]["dictionaries"]) == {
        "source",
        "target",
    }
    other = stock_task(folder)
    Card(TranslationSchema(other)).load(checkpoint["task_state"])
    other.tgt_dict.symbols[4:6] = "w1", "w0"
    with pytest.raises(ValueError, match="dict.en.txt, line 1: .* with 'w0' here"):
        Card(TranslationSchema(other)).load(checkpoint["task_state"])
