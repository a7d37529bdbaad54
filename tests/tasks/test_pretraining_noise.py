"""Our masks and corruptions have the distributions of stock's, flag by flag."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from fairseq_ext.core.draws import drawn_places
from support.pretraining import (
    FIRST_SUFFIX,
    FIRST_TAG,
    MASK,
    pairs_of,
    task_of,
    write_corpus,
)
from support.versions import skip_on_git_main

MBART = "language_tags: mbart\ntrain: {binarized: de, language: de}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("noise"), 6000, (4, 30))


@pytest.fixture(autouse=True)
def stock_knows_words(monkeypatch):
    """Give stock what --bpe sentencepiece would, without a model's file."""

    def starts(_, dictionary):
        ids = torch.arange(len(dictionary))
        return ((ids < FIRST_SUFFIX) | (ids >= FIRST_TAG)).byte()

    for task in "masked_lm", "denoising", "multilingual_denoising":
        monkeypatch.setattr(f"fairseq.tasks.{task}.get_whole_word_mask", starts)


def runs_of(marks):
    return np.diff(np.flatnonzero(np.diff(np.r_[0, marks, 0])))[::2]


def assert_alike(ours, stock, *common):
    """Fail if a count is off by a tenth. Rare ones, of under 1,500, must stay rare."""
    assert all(stock[name] >= 1500 for name in common), stock
    for name in {*ours, *stock}:
        count = abs(stock[name])
        margin = 0.1 * count if count >= 1500 else 4 * (2 * count) ** 0.5
        margin += 10 * (count > 0)  # What stock never does, ours may never do.
        assert abs(ours[name] - stock[name]) <= margin, (name, ours, stock)


