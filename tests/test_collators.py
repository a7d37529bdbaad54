import numpy as np
import torch
from fairseq.data import language_pair_dataset, monolingual_dataset
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext import LanguageModelCollator, TranslationCollator
from support.corpora import assert_same, make_dictionary

DICTIONARY = make_dictionary()
# The padding id, 1, can occur within a row.
rows = st.lists(st.integers(1, 9), min_size=1, max_size=9).map(torch.tensor)


@given(
    st.lists(st.tuples(rows, rows), min_size=1, max_size=40),
    st.fixed_dictionaries(
        {
            "left_pad_source": st.booleans(),
            "left_pad_target": st.booleans(),
            "input_feeding": st.booleans(),
            "pad_to_multiple": st.sampled_from([1, 4]),
        }
    ),
    st.none() | st.just({"source": 6, "target": 11}),
    st.booleans(),
)
def test_translation_batches_are_stocks(pairs, options, widths, has_target):
    samples = [
        {"id": 3 * n, "source": source, "target": target if has_target else None}
        for n, (source, target) in enumerate(pairs)
    ]
    stock = language_pair_dataset.collate(
        samples, 1, 2, pad_to_length=widths, **options
    )
    assert_same(TranslationCollator(DICTIONARY, **options)(samples, widths), stock)


def test_alignments_are_kept():
    sample = {"id": 0, "source": torch.arange(4, 8), "target": torch.arange(4, 8)}
    samples = [{**sample, "alignment": torch.tensor([0, 1, 1, 1])}]
    assert_same(
        TranslationCollator(DICTIONARY)(samples),
        language_pair_dataset.collate(samples, 1, 2),
    )


@given(st.lists(rows, min_size=1, max_size=9), st.sampled_from([0, 12]))
def test_language_model_batches_are_stocks(targets, size):
    samples = [
        {"id": n, "source": torch.tensor(np.r_[2, target[:-1]]), "target": target}
        for n, target in enumerate(targets)
    ]
    stock = monolingual_dataset.collate(samples, 1, 2, size, size)
    # Stock counts padding in the target too, though the loss ignores it.
    stock["ntokens"] -= sum(int((target == 1).sum()) for target in targets)
    collator = LanguageModelCollator(DICTIONARY, pad_to_length=size, pad_to_rows=size)
    assert_same(collator(samples), stock)
    assert_same(collator(targets), stock)
