"""Noise and variants go by a row's use, in plain and in steered mixes."""

import itertools
from collections import Counter, defaultdict

import pytest
import torch

import fairseq_ext as fx
from support.corpora import (
    batches,
    iterator,
    make_dictionary,
    origin,
    sentences,
    write_pairs,
)

WORDS = make_dictionary()
LONG = (20, 30)


def sources_by_row(found):
    """Return each row's sources. A target has no noise, and spells its row."""
    sources = defaultdict(list)
    for batch in filter(None, found):
        pairs = zip(batch["net_input"]["src_tokens"], batch["target"], strict=True)
        for source, target in pairs:
            sources[origin(target)].append(tuple(source[source != 1].tolist()))
    return sources


def write_text(folder, name, rows, seed=0, lengths=LONG):
    for side, language in enumerate(("de", "en")):
        lines = map(WORDS.string, sentences(rows, seed + 60 * side, lengths))
        lines = (f"{line}{' typos need words' * 8}" for line in lines)
        with open(folder / "a" / f"dict.{language}.txt", "a") as dictionary:
            dictionary.write("typos 1\nneed 1\nwords 1\n")
        (folder / f"{name}.{language}").write_text("".join(f"{s}\n" for s in lines))


@pytest.mark.parametrize("noise", ["span_mask: 0.35", "word_shuffle"])
@pytest.mark.parametrize("mix", ["{RATIO, NOISE}", "{corpora: {x: {RATIO}}, NOISE}"])
def test_each_use_of_a_row_gets_new_noise(folder, task_for, noise, mix):
    write_pairs(folder / "long", 30, lengths=LONG)

    def sources(ratio):
        node = mix.replace("RATIO", f"binarized: long, ratio: {ratio}")
        node = node.replace("NOISE", f"map: [{noise}]")
        return sources_by_row(batches(task_for(f"train: {{corpora: {{a: {node}}}}}")))

    once, often = sources(1), sources(10)
    assert len(often) == 30
    for row, [first] in once.items():
        assert len(often[row]) == 10
        assert len(set(often[row])) >= 8
        assert first in often[row]


def test_a_steered_mix_gives_each_use_new_noise_also_after_a_resume(folder, task_for):
    write_pairs(folder / "long", 12, 5, lengths=LONG)
    recipe = """
train:
  schedule_by: updates
  epoch_size: 240
  corpora:
    a: {binarized: long, weight: {0: 1, 7: 2}, map: [span_mask: 0.35]}
    c: {binarized: c, weight: 1}
"""
    whole = batches(task_for(recipe))
    for (seed, _), sources in sources_by_row(whole).items():
        assert seed != 5 or len(set(sources)) >= len(sources) - 1 >= 5
    assert max(batch["net_input"]["src_tokens"].numel() for batch in whole) <= 200
    for stop in (3, 11):
        stopped, resumed = iterator(task_for(recipe)), iterator(task_for(recipe))
        head = list(itertools.islice(stopped.next_epoch_itr(), stop))
        resumed.load_state_dict(stopped.state_dict())
        assert sources_by_row([*head, *resumed.next_epoch_itr()]) == sources_by_row(
            whole
        )


def test_a_seeded_function_is_told_each_use_apart():
    def drawn(number, rng):
        return torch.tensor([number, rng.integers(1 << 40)])

    mix = fx.ConcatDataset([fx.MappedDataset(range(5), drawn, seed=1)], [4])
    assert len({tuple(sample.tolist()) for sample in mix}) == 20


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize(
    "mix",
    [
        "corpora: {a: {CORPUS, ratio: 0.25}}",
        "epoch_size: 10, schedule_by: updates, "
        "corpora: {a: {CORPUS, weight: {0: 1, 2: 2}}}",
    ],
)
def test_variants_take_turns_by_pass(folder, task_for, mix, is_resumed):
    write_text(folder, "text", 40)
    corpus = "text: text, variants: 4, augment: [typos: {p: 1, words: 0.5}]"
    mix = mix.replace("CORPUS", corpus)
    recipe, flags = f"train: {{{mix}}}\nallow: [unknown_words]", "-s de -t en"
    task, found, state = task_for(recipe, flags), [], None
    for epoch in range(1, 19):
        if is_resumed and epoch % 5 == 0:
            task = task_for(recipe, flags)
        epochs = iterator(task, epoch=epoch)
        if is_resumed and epoch % 5 == 0:
            epochs.load_state_dict(state)
        found += epochs.next_epoch_itr()
        state = epochs.state_dict()
    alone = task_for(f"train: {{{corpus}}}\nallow: [unknown_words]", flags)
    turns = sources_by_row(b for e in range(1, 5) for b in batches(alone, epoch=e))
    assert all(len(set(variants)) > 2 for variants in turns.values())
    assert {row: own[:4] for row, own in sources_by_row(found).items()} == turns


def test_token_shares_hold_under_join_in_every_epoch(folder, task_for):
    write_pairs(folder / "small", 300, 5)
    write_pairs(folder / "large", 3000, 6)
    task = task_for(
        """
train:
  weight_by: tokens
  corpora:
    small: {binarized: small, weight: 1, map: [join: 0.3]}
    large: {binarized: large, weight: 1}
"""
    )
    for epoch in range(1, 6):
        tokens = Counter()
        for batch in batches(task, max_tokens=4000, epoch=epoch):
            for corpus, target in zip(batch["corpus"], batch["target"], strict=True):
                tokens[int(corpus)] += int((target != 1).sum())
        assert tokens[0] / tokens.total() == pytest.approx(0.5, abs=0.005)
