"""Compositions that could misalign rows, lose the corpus or overrun a budget."""

import itertools
import json
import logging
import resource
from collections import OrderedDict

import numpy as np
import pytest
import torch
from fairseq import data
from fairseq.data.multi_corpus_dataset import MultiCorpusDataset
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask

import fairseq_ext as fx
from fairseq_ext.cli import preview
from support.corpora import (
    batches,
    iterator,
    make_dictionary,
    origin,
    pair_dataset,
    sentences,
    set_up,
    write_recipe,
)

WORDS = make_dictionary()


def without(row, size=6):
    return fx.FilteredDataset(range(size), lambda n: n != row)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: rows,
        fx.CachedDataset,
        lambda rows: fx.ConcatDataset([rows]),
        lambda rows: fx.SubsetDataset(fx.CachedDataset(rows.map(int), eager=True)),
    ],
)
def test_a_zip_stays_aligned_through_any_wrapper(wrap):
    pairs = fx.ZipDataset([wrap(without(1)), wrap(without(4))])
    assert list(pairs) == [(0, 0), (2, 2), (3, 3), (5, 5)]
    assert sum(drop.rows for drop in pairs.drops(1)) == 2
    one = fx.ZipDataset([wrap(without(1)), range(6)])
    assert list(one) == [(n, n) for n in (0, 2, 3, 4, 5)]


