"""Any composition gives what plain lists would. TREES sets how many are tried."""

import os
import pickle
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, example, given, note, settings
from hypothesis import strategies as st

import fairseq_ext as fx
from fairseq_ext.corpus.uses import Uses
from model.plain import UnfitError
from model.trees import (
    MASK,
    WORDS,
    Grower,
    JoiningGrower,
    NoisyGrower,
    augmented,
    sample_of,
    unjoined,
)


def grown(seed, folder, kind=Grower):
    rng = random.Random(seed)
    while True:
        grower = kind(rng, folder)
        try:
            dataset, model = grower.tree(rng.choice([2, 3, 4, 4]))
            model.at(3)
        except UnfitError:
            continue
        finally:
            note(" ".join(grower.steps))
        if isinstance(dataset, fx.DatasetView):
            return dataset, model


def spelled(source, target):
    return tuple(source), tuple(target[:-1])


def contents(samples):
    return [(s["source"].tolist(), s["target"].tolist()) for s in samples]


def by_length(samples):
    """A user's collator: it reorders the rows, and passes on whatever ids they have."""
    samples = sorted(samples, key=lambda sample: -len(sample["source"]))
    ids = torch.tensor([sample["id"] for sample in samples])
    return {"id": ids, "net_input": {}, "rows": contents(samples)}


def check_rows(dataset, rows):
    samples = list(dataset)
    assert [spelled(*pair) for pair in contents(samples)] == [
        spelled(*row[:2]) for row in rows
    ]
    for index, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        assert sample.get("id") in (None, index, row.own_id)
    backwards = np.arange(len(rows))[::-1]
    assert contents(dataset.__getitems__(backwards))[::-1] == contents(samples)
    if rows:
        assert dataset.sizes.tolist() == [[*map(len, row[:2])] for row in rows]
    return samples


def check_corpora(dataset, rows, samples, epoch):
    names = dataset.corpus_names
    ready = dataset.collate(fx.TranslationCollator(WORDS))
    loader = fx.BatchLoader(ready, max_tokens=40, seed=1)
    loader.set_epoch(epoch)
    seen = []
    for batch in loader:
        assert batch["net_input"]["src_tokens"].numel() <= 40
        corpora = batch["corpus"].tolist() if rows[0].corpus else None
        for at, index in enumerate(batch["id"].tolist()):
            source = batch["net_input"]["src_tokens"][at]
            assert tuple(source[source != 1].tolist()) == rows[index].source
            assert corpora is None or names[corpora[at]] == rows[index].corpus
            seen.append(index)
    assert sorted(seen) == list(range(len(rows)))
    if rows and rows[0].corpus and all(s.get("id") is not None for s in samples):
        own = dataset.collate(by_length)
        own.set_epoch(epoch)
        expected = [row.corpus for row in sorted(rows, key=lambda r: -len(r.source))]
        for fetched in (
            own.__getitems__(range(len(rows))),
            [own[i] for i in range(len(rows))],
        ):
            assert [names[n] for n in own.collater(fetched)["corpus"]] == expected


#: The place of each kind of row that is read from a file.
PLACES = {
    1: "line {line} of {folder}/1s",
    2: "{folder}/2s, line {line}",
    4: "{folder}/table.jsonl, line {line}",
    5: "{folder}/numbers, line {line}",
    11: "{folder}/raw.source, line {line}",
}


def check_places(dataset, rows, epoch, folder):
    """Each row knows its file and line. A join has those of its first row."""
    places = dataset.places(np.arange(len(rows)), Uses(epoch))
    firsts = places.counts.cumsum() - places.counts
    for index, row in enumerate(rows):
        kind, low, high = (token - 4 for token in row.source[:3])
        if kind in PLACES and not row.is_hidden:
            place = PLACES[kind].format(folder=folder, line=60 * high + low + 1)
            assert f" {place} " in f" {dataset.locate(index, epoch)} "
            file, line = places.files[firsts[index]], places.lines[firsts[index]]
            assert file.removesuffix(".bin") in place
            assert line == 60 * high + low + 1


def check_drops(dataset, lost, epoch):
    found = Counter()
    for corpus, drop in dataset.corpus_drops(epoch):
        found[dataset.corpus_names[corpus]] += drop.rows
    assert found == Counter(row.corpus or "data" for row in lost)
    tokens = sum(drop.tokens for drop in dataset.drops(epoch))
    assert tokens == sum(len(row.target) for row in lost)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


