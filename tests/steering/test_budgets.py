"""``max_tokens`` on a corpus: its own budget for a batch, and its own length limit."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from fairseq.tasks import FairseqTask
from hypothesis import given
from hypothesis import strategies as st

import fairseq_ext as fx
from fairseq_ext.cli import preview, vocab
from support.clips import WORDS, write_table
from support.commands import OPTIMIZER, ROOT, logged, run
from support.corpora import batches, iterator, write_recipe
from support.tracing import traced

APART = "--one-corpus-batches"


def corpus(rows, most, seed=0):
    sizes = np.random.default_rng(seed).integers(1, most, rows, endpoint=True)
    return [{"source": torch.ones(size)} for size in sizes.tolist()]


def shapes(found):
    """Return the rows and the width of the batches of each corpus."""
    by_corpus = {}
    for batch in filter(None, found):
        source = batch.get("source", batch.get("target"))
        [number] = set(batch["corpus"].tolist())
        by_corpus.setdefault(number, []).append(tuple(source.shape))
    return by_corpus


@given(
    st.sampled_from(["ratios", "weights", "steered", "nested", "sliced"]),
    st.integers(12, 60),
    st.integers(400, 2000),
    st.booleans(),
)
def test_each_corpus_fills_its_own_budget(kind, small, large, is_text_named):
    corpora = {"audio": corpus(40, 400), "text": corpus(300, 12)}
    own, rest = ({"text": small}, large) if is_text_named else ({"audio": large}, small)
    options = {"one_corpus_batches": True, "max_tokens": own}
    if kind == "weights":
        mix = fx.MixedDataset(corpora, [2, 15], **options)
    elif kind == "steered":
        weights = [{0: 2, 3: 1}, 15]
        mix = fx.MixedDataset(corpora, weights, schedule_by="updates", **options)
    else:
        mix = fx.ConcatDataset(corpora, **options)
    if kind == "nested":
        mix = fx.ConcatDataset({"outer": mix.filter(min_length=1)}, 1.5)
    elif kind == "sliced":
        mix = fx.SubsetDataset(mix, indices=range(1, 340))
    loader = fx.BatchLoader(mix, max_tokens=rest, seed=1)
    steps, found = len(loader), list(loader)
    assert steps == len(found)
    # A steered epoch has a fixed number of steps, and its rows vary with the weights.
    rows = sum(len(batch["source"]) for batch in found)
    assert rows == pytest.approx(len(mix), rel=0.5 if kind == "steered" else 0)
    for number, budget in enumerate((large, small)):
        tokens = [rows * width for rows, width in shapes(found)[number]]
        assert budget / 2 < max(tokens) <= budget


@pytest.mark.parametrize("shares", [("ratio: 1",) * 2, ("weight: 1", "weight: 3")])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_budget_is_its_corpuss_length_limit_too(task_for, shares, ranks):
    """Rows have 4 to 14 tokens. The run's --max-tokens would leave none of over 9."""
    recipe = (
        f"train: {{corpora: {{a: {{binarized: a, {shares[0]}, max_tokens: 100}}, "
        f"inner: {{corpora: {{c: {{binarized: c}}}}, {shares[1]}}}}}}}"
    )
    task = task_for(recipe, APART)
    found = [
        batch
        for rank in range(ranks)
        for batch in batches(task, max_tokens=9, num_shards=ranks, shard_id=rank)
    ]
    by_corpus = shapes(found)
    assert max(width for _, width in by_corpus[0]) == 14
    assert 60 < max(rows * width for rows, width in by_corpus[0]) <= 100
    assert max(rows * width for rows, width in by_corpus[1]) == 9
    rows = [sum(rows for rows, _ in by_corpus[number]) for number in (0, 1)]
    if "weight" in shares[0]:
        assert rows[1] / sum(rows) == pytest.approx(0.75, abs=0.005)
    else:
        assert rows[0] == 120


def test_a_mix_hands_its_budget_down_and_a_resume_notices_a_change(task_for):
    recipe = "train: {max_tokens: %d, corpora: {a: {binarized: a}, b: {binarized: b}}}"
    epochs = iterator(task_for(recipe % 40, APART), max_tokens=1000)
    assert next(epochs.next_epoch_itr())["target"].numel() <= 40
    other = iterator(task_for(recipe % 50, APART), max_tokens=1000)
    with pytest.raises(ValueError, match="`max_tokens` of train: 40 in the checkpoint"):
        other.load_state_dict(epochs.state_dict())


def test_a_validation_row_over_its_budget_names_it(task_for):
    task = task_for("train: {binarized: a}\nvalid: {binarized: a, max_tokens: 9}")
    with pytest.raises(ValueError, match=r"limit of 9 \(its corpus's max_tokens\)"):
        batches(task, "valid", max_tokens=1000)