def test_a_zip_never_maps_a_row_that_was_dropped_below_a_cache():
    inverse = fx.CachedDataset(
        without(0).map(lambda n: torch.ones(6 // n), lengths="measure")
    )
    pairs = fx.ZipDataset([inverse, without(4)])
    assert (pairs.sizes.tolist(), pairs.drops(1)[0].rows) == ([6, 3, 2, 1], 1)


@pytest.mark.parametrize(
    "wrap",
    [
        fx.ShuffledDataset,
        data.BaseWrapperDataset,
        lambda rows: fx.ConcatDataset([rows], 0.5),
        lambda rows: fx.SubsetDataset(rows, stop=3),
        fx.StreamDataset,
    ],
)
def test_a_zip_that_cannot_know_which_rows_are_gone_says_so(wrap):
    fields = [wrap(without(1)), wrap(without(4))]
    with pytest.raises(ValueError, match="'0' and '1'.*no telling.*align=False"):
        fx.ZipDataset(fields)
    as_they_stand = list(zip(*fields, strict=True))
    assert list(fx.ZipDataset(fields, align=False)) == as_they_stand
    same = without(1)
    assert all(a == b for a, b in fx.ZipDataset([wrap(same), wrap(same)]))


def test_fields_that_lost_the_same_rows_are_zipped_as_they_stand():
    first, second = (
        fx.SubsetDataset(without(1), 0, 3),
        fx.SubsetDataset(without(1), 1, 4),
    )
    assert list(fx.ZipDataset([first, second])) == [(0, 2), (2, 3), (3, 4)]
    labels = list("abcde")  # Made for the rows that are left.
    assert fx.ZipDataset([fx.CachedDataset(without(1)), labels])[1] == (2, "b")


def test_a_zip_of_the_shortest_is_aligned_too():
    pairs = fx.ZipDataset([without(1), without(4, size=9)], shortest=True)
    assert list(pairs) == [(0, 0), (2, 2), (3, 3), (5, 5)]


def test_filtered_streams_are_not_zipped_in_silence():
    odd, even = (
        fx.StreamDataset(itertools.count).filter(lambda n, r=r: n % 2 == r)
        for r in (1, 0)
    )
    with pytest.raises(ValueError, match="no telling"):
        fx.ZipDataset([odd, even])
    with pytest.raises(ValueError, match="no telling"):
        fx.ZipDataset([odd, itertools.count()])
    assert next(iter(fx.ZipDataset([odd, itertools.count()], align=False))) == (1, 0)


def test_sides_that_are_each_mixed_by_their_own_tokens_are_refused():
    sides = [
        fx.MixedDataset(
            [sentences(20, 0, (4, n)), sentences(20, 1)], [1, 1], weight_by="tokens"
        )
        for n in (5, 40)
    ]
    with pytest.raises(ValueError, match="Zip each corpus, and then mix"):
        fx.ZipDataset(sides)


@pytest.mark.parametrize(
    "wrap", [fx.ShuffledDataset, lambda mix: fx.SubsetDataset(mix, 3, 19, shuffle=True)]
)
def test_a_shuffle_or_slice_of_a_mix_keeps_its_corpora(wrap):
    members = {"x": pair_dataset(10, 0), "y": pair_dataset(10, 1)}
    rows = wrap(fx.MixedDataset(members, [1, {1: 1, 4: 3}]))
    assert (rows.corpus_names, rows.stages) == (["x", "y"], [1, 4])
    batch = rows.collater(rows.__getitems__(range(len(rows))))
    assert batch["corpus"].tolist() == [origin(row)[0] for row in batch["target"]]
    assert set(batch["corpus"].tolist()) == {0, 1}


@pytest.mark.parametrize("ids", [[0, 1], ["a", "b"]])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 1, 0, 3]])
def test_corpus_does_not_come_from_a_tables_own_id(tmp_path, ids, order):
    def collate(samples):
        samples = [samples[at] for at in order]
        return {"net_input": {}, **torch.utils.data.default_collate(samples)}

    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"id": i}) + "\n" for i in ids))
    mix = fx.ConcatDataset([fx.RecordDataset(path)] * 2, collate_fn=collate)
    for batch in (
        mix.collater([mix[i] for i in range(4)]),
        mix.collater(mix.__getitems__(range(4))),
        next(iter(fx.BatchLoader(mix, batch_size=4))),
    ):
        assert batch["corpus"].tolist() == [at // 2 for at in order]
        assert list(batch["id"]) == [ids[at % 2] for at in order]


def test_a_map_that_sets_ids_does_not_move_the_corpus():
    mix = fx.ConcatDataset([pair_dataset(3, 0), pair_dataset(3, 1)])
    mix = mix.map(lambda sample: {**sample, "id": 5 - sample["id"]})
    for batch in (
        mix.collater(mix.__getitems__(range(6))),
        *fx.BatchLoader(mix, batch_size=6),
    ):
        assert batch["corpus"].tolist() == [origin(row)[0] for row in batch["target"]]


def test_options_that_a_built_in_map_cannot_honour_are_named():
    with pytest.raises(TypeError, match="Remove nesting_level, batched"):
        fx.MappedDataset(
            sentences(2), fx.transforms.Prepend(5), nesting_level=3, batched=True
        )


def test_text_is_padded_with_its_dictionarys_pad(tmp_path):
    (tmp_path / "text").write_text("w0 w1 w2\nw3\n")
    text = fx.TextDataset(tmp_path / "text", WORDS)
    padded = [[4, 5, 6, 2], [7, 2, 1, 1]]

    def batch(rows):
        return rows.collater([rows[0], rows[1]])

    for rows in (
        text,
        text.collate(),
        fx.ConcatDataset([text]),
        fx.CachedDataset(text),
    ):
        assert batch(rows).tolist() == padded
    both = batch(fx.ZipDataset({"text": text, "other": [[3, 3], [3]]}))
    assert (both["text"].tolist(), both["other"].tolist()) == (padded, [[3, 3], [3, 0]])
    assert batch(text.map(lambda row: {"source": row}))["source"].tolist() == padded
    assert batch(text.collate(fn_kwargs={"pad_value": 0}))[1].tolist() == [7, 2, 0, 0]


@pytest.mark.parametrize("switch", ["bos", "eos"])
def test_text_given_for_a_switch_is_refused(tmp_path, switch):
    (tmp_path / "text").write_text("w0\n")
    with pytest.raises(TypeError, match=f"{switch} must be True or False, not '<BOS>'"):
        fx.TextDataset(tmp_path / "text", WORDS, **{switch: "<BOS>"})


def half_of_b(ratio=0.5):
    members = [sentences(40, 0), sentences(40, 1, (4, 60))]
    return fx.ConcatDataset(members, [1, ratio])


def nested(mix):
    tokens = data.RightPadDataset(mix, 1)
    fields = {"id": data.IdDataset(), "net_input": {"src_tokens": tokens}}
    return data.NestedDictionaryDataset(fields, sizes=[mix.sizes])


STOCK_AROUND_OURS = {
    "NestedDictionaryDataset": nested,
    "SortDataset": lambda mix: data.SortDataset(nested(mix), [mix.sizes]),
    "LanguagePairDataset": lambda mix: data.LanguagePairDataset(mix, mix.sizes, WORDS),
    "MonolingualDataset": lambda mix: data.MonolingualDataset(
        blocks := data.TokenBlockDataset(mix, mix.sizes, 16, 1, 2), blocks.sizes, WORDS
    ),
    "RoundRobinZipDatasets": lambda mix: data.RoundRobinZipDatasets(OrderedDict(a=mix)),
}


def stock_epoch(dataset, epoch):
    epochs = FairseqTask(None).get_batch_iterator(dataset, max_tokens=300, epoch=epoch)
    return list(epochs.next_epoch_itr())


@pytest.mark.parametrize("name", STOCK_AROUND_OURS)
def test_fairseqs_iterator_stops_at_what_a_stock_wrapper_would_get_wrong(name, caplog):
    whole = STOCK_AROUND_OURS[name](half_of_b(ratio=2))
    assert stock_epoch(whole, 1) and stock_epoch(whole, 2)
    assert stock_epoch(half_of_b(), 2)
    assert "fairseq_ext" not in caplog.text
    with pytest.raises(ValueError, match="is new in each epoch") as refusal:
        stock_epoch(STOCK_AROUND_OURS[name](half_of_b()), 1)
    message = str(refusal.value)
    keeps_sizes = name in ("NestedDictionaryDataset", "SortDataset")
    assert ("exceed --max-tokens" if keeps_sizes else "the same samples") in message
    assert "Put ours outermost" in message
    assert name in message or name == "SortDataset"


class Composing(TranslationTask):
    def load_dataset(self, split, **kwargs):
        self.datasets[split] = self.make()


fx.register_recipe_task("composes_in_python", Composing)


@pytest.fixture
def own_task(folder):
    def make(dataset):
        flags = "--task composes_in_python -s de -t en --batch-order compact"
        task = set_up(f"{folder / 'a'} {flags}")
        task.make = lambda: dataset
        return task

    return make


@pytest.mark.parametrize("name", ["NestedDictionaryDataset", "SortDataset"])
def test_our_iterator_keeps_the_budget_where_sizes_were_copied(own_task, name):
    task, seen = own_task(STOCK_AROUND_OURS[name](half_of_b())), set()
    for epoch in (1, 2):
        for batch in batches(task, max_tokens=300, epoch=epoch):
            assert batch["net_input"]["src_tokens"].numel() <= 300
            seen.update(map(origin, batch["net_input"]["src_tokens"]))
    assert len(seen) == 80


@pytest.mark.parametrize("name", ["LanguagePairDataset", "MonolingualDataset"])
def test_our_iterator_refuses_a_sample_that_would_be_frozen(own_task, name):
    with pytest.raises(ValueError, match=f"{name} around it does not pass the epoch"):
        batches(own_task(STOCK_AROUND_OURS[name](half_of_b())))


def test_our_iterator_counts_a_slice_of_a_mix_by_corpus(own_task, caplog):
    mix = fx.ConcatDataset({"x": pair_dataset(10, 0), "y": pair_dataset(10, 1)})
    task = own_task(
        fx.SubsetDataset(mix, 4).filter(lambda s: origin(s["target"])[1] < 9)
    )
    with caplog.at_level(logging.INFO):
        [batch] = batches(task, max_tokens=999, required_batch_size_multiple=1)
    assert batch["corpus"].tolist() == [origin(row)[0] for row in batch["target"]]
    table = [
        line.split() for line in caplog.text.splitlines() if line[:2] in ("x ", "y ")
    ]
    dropped = [row[row.index("<lambda>:") + 1] for row in table]
    assert [row[:2] for row in table] == [["x", "5"], ["y", "9"]]
    assert dropped == ["1", "1"]


def test_rows_dropped_inside_a_stock_dataset_are_still_counted():
    side = fx.FilteredDataset(sentences(9), lambda row: origin(row)[1] > 1)
    pairs = data.LanguagePairDataset(side, side.sizes, WORDS, side, side.sizes, WORDS)
    assert [drop.rows for drop in fx.ConcatDataset([pairs]).drops(1)] == [2]


def test_a_dataset_that_samples_for_itself_is_refused_by_name():
    members = OrderedDict(a=pair_dataset(100), b=pair_dataset(100, 1))
    sampled = MultiCorpusDataset(members, [0.9, 0.1], seed=1)
    for wrap in (lambda rows: fx.ConcatDataset([rows]), fx.ShuffledDataset):
        with pytest.raises(ValueError, match="MultiCorpusDataset samples its own rows"):
            wrap(sampled)


def test_samples_without_ids_can_use_a_stock_members_collater():
    row = torch.tensor([5, 2])
    made = fx.SyntheticDataset({"source": row, "target": row}, 10)
    [batch] = stock_epoch(fx.ConcatDataset([made, pair_dataset(4)]), 1)
    assert sorted(batch["id"].tolist()) == list(range(14))
    assert batch["corpus"].tolist() == (batch["id"] >= 10).long().tolist()


def test_a_dataset_listed_twice_is_prefetched_once_with_all_its_rows():
    class Fetching(data.FairseqDataset):
        supports_prefetch, ready = True, ()

        def __len__(self):
            return 4

        def prefetch(self, indices):
            self.ready = indices

        def __getitem__(self, index):
            return self.ready[self.ready.index(index)]

    mix = fx.ConcatDataset([Fetching()] * 2)
    mix.prefetch([0, 7])
    assert mix.__getitems__([0, 7]) == [0, 3]


@pytest.mark.parametrize(
    "endless", [fx.SyntheticDataset(abs), fx.StreamDataset(itertools.count).map(abs)]
)
def test_torchs_loader_is_pointed_to_ours(endless):
    with pytest.raises(TypeError, match="BatchLoader"):
        next(iter(torch.utils.data.DataLoader(endless, batch_size=2)))


def test_a_filter_that_remembers_sees_each_row_once(tmp_path, capsys):
    lines = [f"w{n // 9} w{n % 9}\n" for n in range(100)]
    for language in ("de", "en"):
        (tmp_path / f"t.{language}").write_text("".join(lines[:60]))
        (tmp_path / f"v.{language}").write_text("".join(lines[60:]))
        WORDS.save(str(tmp_path / f"dict.{language}.txt"))
    (tmp_path / "remembering.py").write_text(
        "seen = set()\n"
        "def is_new(sample):\n"
        "    key = tuple(sample['source'].tolist())\n"
        "    return key not in seen and not seen.add(key)\n"
    )
    recipe = """
train:
  filter: {python: "remembering:is_new"}
  corpora: {all: {text: [t, t, v], map: [prepend: <BT>]}}
valid: {text: v}
"""
    flags = f"{tmp_path} --recipe {write_recipe(tmp_path, recipe)} -s de -t en"
    preview.main(f"{flags} --max-tokens 99 --json".split())
    splits = json.loads(capsys.readouterr().out.splitlines()[-1])["splits"]
    assert (splits["train"]["rows"], splits["valid"]["rows_in_training"]) == (100, 40)


@pytest.mark.slow
@pytest.mark.parametrize(
    "node",
    [
        "{synthetic: {rows: 10, length: [5, 2000000000]}}",
        "{binarized: c, ratio: 10000000}",
    ],
)
def test_work_that_cannot_fit_in_memory_is_refused_at_once(task_for, monkeypatch, node):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 33, 1 << 33))
    with pytest.raises(ValueError, match=r"needs about (64|16)\.0 GB of memory"):
        iterator(task_for(f"train: {node}"))


