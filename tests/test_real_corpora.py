"""The example recipes, and the guarantees, on the real corpora."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_ext.cli import vocab
from fairseq_ext.formats.lines import read_lines
from fairseq_ext.tokenizers import make_tokenizer
from support.commands import (
    PLUGIN,
    ROBERTA,
    ROOT,
    TRANSFORMER,
    logged,
    rows_of,
    run,
    train,
)
from support.corpora import batches, iterator, set_up, write_recipe

pytestmark = pytest.mark.slow

PAIRS = {
    "captions": "multi30k_de-en",
    "news": "ntrex_de-en",
    "back": "tatoeba_de-en",
    "health": "tico19_fr-en",
}


def example(folder, shared_data, name):
    """Run an example recipe's own vocab command, and return the task's arguments."""
    recipe = folder / f"{name}.yaml"
    shutil.copy(ROOT / "scripts/examples/recipes" / recipe.name, recipe)
    (folder / "data").symlink_to(shared_data)
    comment = " ".join(re.findall(r"^#   (.*?)\\?$", recipe.read_text(), re.M))
    # BPE trains in a tenth of the time.
    run(f"{comment} --sentencepiece-type bpe", cwd=folder)
    task = re.search(r"--task \w+", comment)
    flags = task[0] if task else "--task ext_translation -s de -t en"
    return f"{folder / name} --recipe {recipe} {flags}"


def unigram_bits(flags, split="valid"):
    """Return the loss of predicting each target token by its frequency in training."""
    task = set_up(flags)
    train_, valid = (
        torch.cat([b["target"].flatten() for b in batches(task, s, max_tokens=8000)])
        for s in ("train", split)
    )
    counts = train_[train_ != 1].bincount(minlength=len(task.target_dictionary)) + 1
    return float(-torch.log2(counts / counts.sum())[valid[valid != 1]].mean())


def last(folder, key, split="valid"):
    return float(logged((folder / "log").read_text(), split)[-1][f"{split}_{key}"])


def test_three_corpora_by_ratio_train_resume_and_generate(tmp_path, shared_data):
    task = example(tmp_path, shared_data, "ratios")
    flags = f"{task} {TRANSFORMER} --max-tokens 1000"
    first = train(f"{flags} --max-update 100", tmp_path / "model")
    rest = train(f"{flags} --max-update 200", tmp_path / "model")
    ids = [row["id"] for row in rows_of(first + rest)]
    assert len(ids) == len(set(ids)) > 5000
    assert last(tmp_path / "model", "loss") < unigram_bits(task) - 1
    log = (tmp_path / "model/log").read_text()
    assert re.findall(r"\n(\w+) +([\d,]+) .*%", log)[:3] == [
        ("captions", "29,000"),
        ("news", "6,296"),
        ("everyday", "4,266"),
    ]

    model = (
        f"{task} --user-dir {PLUGIN} --path {tmp_path / 'model/checkpoint_last.pt'} "
        "--beam 1 --max-len-b 8"
    )
    output = run(f"fairseq-generate {model} --post-process sentencepiece")
    assert len(re.findall(r"^H-\d+", output, re.M)) == 1000
    assert (
        f"T-7\t{list(read_lines(shared_data / 'multi30k_de-en/test.en'))[7]}\n"
        in output
    )
    (tmp_path / "input").write_text("Ein Mann.\n")
    assert "S-0\t▁Ein ▁Mann .\n" in run(
        f"fairseq-interactive {model} --input {tmp_path / 'input'}"
    )


@pytest.fixture(scope="module")
def multilingual(tmp_path_factory, shared_data):
    folder = tmp_path_factory.mktemp("multilingual")
    return folder, example(folder, shared_data, "multilingual")


@pytest.mark.xdist_group("binarized")
def test_the_multilingual_example_from_raw_text(tmp_path, multilingual):
    _, task = multilingual
    train(
        f"{task} {TRANSFORMER} --max-tokens 1000 --max-update 300", tmp_path / "model"
    )
    for split, margin in ("valid_news", 0.3), ("valid_french", 1):
        assert (
            last(tmp_path / "model", "loss", split) < unigram_bits(task, split) - margin
        )


def test_the_language_model_example(tmp_path, shared_data):
    task = f"{example(tmp_path, shared_data, 'language_model')} --tokens-per-sample 64"
    recipe = tmp_path / "language_model.yaml"  # fairseq-eval-lm is slow.
    short = "valid.en, slice: {stop: 0.1, shuffle: true}"
    recipe.write_text(recipe.read_text().replace("valid.en", short))
    model = (
        "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 32 "
        "--decoder-ffn-embed-dim 64 --decoder-attention-heads 2"
    )
    train(f"{task} {model} --max-tokens 1024 --max-update 250", tmp_path / "model")
    loss = last(tmp_path / "model", "loss")
    assert loss < unigram_bits(task) - 0.8
    evaluate = (
        f"fairseq-eval-lm {task} --user-dir {PLUGIN} "
        f"--path {tmp_path / 'model/checkpoint_last.pt'} --gen-subset valid "
        "--max-tokens 4096"
    )
    found = [
        re.search(
            r"Evaluated ([\d,]+) tokens(?s:.*)Loss \(base 2\): ([\d.]+)",
            run(f"{evaluate} {more}"),
        )
        for more in ("", "--context-window 16")
    ]
    assert float(found[0][2]) == pytest.approx(loss, abs=0.002)
    assert found[0][1] == found[1][1]
    epoch = batches(set_up(task), max_tokens=8000)
    wiki = sum(
        int(b["net_input"]["src_lengths"][b["corpus"] == 0].sum()) for b in epoch
    )
    assert wiki / sum(b["ntokens"] for b in epoch) == pytest.approx(0.7, abs=0.005)


CLASSIFIER = (
    f"{ROBERTA} --criterion sentence_prediction --init-token 0 --separator-token 2 "
    "--max-tokens 1000"
)


def test_the_classifier_example(tmp_path, shared_data):
    task = example(tmp_path, shared_data, "classifier")
    seen = train(f"{task} {CLASSIFIER} --max-epoch 10", tmp_path / "model")
    assert len(rows_of(seen, 1)) == 2772
    accuracy = last(tmp_path / "model", "accuracy")
    assert accuracy > 25  # One class in 77 is 1.3%.
    (tmp_path / "only.yaml").write_text(
        (tmp_path / "classifier.yaml").read_text().replace("train:", "test:")
    )
    output = run(
        f"fairseq-validate {task} --recipe {tmp_path / 'only.yaml'} "
        f"--user-dir {PLUGIN} --max-tokens 1000 "
        f"--path {tmp_path / 'model/checkpoint_last.pt'} --log-format json"
    )
    assert float(logged(output)[0]["valid_accuracy"]) == accuracy


def test_the_regression_example(tmp_path, shared_data):
    task = example(tmp_path, shared_data, "regression")
    seen = train(
        f"{task} {CLASSIFIER} --regression-target --max-epoch 1", tmp_path / "model"
    )
    assert len(rows_of(seen)) == 2500
    assert rows_of(seen)[0]["source"].count(2) == 3
    assert math.isfinite(last(tmp_path / "model", "loss"))


@pytest.fixture(scope="module")
def binarized(multilingual, shared_data):
    """The four corpora as fairseq-preprocess leaves them, and a recipe for them."""
    folder, _ = multilingual
    tokenizer = make_tokenizer(folder / "multilingual/spm.model")
    recipe = (folder / "multilingual.yaml").read_text()
    for name, source in PAIRS.items():
        pair = source[-5:].split("-")
        for split in ("train", "valid"):
            for language in pair:
                lines = list(read_lines(shared_data / source / f"{split}.{language}"))
                pieces = "".join(" ".join(row) + "\n" for row in tokenizer.split(lines))
                (folder / f"{split}.{language}").write_text(pieces)
        run(
            f"fairseq-preprocess -s {pair[0]} -t en --trainpref train "
            "--validpref valid --srcdict multilingual/dict.en.txt "
            f"--joined-dictionary --destdir {name}",
            cwd=folder,
        )
        recipe = re.sub(f"text: data/{source}/\\w+", f"binarized: {name}", recipe)
    write_recipe(folder, recipe)
    return folder


def arguments(folder):
    return (
        f"{folder / 'multilingual'} --task ext_translation "
        f"--recipe {folder / 'mix.yaml'} -s de -t en"
    )


shares = st.integers(1, 9)
mixes = st.recursive(
    st.sampled_from(list(PAIRS)),
    lambda trees: st.tuples(
        st.sampled_from(["tokens", "tokens", "rows", "ratios"]),
        st.lists(st.tuples(trees, shares), min_size=2, max_size=3),
    ),
    max_leaves=6,
)


def node_of(tree):
    if isinstance(tree, str):
        return {"binarized": tree, "pair": PAIRS[tree][-5:]}
    kind, members = tree
    key = "ratio" if kind == "ratios" else "weight"
    corpora = {
        f"m{n}": {**node_of(t), key: share / 4} for n, (t, share) in enumerate(members)
    }
    return {"corpora": corpora, **({} if kind == "ratios" else {"weight_by": kind})}


def check_shares(tree, counts, everything):
    """Return a node's rows and tokens, having checked the shares below it."""
    if isinstance(tree, str):
        return next(counts)
    kind, members = tree
    found = np.array([check_shares(t, counts, everything) for t, _ in members])
    wanted = np.array([share for _, share in members]) / sum(
        share for _, share in members
    )
    if kind == "rows":
        assert np.abs(found[:, 0] - wanted * found[:, 0].sum()).max() < 1
    if kind == "tokens":
        assert (
            np.abs(found[:, 1] - wanted * found[:, 1].sum()).max() < 0.005 * everything
        )
    return found.sum(axis=0)


