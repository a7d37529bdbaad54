"""The log's account of a steered epoch, and the count of its batches."""

import logging
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fairseq_ext as fx
from fairseq_ext.epochs.steering import drawing, probes
from fairseq_ext.planning.plan import Request
from fairseq_ext.planning.planner import Planner
from fairseq_ext.planning.split_batches import steps_needed
from fairseq_ext.resume.cursors import Cursors
from support.corpora import iterator, origins, set_up, write_pairs, write_recipe
from support.speech import write_speech
from support.trainer_loop import Run

BRIEF_STAGES = "schedule_by: updates, temperature: {0: 1, 5: 2, 10: 3}"


@pytest.fixture
def account(caplog):
    """Returns the figures that the last steered epoch logged at its end."""
    caplog.set_level(logging.INFO)

    def last():
        return [r for r in caplog.records if getattr(r, "is_counted", 0)][-1].figures

    return last


def given_by_corpus(batches):
    rows, tokens = Counter(), Counter()
    for batch in filter(None, batches):
        lengths = batch["target"].ne(1).sum(1).tolist()
        for corpus, length in zip(batch["corpus"].tolist(), lengths, strict=True):
            rows[corpus] += 1
            tokens[corpus] += length
    return [(rows[n], tokens[n]) for n in range(max(rows) + 1)]


def logged_by_corpus(figures):
    return [(corpus["rows"], corpus["tokens"]) for corpus in figures.values()]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_log_has_what_a_corpus_beside_a_schedule_gave(
    task_for, folder, account, ranks
):
    write_pairs(folder / "long", 200, 3, lengths=(40, 50))
    recipe = """
    train:
      corpora:
        fixed: {binarized: b, ratio: 1}
        steered:
          schedule_by: updates
          corpora:
            long: {binarized: long, weight: {0: 1, 5: 0}}
            short: {binarized: a, weight: {0: 0, 5: 1}}
    """
    run = Run(task_for, recipe)
    batches = [batch for _ in range(8) for batch in run.update()]
    batches += Run(task_for, recipe, ranks, saved=run.saved()).rest_of_epoch()
    assert logged_by_corpus(account()) == given_by_corpus(batches)
    assert account()["fixed"]["passes"] == account()["fixed"]["rows"] / 40 > 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_unread_rows_of_a_stream_are_counted(task_for, folder, account, ranks):
    (folder / "numbered.py").write_text(
        "import itertools\n"
        "def rows(task, split):\n"
        "    for n in itertools.count():\n"
        "        text = f'w9 w{n // 60} w{n % 60}' + ' w1' * (n % 7)\n"
        "        yield {'source': text, 'target': text}\n"
    )
    recipe = """
    train:
      schedule_by: updates
      corpora:
        live: {python: "numbered:rows", epoch_size: 100, weight: {0: 1, 4: 0, 14: 1}}
        a: {binarized: a, weight: 1}
    """
    run = Run(task_for, recipe)
    batches = run.update() + run.update()
    batches += Run(task_for, recipe, ranks, saved=run.saved()).rest_of_epoch()
    unread = set(range(100)) - {row for seed, row in origins(batches) if seed == 9}
    assert len(unread) > 10
    assert account()["live"]["drops"] == {
        "rest of the window": {
            "rows": len(unread),
            "tokens": sum(4 + row % 7 for row in unread),
        }
    }


def test_rounds_too_short_for_one_corpus_batches_are_refused(
    task_for, monkeypatch, account, caplog
):
    monkeypatch.setattr(probes, "agreements", lambda *given: [0.0] * len(given[2]))
    nodes = (f"c{n}: {{binarized: c, slice: {{stop: 50}}}}" for n in range(12))
    adapt = "adapt: {toward: valid, every: 10}"
    recipe = f"train: {{{adapt}, corpora: {{{', '.join(nodes)}}}}}"
    options = {"flags": "--one-corpus-batches", "max_tokens": 1000}
    with pytest.raises(ValueError, match="`every` of 10 is too small.* 12 corpora"):
        Run(task_for, recipe, **options)
    batches = Run(task_for, recipe.replace("10", "120"), **options).rest_of_epoch()
    assert logged_by_corpus(account()) == given_by_corpus(batches)
    assert [corpus["rows"] for corpus in account().values()] == [50] * 12
    assert "small batches" not in caplog.text
    recipe = recipe.replace("adapt: {toward: valid, every: 10}", BRIEF_STAGES)
    batches = Run(task_for, recipe, **options).rest_of_epoch()
    assert sum(c["rows"] for c in account().values()) == len(origins(batches)) < 300
    assert "short rounds make small batches" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["", "schedule_by: updates, "])