@settings(max_examples=int(os.environ.get("TREES", 100)), phases=[Phase.generate])
@given(seed=st.integers(0, 1 << 32))
@example(seed=1_541_978_857)  # A map to bare tensors, over a mix that lends a collator.
@example(seed=6291)  # A shuffle of a mix with a map, in another mix.
def test_a_random_tree_gives_what_plain_lists_would(folder, seed):
    dataset, model = grown(seed, folder)
    assert dataset.corpus_names == (list(model.names) or ["data"])
    assert dataset.stages == list(model.stages)
    for epoch in (1, 2, 3):
        dataset.set_epoch(epoch)
        rows = model.at(epoch)
        samples = check_rows(dataset, rows)
        check_corpora(dataset, rows, samples, epoch)
        check_places(dataset, rows, epoch, folder)
        if (lost := model.drops(epoch)) is not None:
            check_drops(dataset, lost, epoch)
        assert contents(pickle.loads(pickle.dumps(dataset))) == contents(samples)
        assert dataset.varies_by_epoch or rows == model.at(1)


def check_lengths_and_replay(dataset, samples):
    """Planned lengths are the true ones, and a copy gives the same noise."""
    if samples:
        lengths = [[*map(len, pair)] for pair in contents(samples)]
        assert dataset.sizes.tolist() == lengths
    backwards = dataset.__getitems__(np.arange(len(samples))[::-1])
    assert contents(backwards)[::-1] == contents(samples)
    assert contents(pickle.loads(pickle.dumps(dataset))) == contents(samples)


def is_masked_from(masked, row):
    """Say whether each mask stands for some tokens. The last token is free."""
    pattern = "".join(".+" if t == MASK else chr(256 + t) for t in masked[:-1])
    pattern += ".+" if row.is_masked else "."
    return re.fullmatch(pattern, "".join(chr(256 + t) for t in row.target))


@settings(max_examples=int(os.environ.get("TREES", 40)), phases=[Phase.generate])
@given(seed=st.integers(0, 1 << 32))
def test_augmented_text_and_masked_spans_in_a_random_tree(folder, seed):
    dataset, model = grown(seed, folder, NoisyGrower)
    # Which variant a use has depends on the row's pass. tests/recipe checks that.
    variants = [row for turn in (1, 2) for row in augmented(folder)[1].at(turn)]
    for epoch in (1, 2, 3):
        dataset.set_epoch(epoch)
        rows, samples = model.at(epoch), list(dataset)
        for row, (source, target) in zip(rows, contents(samples), strict=True):
            assert tuple(source) == row.source
            own = [v.target for v in variants if v.source[:3] == row.source[:3]]
            turns = (row._replace(target=turn) for turn in own or [row.target])
            assert any(is_masked_from(target, turn) for turn in turns)
            assert row.is_masked or MASK not in target
        check_lengths_and_replay(dataset, samples)
        check_corpora(dataset, rows, samples, epoch)
        check_places(dataset, rows, epoch, folder)


@settings(max_examples=int(os.environ.get("TREES", 60)), phases=[Phase.generate])
@given(seed=st.integers(0, 1 << 32))
@example(seed=92)  # A filter of lengths on a slice of a mix with joins.
def test_joins_in_a_random_tree_take_only_rows_that_it_keeps(folder, seed):
    dataset, model = grown(seed, folder, JoiningGrower)
    limited = dataset.filter(max_length=12)
    for epoch in (1, 2, 3):
        rows = model.at(epoch)
        for view in dataset, limited:
            view.set_epoch(epoch)
            samples = list(view)
            check_lengths_and_replay(view, samples)
            joins = [unjoined(*pair) for pair in contents(samples)]
            if view is dataset or not model.moves:
                assert [join[0][:2] for join in joins] == [row[:2] for row in rows]
            if not model.moves:  # Then an epoch has every row that is kept.
                assert {r[:2] for join in joins for r in join} == {r[:2] for r in rows}
        assert all(len(side) <= 12 for pair in contents(samples) for side in pair)
        check_places(dataset, rows, epoch, folder)


@settings(max_examples=int(os.environ.get("TREES", 15)), phases=[Phase.generate])
@given(seed=st.integers(0, 1 << 32))
@example(seed=64)  # An inner mix of two rows, repeated whole.
def test_a_random_tree_with_joins_gets_its_share_of_tokens(folder, seed):
    dataset, model = grown(seed, folder, JoiningGrower)
    assume(len(model) and not model.moves)
    other = [sample_of(12, number) for number in range(50)]
    mix = fx.MixedDataset([dataset, other], [1, 1], weight_by="tokens", epoch_size=800)
    for epoch in (1, 2, 3):
        mix.set_epoch(epoch)
        targets = [sample["target"].tolist() for sample in mix]
        tokens = sum(len(target) for target in targets if target[0] != 4 + 12)
        total, longest = sum(map(len, targets)), max(map(len, targets))
        # Half a point, unless a single row is a larger part of the epoch.
        assert abs(tokens - total / 2) <= max(0.005 * total, longest)