def masking_counts(pairs):
    counts = Counter()
    for source, target in pairs:
        chosen = target != 1
        tokens = np.where(chosen, target, source)
        fate = np.where(source == MASK, 1, np.where(source == tokens, 2, 3)) * chosen
        inside = (tokens >= FIRST_SUFFIX)[1:] & (tokens[:-1] > 3)
        runs = runs_of(chosen)
        counts.update(
            masked=(fate == 1).sum(),
            kept=(fate == 2).sum(),
            replaced=(fate == 3).sum(),
            by_frequent=(source[fate == 3] < 104).sum(),
            by_special=(source[fate == 3] < 4).sum(),
            specials=(chosen & (tokens < 4)).sum(),
            in_first_half=chosen[: len(chosen) // 2].sum(),
            split_words=(inside & (chosen[1:] != chosen[:-1])).sum(),
            half_masked=(inside & ((fate[1:] == 1) != (fate[:-1] == 1))).sum(),
            runs=len(runs),
            short_runs=(runs < 3).sum(),
            long_runs=(runs > 4).sum(),
        )
    return counts


@pytest.mark.parametrize(
    ("flags", "common"),
    [
        ({"mask_prob": 0.2}, "masked kept replaced split_words"),
        ({"sample_break_mode": "eos"}, "masked specials"),
        ({"mask_prob": 0.7}, "long_runs"),
        ({"leave_unmasked_prob": 0.4, "random_token_prob": 0.0}, "kept"),
        ({"leave_unmasked_prob": 0.0, "random_token_prob": 0.5}, "replaced"),
        ({"freq_weighted_replacement": True, "random_token_prob": 0.3}, "by_frequent"),
        ({"mask_whole_words": True, "mask_prob": 0.3}, "kept replaced short_runs"),
        ({"mask_multiple_length": 3}, "runs"),
        ({"mask_multiple_length": 3, "mask_stdev": 2.0, "mask_prob": 0.4}, "long_runs"),
        ({"mask_whole_words": True, "mask_multiple_length": 2}, "runs"),
    ],
    ids=str,
)
def test_masks_are_drawn_as_stocks(folder, flags, common):
    flags = {"tokens_per_sample": 128, "sample_break_mode": "complete", **flags}
    ours, stock = (
        masking_counts(pairs_of(task_of(name, folder / "de", **flags).dataset("train")))
        for name in ("ext_masked_lm", "masked_lm")
    )
    assert_alike(ours, stock, *common.split())


def corruption_counts(pairs):
    counts = Counter()
    for source, target in pairs:
        assert (source[0], source[-1]) == (target[0], target[-1])
        gone = ~np.isin(target, source)
        inside = (target >= FIRST_SUFFIX)[1:-1] & (target[:-2] > 3)
        runs, steps = runs_of(gone), set(itertools.pairwise(target.tolist()))
        places = {token: place for place, token in enumerate(target.tolist())}
        heads = [places.get(t, 0) for t in source[1:][source[:-1] == 2].tolist()]
        counts.update(
            masks=(source == MASK).sum(),
            randoms=(~np.isin(source, target) & (source != MASK)).sum(),
            gone=gone.sum(),
            gone_in_first_half=gone[: len(gone) // 2].sum(),
            added=len(source) - len(target) + gone.sum(),
            runs=len(runs),
            short_runs=(runs < 3).sum(),
            long_runs=(runs > 6).sum(),
            # A token that recurs in its row looks kept, so a few words look split.
            split_words=(inside & (gone[1:-1] != gone[:-2])).sum(),
            new_steps=sum(s not in steps for s in itertools.pairwise(source.tolist())),
            other_start=int(source[1] != target[1]),
            unmoved=(source[: len(target)] == target[: len(source)]).sum()
            * (not gone.any() and len(source) == len(target) and not heads),
            out_of_order=(np.diff(heads) < 0).sum(),
        )
    return counts


SPANS = {"mask": 0.3, "mask_length": "span-poisson"}


@pytest.mark.parametrize(
    ("flags", "common"),
    [
        ({"mask": 0.2}, "masks split_words"),
        ({"mask": 0.2, "replace_length": 0}, "gone"),
        ({"mask": 0.3, "mask_random": 0.3}, "randoms"),
        ({"mask": 0.2, "mask_length": "word"}, "masks"),
        ({"mask": 0.2, "mask_length": "word", "replace_length": -1}, "masks"),
        (SPANS, "masks runs"),
        ({**SPANS, "sample_break_mode": "eos"}, "masks"),
        ({**SPANS, "poisson_lambda": 6.0, "mask": 0.6}, "long_runs"),
        ({**SPANS, "poisson_lambda": 0.7, "replace_length": 0}, "masks"),
        ({**SPANS, "poisson_lambda": 1.5, "replace_length": -1}, "masks"),
        ({**SPANS, "mask_random": 0.4, "replace_length": -1}, "randoms"),
        ({"insert": 0.2, "mask_random": 0.3}, "masks randoms"),
        ({"rotate": 0.4, "sample_break_mode": "eos"}, "other_start unmoved"),
    ],
    ids=str,
)
def test_corruptions_are_drawn_as_stocks(folder, flags, common):
    flags = {"tokens_per_sample": 128, **flags}
    ours, stock = (
        task_of(name, folder / "de", **flags).dataset("train")
        for name in ("ext_denoising", "denoising")
    )
    pairs = pairs_of(ours)
    assert all(
        len(source) <= room and len(target) == length
        for (source, target), (room, length) in zip(pairs, ours.sizes, strict=True)
    )
    theirs = corruption_counts(pairs_of(stock))
    assert_alike(corruption_counts(pairs), theirs, *common.split())


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_sentences_are_permuted_as_by_stock(folder, share):
    skip_on_git_main("--permute-sentences takes no share")
    flags = {"tokens_per_sample": 128, "sample_break_mode": "complete"}
    flags["permute_sentences"] = share
    ours = task_of("ext_denoising", folder, MBART, **flags).dataset("train")
    stock = task_of(
        "multilingual_denoising", folder, langs="de", add_lang_token=True, **flags
    )
    pairs = pairs_of(ours)
    assert all(sorted(source) == sorted(target) for source, target in pairs)
    theirs = corruption_counts(pairs_of(stock.dataset("train")))
    assert_alike(corruption_counts(pairs), theirs, "out_of_order")


def test_places_are_drawn_exactly_evenly_and_for_each_row_alone():
    rng, rows = np.random.default_rng(0), np.arange(4000)
    counts = rng.integers(0, 12, len(rows))
    wanted, starts = rng.integers(0, counts + 1), counts.cumsum() - counts
    places = drawn_places(7, rows, counts, wanted)
    owners = rows.repeat(counts)[places]
    assert np.array_equal(owners, rows.repeat(wanted))
    own = places - starts[owners]
    for row in range(50):
        alone = drawn_places(7, *(a[row : row + 1] for a in (rows, counts, wanted)))
        assert np.array_equal(alone, own[owners == row])
    even = np.bincount(own[counts[owners] > 7])[:8]
    assert np.allclose(even, even.mean(), rtol=0.1)
