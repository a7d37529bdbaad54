"""Deeply nested mixes. Work is counted in calls, since timings vary."""

import zlib

import numpy as np
import pytest
import torch

import fairseq_ext as fx
from fairseq_ext.core import quotas
from fairseq_ext.corpus.traits import MixKind


def corpus(number):
    lengths = np.random.default_rng(number).integers(1, 30, 50).tolist()
    return [torch.full((n,), number * 1000 + row) for row, n in enumerate(lengths)]


def two_epochs_of_token_mixes(depth, weights):
    mix = corpus(0)
    for number in range(1, depth + 1):
        members = {"in": mix, "c": corpus(number)}
        mix = fx.MixedDataset(members, weights, weight_by="tokens")
    rows = []
    for epoch in 1, 2:
        mix.set_epoch(epoch)
        rows += [int(sample[0]) for sample in mix]
    return rows


@pytest.mark.parametrize(
    ("weights", "checksum"),
    [([1, 1], 832230444), ([9, 1], 4012539040), (None, 3955155605)],
)
def test_nested_token_mixes_give_the_rows_of_release_0_2_0(weights, checksum):
    rows = two_epochs_of_token_mixes(7, weights)
    assert zlib.crc32(str(rows).encode()) == checksum


@pytest.mark.parametrize("weights", [[1, 1], [9, 1], None])
@pytest.mark.parametrize("depth", [6, 8, 10, 14])
def test_the_work_for_nested_token_mixes_is_not_exponential(
    depth, weights, monkeypatch
):
    apportion, calls = quotas.apportion, []

    def counting(*args):
        calls.append(args)
        # Each mix is solved for its own size, and for that of each mix above it.
        assert len(calls) <= 25 * depth**2
        return apportion(*args)

    monkeypatch.setattr(quotas, "apportion", counting)
    assert len(two_epochs_of_token_mixes(depth, weights)) == 2 * 50 * (depth + 1)
    assert len(calls) >= depth


def test_each_wrapper_above_a_mix_is_looked_at_once():
    scans = []

    class Reversed(fx.Wrapper):
        def with_children(self, children):
            return Reversed(*children)

        def __len__(self):
            return len(self.children[0])

        def route(self, indices, epoch):
            return 0, len(self) - 1 - indices

        def _left_out(self, epoch):
            scans.append(self)
            return super()._left_out(epoch)

    view = fx.MixedDataset([corpus(0), corpus(1)], [1, 1])
    for _ in range(10):
        view = Reversed(view)
    assert view.mix_kind == MixKind.WEIGHTS
    assert len(scans) == 10