def test_fairseqs_own_iterator():
    mix = fx.ConcatDataset(
        {"audio": corpus(40, 400), "text": corpus(300, 40)},
        one_corpus_batches=True,
        max_tokens={"text": 30},
    )

    def epoch(max_tokens):
        task, limits = FairseqTask(None), {"max_positions": max_tokens}
        return task.get_batch_iterator(
            mix, max_tokens=max_tokens, ignore_invalid_inputs=True, **limits
        ).next_epoch_itr()

    found = shapes(epoch(900))
    assert [max(r * w for r, w in found[n]) > 30 for n in (0, 1)] == [True, False]
    assert max(width for _, width in found[1]) == 30
    with pytest.raises(ValueError, match="Make --max-tokens the largest budget"):
        epoch(20)


def test_mistakes(task_for):
    corpora = {"a": corpus(4, 4), "b": corpus(4, 4)}
    with pytest.raises(ValueError, match="needs one_corpus_batches=True"):
        fx.MixedDataset(corpora, max_tokens={"a": 9})
    with pytest.raises(ValueError, match="names 'c', but the corpora are"):
        fx.ConcatDataset(corpora, one_corpus_batches=True, max_tokens={"c": 9})
    mix = fx.ConcatDataset(corpora, one_corpus_batches=True, max_tokens={"a": 9})
    with pytest.raises(ValueError, match="the loader needs one too"):
        fx.BatchLoader(mix, batch_size=2)
    recipe = "train: {corpora: {a: {binarized: a}, b: {binarized: b, max_tokens: 9}}}"
    with pytest.raises(ValueError, match=f"line 1: `max_tokens` .* needs {APART}"):
        task_for(recipe).load_dataset("train")


def write_example(tmp_path):
    """Write the data of scripts/examples/speech_and_text, and return its flags."""
    example = ROOT / "scripts/examples/speech_and_text"
    recipe = shutil.copy(example / "mix.yaml", tmp_path)
    write_table(tmp_path, 150, name="train.tsv")
    write_table(tmp_path, 4, name="valid.tsv")
    rng = np.random.default_rng(0)
    lines = (" ".join(rng.choice(WORDS, 12)) for _ in range(150))
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    flags = f"--task ext_speech_to_text --recipe {recipe}"
    vocab.main(f"{flags} --dest {tmp_path}/data --sentencepiece 9".split())
    return (
        f"{tmp_path}/data {flags} {APART} --user-dir {example} --max-tokens 300 "
        "--arch speech_and_text --encoder-layers 1 --decoder-layers 1 "
        "--encoder-embed-dim 16 --encoder-ffn-embed-dim 16 --conv-channels 16 "
        "--required-batch-size-multiple 1"
    )


@pytest.mark.slow
def test_the_example_trains_one_model_on_speech_and_text(tmp_path):
    line = write_example(tmp_path)
    log = run(
        f"fairseq-train {line} {OPTIMIZER} --find-unused-parameters --max-epoch 3 "
        f"--corpus-metrics --log-interval 1 --num-workers 0 --save-dir {tmp_path}/m",
        ranks=2,
    )
    epochs = logged(log, "train")
    for name in "speech", "text":
        losses = [float(epoch[f"train_nll_loss/{name}"]) for epoch in epochs]
        assert losses[-1] < losses[0]
    rows = Counter()
    for step in logged(log, "train_inner"):
        name = "text" if float(step["share/text"]) else "speech"
        rows[name] = max(rows[name], float(step["bsz"]))
    assert rows["speech"] < 32 < rows["text"] <= 2 * 1024 / 13
    found = traced(tmp_path / "m", "1-20")
    fields = {row["corpus"]: list(row["text"]) for row in found}
    assert fields == {"speech": ["audio", "text"], "text": ["source", "target"]}


@pytest.mark.slow
def test_a_steered_mix_of_speech_and_text_counts_each_in_its_own_way(tmp_path):
    line = write_example(tmp_path)
    recipe = tmp_path / "mix.yaml"
    steered = recipe.read_text().replace("train:", "train:\n  schedule_by: updates")
    recipe.write_text(steered.replace("weight: 1\n", "weight: {0: 1, 4: 2}\n"))
    log = run(f"fairseq-train {line} {OPTIMIZER} --max-epoch 1 --no-save", cwd=tmp_path)
    table = log.partition("as handed out")[2].replace(",", "").splitlines()[2:4]
    speech, text = (row.split() for row in table)
    assert 18 < int(speech[3]) / int(speech[1]) < 65  # Frames of 0.2 to 0.6 seconds.
    assert float(speech[5]) == pytest.approx(int(speech[3]) / 360_000, abs=1e-3)
    assert int(text[3]) >= 13 * int(text[1]) and float(text[5]) == 0


def test_the_preview_keeps_rows_that_fit_their_own_budget(folder, capsys):
    recipe = "train: {corpora: {a: {binarized: a, max_tokens: 99}, b: {binarized: b}}}"
    line = f"{folder}/a --recipe {write_recipe(folder, recipe)} {APART} --max-tokens 9"
    preview.main([*line.split(), "--json", "--disable-validation", "--arch", "lstm"])
    corpora = json.loads(capsys.readouterr().out)["splits"]["train"]["corpora"]
    assert [list(own["drops"]) for own in corpora.values()] == [[], ["length limit"]]
