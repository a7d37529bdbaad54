"""Batches of one corpus each."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fairseq_ext as fx
from support.commands import OPTIMIZER, ROBERTA, ROOT, logged, run
from support.corpora import iterator, make_dictionary, origins, set_up

MIX = """
train:
  corpora: {a: {binarized: a}, b: {binarized: b, slice: {stop: 2}}, c: {binarized: c}}
"""


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(1, 3)), max_size=2
    )
)
def test_each_step_has_one_corpus_and_each_row_comes_once_on_any_ranks(task_for, legs):
    rows, state = [], None
    for ranks, freq, updates in [*legs, (3, 2, 1000)]:
        task = task_for(MIX, f"--one-corpus-batches --update-freq {freq}")
        each = [
            iterator(task, max_tokens=50, num_shards=ranks, shard_id=n)
            for n in range(ranks)
        ]
        for own in each if state else ():
            own.load_state_dict(state)
        steps = [own.next_epoch_itr() for own in each]
        for _ in range(updates):
            update = [
                [next(own) for own in steps] for _ in range(freq) if steps[0].has_next()
            ]
            for batches in update:
                assert len({seed for seed, _ in origins(batches)}) == 1
                rows += origins(batches)
            for own in zip(*update, strict=True):  # The trainer needs these first.
                assert sorted(map(bool, own)) == [*map(bool, own)]
        state = each[0].state_dict()
    assert len(rows) == len(set(rows)) == 322


def two_layouts():
    words = [
        {"id": n, "text": torch.ones(1 + n % 5, dtype=torch.long)} for n in range(21)
    ]
    numbers = [{"id": n, "value": n / 2} for n in range(10)]
    corpora = {
        name: fx.CollatingDataset(rows, lambda samples, head=name: {head: len(samples)})
        for name, rows in {"words": words, "numbers": numbers}.items()
    }
    return fx.ConcatDataset(corpora, one_corpus_batches=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [lambda mix: mix, fx.ShuffledDataset, lambda m: fx.ConcatDataset([m])]
)
def test_each_corpus_keeps_its_collater_in_every_reader(folder, wrap):
    mix = wrap(two_layouts())
    fx.testing.check_dataset(mix)
    readers = [
        fx.BatchLoader(mix, batch_size=4, seed=1),
        fx.BatchLoader(mix, max_tokens=9),
    ]
    for name in ("translation", "ext_translation"):
        task = set_up(f"{folder / 'a'} --task {name}")
        readers.append(task.get_batch_iterator(mix, max_sentences=4).next_epoch_itr())
    for reader in readers:
        rows = {"words": 0, "numbers": 0}
        for batch in reader:
            [(head, count)] = [item for item in batch.items() if item[0] != "corpus"]
            assert batch["corpus"].tolist() == [list(rows).index(head)] * count
            rows[head] += count
        assert rows == {"words": 21, "numbers": 10}


def test_drop_last_leaves_out_the_short_batch_of_each_corpus():
    loader = fx.BatchLoader(two_layouts(), batch_size=4, drop_last=True)
    assert [len(batch["corpus"]) for batch in loader] == [4] * 7
    assert len(loader) == 7


def test_a_batch_of_two_corpora_is_refused():
    mix = two_layouts()
    with pytest.raises(ValueError, match="several corpora"):
        mix.collater([mix[0], mix[-1]])


@pytest.mark.slow
def test_the_example_with_two_heads_learns_both_on_two_ranks(tmp_path):
    make_dictionary().save(str(tmp_path / "dict.txt"))
    rng = random.Random(0)
    for split in ("train", "valid"):
        for head in ("classes", "scores"):
            labels = [rng.randrange(2) for _ in range(150)]
            lines = [f"w{n} w{rng.randrange(2, 50)}\t{n}" for n in labels]
            (tmp_path / f"{split}.{head}.tsv").write_text(
                "\n".join(["text\tlabel", *lines])
            )
    output = run(
        f"fairseq-train {tmp_path} --user-dir {ROOT}/scripts/examples/two_heads "
        f"--task two_heads --criterion two_heads {ROBERTA} {OPTIMIZER} --batch-size 8 "
        "--corpus-metrics --find-unused-parameters --max-update 80 --log-interval 20 "
        f"--no-save --num-workers 0 --save-dir {tmp_path} --validate-interval 9",
        ranks=2,
    )
    assert float(logged(output, "train_inner")[0]["share/scores"]) == pytest.approx(
        0.75, abs=0.01
    )
    valid = logged(output)[-1]
    assert float(valid["valid_nll_loss/classes"]) < 0.3
    assert float(valid["valid_nll_loss/scores"]) < 0.2