@pytest.mark.xdist_group("binarized")
@settings(max_examples=10)
@given(
    st.lists(st.tuples(mixes, shares), min_size=2, max_size=3),
    st.sampled_from([30, 1000]),
    st.integers(1, 4),
)
def test_random_nested_mixes_hold_their_shares_in_the_batches(
    binarized, members, limit, epoch
):
    tree = ("tokens", members)
    recipe = write_recipe(
        binarized,
        json.dumps({"train": {**node_of(tree), "epoch_size": 8000}}),
        "random.yaml",
    )
    task = set_up(f"{arguments(binarized)} --recipe {recipe}")
    itr = iterator(task, max_tokens=4096, max_positions=(limit, limit), epoch=epoch)
    counts = torch.zeros(len(task.dataset("train").corpus_names), 2, dtype=torch.long)
    for batch in itr.next_epoch_itr():
        tokens = batch["target"].ne(1).sum(1)
        counts.index_add_(
            0, batch["corpus"], torch.stack([torch.ones_like(tokens), tokens], 1)
        )
    assert check_shares(tree, iter(counts.numpy()), int(counts[:, 1].sum()))[0] == 8000
    figures = itr.planner.figures(itr.plan, []).values()
    assert [[f["rows"], f["tokens"]] for f in figures] == counts.tolist()


def test_compact_batches_of_multi30k_are_97_percent_real_tokens(tmp_path, shared_data):
    recipe = write_recipe(
        tmp_path, f"train: {{text: {shared_data / 'multi30k_de-en/train'}}}"
    )
    vocab.main(
        ["--recipe", str(recipe), "--dest", str(tmp_path), "-s", "de", "-t", "en"]
    )
    task = set_up(f"{tmp_path} --task ext_translation --recipe {recipe} -s de -t en")
    sides = [
        side
        for b in batches(task, max_tokens=4096)
        for side in (b["target"], b["net_input"]["src_tokens"])
    ]
    assert (
        sum(int(side.ne(1).sum()) for side in sides)
        / sum(side.numel() for side in sides)
        >= 0.97
    )
