"""Stock's plain datasets are read on whole arrays, to the very same batches."""

import pickle

import numpy as np
import pytest
import torch
from fairseq import data, utils
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.tasks.translation import load_langpair_dataset
from hypothesis import given
from hypothesis import strategies as st

import fairseq_ext as fx
from fairseq_ext.core.indexed import IndexedWriter
from fairseq_ext.corpus.foreign.adapter import Adapter, as_view
from fairseq_ext.samples.rows import Rows
from fairseq_ext.workers import Job, make_batches
from support import corpora

WORDS = corpora.make_dictionary()
ROWS = 60


def write(prefix, seed, vocabulary=100):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 40, ROWS)
    tokens = rng.integers(0, 20, lengths.sum())  # Some are the padding id.
    tokens[lengths.cumsum() - 1] = WORDS.eos()
    with IndexedWriter(prefix, vocabulary) as writer:
        writer.write(tokens, lengths)
    return MMapIndexedDataset(str(prefix))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return [write(folder / str(n), n, 100 if n < 6 else 70_000) for n in range(8)]


def pairs(source, target, kind=data.LanguagePairDataset, **options):
    return kind(source, source.sizes, WORDS, target, target.sizes, WORDS, **options)


def is_read_as_ours(dataset):
    return isinstance(as_view(dataset).fetch(np.arange(3), 1), Rows)


def assert_same(*values):
    # Stock's own tensors of language ids are not contiguous.
    corpora.assert_same(*utils.apply_to_sample(torch.Tensor.contiguous, values))


def assert_same_batches(ours, slow, seed=0):
    """Compare through fairseq's hooks, and as a job of our iterator."""
    indices = np.random.default_rng(seed).integers(len(slow), size=90)
    groups = np.split(indices, [1, 8, 8, 50])
    expected = [slow.collater([slow[i] for i in group.tolist()]) for group in groups]
    assert_same([ours.collater(ours.__getitems__(g)) for g in groups], expected)
    assert_same(make_batches(ours, Job(1, 1, groups)), expected)
    assert_same(ours.collater([ours[i] for i in groups[3]]), expected[3])


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "left_pad_source": st.booleans(),
        "left_pad_target": st.booleans(),
        "input_feeding": st.booleans(),
        "pad_to_multiple": st.sampled_from([1, 3, 8]),
        "eos": st.sampled_from([7, 100_000]),
    },
)
RARE = [
    {"append_bos": True},
    {"remove_eos_from_source": True},
    {"src_lang_id": 5},
    {"tgt_lang_id": 6},
    {"constraints": torch.ones(ROWS, 3, dtype=torch.long)},
    {"align_dataset": [torch.tensor([[0, 0]])] * ROWS},
]


@given(OPTIONS, st.sampled_from([{}] * 6 + RARE), st.integers(1, 4), st.integers(0, 99))
def test_a_mix_of_pairs_gives_the_batches_of_their_own_code(
    files, options, rare, count, seed
):
    members = [
        pairs(*files[2 * n : 2 * n + 2], **options, **rare) for n in range(count)
    ]
    assert is_read_as_ours(members[0]) == (not rare)
    ratios = [1, 0.5, 2.25, 1][:count]
    ours = fx.ConcatDataset(members, ratios)
    slow = fx.ConcatDataset(list(map(Adapter, members)), ratios)
    if seed % 2:
        ours.batch_by_size(ours.ordered_indices(), max_tokens=100)
    assert_same_batches(ours, slow, seed)
    assert ours.checksum(1) == slow.checksum(1)
    assert np.array_equal(ours.sizes, slow.sizes)


@pytest.mark.parametrize(
    "change", [*RARE, {"left_pad_source": False}, "src", "collater"]
)
def test_an_attribute_that_is_changed_later_takes_effect(files, change):
    members = [pairs(*files[:2]), pairs(*files[2:4])]
    ours = fx.ConcatDataset(members)
    assert_same_batches(ours, fx.ConcatDataset(list(map(Adapter, members))))
    for member in members:
        if change == "src":
            member.src = data.PrependTokenDataset(member.src, 9)
        elif change == "collater":
            member.collater = lambda samples: {"rows": len(samples)}
        else:
            vars(member).update(change)
    assert_same_batches(ours, fx.ConcatDataset(list(map(Adapter, members))))


def test_other_classes_keep_their_own_code(files, monkeypatch):
    class Own(data.LanguagePairDataset):
        pass

    source, target = files[:2]
    assert not is_read_as_ours(pairs(source, target, Own))
    assert not is_read_as_ours(pairs(data.TruncateDataset(source, 5), target))
    assert not is_read_as_ours(pairs(source, target, num_buckets=2))
    assert not is_read_as_ours(data.LanguagePairDataset(source, source.sizes, WORDS))
    assert not is_read_as_ours(pairs(*(data.ConcatDataset([f], 2) for f in files[:2])))
    monkeypatch.setattr(data.LanguagePairDataset, "__getitem__", lambda *_: {})
    assert not is_read_as_ours(pairs(source, target))


def test_fairseqs_loader_gives_plain_pairs_also_of_shards(tmp_path):
    for n, name in enumerate(
        ["train.a-b.a", "train.a-b.b", "train1.a-b.a", "train1.a-b.b"]
    ):
        write(tmp_path / name, n)
    stock = load_langpair_dataset(
        str(tmp_path),
        "train",
        "a",
        WORDS,
        "b",
        WORDS,
        True,
        "mmap",
        1,
        True,
        False,
        99,
        99,
    )
    assert len(stock) == 2 * ROWS and is_read_as_ours(stock)
    assert_same_batches(pickle.loads(pickle.dumps(as_view(stock))), stock)
    for path in tmp_path.iterdir():
        path.unlink()  # Stock goes on reading what it has mapped.
    assert_same_batches(as_view(stock), stock)


def test_fields_of_two_dtypes_are_gathered_apart(files):
    members = [pairs(files[0], files[6]), pairs(files[1], files[7])]
    ours = fx.ConcatDataset(members)
    assert ours.source._token_files
    assert_same_batches(ours, fx.ConcatDataset(list(map(Adapter, members))))


def test_bare_memory_maps(files):
    assert is_read_as_ours(files[0])
    ours, slow = fx.ConcatDataset(files), fx.ConcatDataset(list(map(Adapter, files)))
    assert_same_batches(ours, slow)
    assert ours.checksum(1) == slow.checksum(1)


@given(
    st.sampled_from(["none", "eos", "complete", "complete_doc"]),
    st.sampled_from([1, 7, 64]),
    st.fixed_dictionaries(
        {"targets": st.sampled_from([["future"]] * 4 + [["past"], ["future", "self"]])},
        optional={
            "fixed_pad_length": st.just(50),
            "pad_to_bsz": st.just(9),
            "add_bos_token": st.booleans(),
        },
    ),
    st.booleans(),
)
def test_a_language_models_blocks(files, mode, size, options, is_sharded):
    if len(options["targets"]) > 1:
        options.pop("add_bos_token", None)  # Stock cannot do both.
    lines = data.ConcatDataset(files[:2]) if is_sharded else files[0]
    blocks = data.TokenBlockDataset(
        lines, lines.sizes, size, WORDS.pad(), WORDS.eos(), mode, include_targets=True
    )
    stock = data.MonolingualDataset(blocks, blocks.sizes, WORDS, **options)
    assert is_read_as_ours(stock) == (options["targets"] == ["future"])
    assert_same_batches(as_view(stock), stock)