class Turned(fx.Wrapper):
    """Begins one row later in each epoch."""

    def __len__(self):
        return len(self.children[0])

    def route(self, indices, epoch):
        return 0, (indices + epoch) % len(self)

    def with_children(self, children):
        return Turned(*children)


def test_a_wrapper_that_leaves_a_duty_out_cannot_be_built():
    for duty in ("__len__", "route", "with_children"):
        duties = {k: v for k, v in vars(Turned).items() if callable(v) and k != duty}
        with pytest.raises(TypeError, match=f"abstract method '?{duty}"):
            type("Partial", (fx.Wrapper,), duties)(range(3))


def test_shares_hold_through_a_wrapper_that_only_reorders():
    mix = Turned(fx.MixedDataset([range(50), range(100, 150)], [1, 3], epoch_size=40))
    fx.testing.check_dataset(mix)
    kept = mix.filter(lambda n: n < 100 or n % 5 == 0)
    assert mix.varies_by_epoch and sum(n < 100 for n in kept) == 10


def test_a_wrapper_of_several_children_is_a_mix():
    class Alternating(Turned):
        def route(self, indices, epoch):
            return indices % 2, indices // 2

    rows = Alternating(pair_dataset(4, 0), pair_dataset(3, 1))
    assert [origin(row["target"]) for row in rows] == [(0, 0), (1, 0), (0, 1), (1, 1)]
    assert rows.corpus_of(np.arange(4), 1).tolist() == [0, 1, 0, 1]
    assert [drop[:2] for drop in rows.drops(1)] == [
        ("Alternating", 2),
        ("Alternating", 1),
    ]
    assert rows.locate(3, 1) == "corpus '1', row 1"