def test_clips_drawn_twice_in_a_batch_keep_their_corpus(tmp_path, keys):
    """The speech collater sorts its rows, and in a round a clip keeps one id."""
    for name, clips in ("many", 40), ("few", 4):
        write_speech(tmp_path / name, "speech_to_text", clips)
    manifest = tmp_path / "few/train.tsv"
    manifest.write_text(manifest.read_text().replace("\tw1 ", "\tw20 "))
    weight = "{0: 1, 999: 2}" if keys else "1"
    corpora = f"many: {{task: many, weight: 1}}, few: {{task: few, weight: {weight}}}"
    recipe = write_recipe(tmp_path, f"train: {{{keys}corpora: {{{corpora}}}}}")
    task = set_up(
        f"{tmp_path / 'many'} --task ext_speech_to_text --recipe {recipe} "
        "--arch s2t_transformer_s --corpus-metrics"
    )
    [batch] = iterator(
        task, max_tokens=2000, required_batch_size_multiple=1
    ).next_epoch_itr()
    is_few = batch["target"][:, 0] == task.target_dictionary.index("w20")
    assert torch.equal(batch["corpus"], is_few.long())
    assert is_few.sum() == 22


def test_a_name_stays_text_and_one_row_is_singular(task_for, folder, caplog):
    caplog.set_level(logging.INFO)
    write_pairs(folder / "one", 2, 3)
    recipe = """
    train:
      schedule_by: updates
      corpora:
        "x\\ny\\e[31m": {binarized: one, slice: {stop: 1}, weight: {0: 1, 9: %d}}
    """
    run = Run(task_for, recipe % 2)
    run.rest_of_epoch()
    Run(task_for, recipe % 3, saved=run.saved())
    text = "\n".join(caplog.messages)
    assert "as handed out: 1 batch\n" in text
    assert "`weight` of x\\ny\\x1b[31m" in text
    for never in ("\x1b", "x\ny", "1 rows", "1 batches"):
        assert never not in text


class Lengths(fx.DatasetView):
    def __init__(self, rows, seed):
        self.table = np.random.default_rng(seed).integers(1, 40, rows)

    def __len__(self):
        return len(self.table)

    def fetch(self, indices, _):
        return [torch.ones(length) for length in self.table[indices]]

    def lengths(self, indices, _):
        return {"tokens": self.table[indices]}


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(1, 300), st.integers(0, 700)), min_size=1, max_size=3
    ),
    st.builds(
        Request,
        max_tokens=st.sampled_from([None, 32, 300]),
        max_rows=st.sampled_from([3, 1000]),
        skips_long_rows=st.just(True),
        row_multiple=st.sampled_from([1, 8]),
        width_multiple=st.sampled_from([1, 8]),
        one_corpus=st.booleans(),
    ),
    st.integers(1, 3),
)
def test_a_count_of_lengths_gives_the_plans_number_of_batches(
    monkeypatch, corpora, request_, ranks
):
    monkeypatch.setattr(drawing, "BLOCK_ROWS", 16)  # So that these count as large.
    members = [Lengths(rows, seed) for seed, (rows, _) in enumerate(corpora)]
    weights = [{0: 1, 5: 2}] * len(members)
    planner = Planner(
        fx.MixedDataset(members, weights, schedule_by="updates"), Request()
    )
    cursors = Cursors(planner.mix)
    cursors.positions = cursors.sizes // 3
    cursors.owed[0] = np.zeros(20, np.int64)
    draws = drawing.Drawing(planner.mix, planner.view, request_, 1, cursors)
    quotas = [quota for _, quota in corpora]
    plan = draws.plan(quotas, 7)
    expected = len(plan)
    if request_.one_corpus:
        expected = steps_needed(plan.owners, ranks).sum() * ranks
    assert draws.count_batches(quotas, 7, ranks) == expected


def test_no_plan_is_larger_than_a_round(task_for, monkeypatch):
    sizes, plan_of = [], drawing.plan_of
    monkeypatch.setattr(
        drawing,
        "plan_of",
        lambda v, rows, *r: sizes.append(len(rows)) or plan_of(v, rows, *r),
    )
    steps = ", ".join(f"{update}: {1 + update % 2}" for update in range(0, 90, 3))
    recipe = f"""
    train:
      schedule_by: updates
      corpora:
        a: {{binarized: a, weight: 1}}
        c: {{binarized: c, weight: {{{steps}}}}}
    """
    run = Run(task_for, recipe)
    assert run.iterators[0].first_batch
    assert len(origins(run.rest_of_epoch() + run.update())) > 200
    assert max(sizes) < 40
