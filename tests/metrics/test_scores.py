"""Accuracy and WER by corpus in validation, and the sums that carry them."""

import json
import math
import pickle

import pytest
import torch
from fairseq import tasks
from fairseq.logging import metrics
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.metrics import sums
from support.commands import ROBERTA, logged, train
from support.corpora import config, iterator, make_dictionary, write_recipe
from support.labelled_speech import CTC, write_clips, write_folder
from support.speech import WAV2VEC


def validation(folder, corpora, line):
    """Return a function that gives an untrained model's metrics on a split.

    `valid` is the mix, and each corpus is also a split of its own.
    """
    mix = ", ".join(f"{name}: {node}" for name, node in corpora.items())
    splits = [f"{split}: {{corpora: {{{mix}}}}}" for split in ("train", "valid")]
    splits += [f"valid_{name}: {node}" for name, node in corpora.items()]
    recipe = write_recipe(folder, "\n".join(["allow: [leaks]", *splits]))
    cfg = config(f"{line} --recipe {recipe} --corpus-metrics")
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(0)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)

    def validate(split, max_tokens=200):
        with metrics.aggregate(new_root=True) as meters:
            epoch = iterator(task, split, max_tokens=max_tokens)
            for batch in epoch.next_epoch_itr(shuffle=False):
                log = task.valid_step(batch, model, criterion)[2]
                task.reduce_metrics([log], criterion)
        return meters.get_smoothed_values()

    return validate


def assert_is_of_each_corpus_alone(validate, score, **limit):
    mixed = validate("valid", **limit)
    alone = [float(validate(f"valid_{name}", **limit)[score]) for name in "ab"]
    assert [mixed[f"{score}/{name}"] for name in "ab"] == pytest.approx(alone, abs=0.06)
    assert mixed[f"mean_{score}"] == pytest.approx(sum(alone) / 2, abs=0.06)
    assert abs(mixed[f"mean_{score}"] - mixed[score]) > 0.5  # The sizes differ.


def classifier(folder):
    for name, size, step in ("a", 30, 2), ("b", 12, 4):
        rows = [f"{'w1 ' * (1 + n % 3)}w{n},{int(n % step == 0)}" for n in range(size)]
        (folder / f"{name}.csv").write_text("\n".join(["t,y", *rows]))
    make_dictionary().save(str(folder / "dict.txt"))
    corpora = {
        n: f"{{records: {n}.csv, fields: {{input0: t, label: y}}}}" for n in "ab"
    }
    task = "--task ext_sentence_prediction --criterion sentence_prediction"
    return corpora, f"{folder} {task} --num-classes 2 {ROBERTA}"


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--one-corpus-batches"])
def test_a_classifier_has_each_corpus_accuracy(tmp_path, flags):
    corpora, line = classifier(tmp_path)
    validate = validation(tmp_path, corpora, f"{line} {flags}")
    assert_is_of_each_corpus_alone(validate, "accuracy", max_tokens=40)


@pytest.mark.slow
def test_two_ranks_choose_the_best_checkpoint_by_mean_accuracy(tmp_path):
    corpora, line = classifier(tmp_path)
    validation(tmp_path, corpora, line)
    train(
        f"{line} --recipe {tmp_path}/mix.yaml --corpus-metrics --batch-size 6 "
        "--max-update 1 --best-checkpoint-metric mean_accuracy "
        "--maximize-best-checkpoint-metric",
        tmp_path / "model",
        ranks=2,
    )
    log = (tmp_path / "model/log").read_text()
    mixed = logged(log)[-1]
    alone = [float(logged(log, f"valid_{n}")[-1][f"valid_{n}_accuracy"]) for n in "ab"]
    found = [float(mixed[f"valid_accuracy/{name}"]) for name in "ab"]
    assert found == pytest.approx(alone, abs=0.06)
    assert f"score {mixed['valid_mean_accuracy']}" in log


@pytest.mark.slow
def test_ctc_has_each_corpus_word_error_rate(tmp_path):
    for name, rows in ("a", 7), ("b", 2):  # Padding would change a clip's letters.
        write_folder(tmp_path / name, 3)
        write_clips(tmp_path / name, [2000] * rows, split="valid")
    train(
        f"{tmp_path}/a --task audio_pretraining {WAV2VEC} --max-update 1 "
        "--disable-validation --required-batch-size-multiple 1",
        tmp_path / "pretrained",
    )
    line = (
        f"{tmp_path}/a --task ext_audio_finetuning {CTC} "
        f"--w2v-path {tmp_path}/pretrained/checkpoint_last.pt"
    )
    corpora = {name: f"{{task: {name}}}" for name in "ab"}
    for flags in ("", "--one-corpus-batches"):
        validate = validation(tmp_path, corpora, f"{line} {flags}")
        assert_is_of_each_corpus_alone(validate, "wer", max_tokens=10_000)


@pytest.mark.slow
def test_a_language_models_padded_prompt_counts_for_no_corpus(tmp_path):
    rows = [{"ask": "w1 w2 w3 w4 w5 w6", "say": f"w{n} w7"} for n in range(10)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "plain.txt").write_text("w1 w2 w3 w4 w5 w6 w7 w8\n" * 10)
    make_dictionary().save(str(tmp_path / "dict.txt"))
    corpora = {
        "a": "{records: chat.jsonl, fields: {prompt: ask, response: say}}",
        "b": "{text: plain.txt}",
    }
    line = (
        f"{tmp_path} --task ext_language_modeling --arch lstm_lm --decoder-embed-dim 8 "
        "--decoder-hidden-size 8 --decoder-out-embed-dim 8 --tokens-per-sample 16 "
        "--sample-break-mode eos"
    )
    for flags in ("", "--one-corpus-batches"):
        stats = validation(tmp_path, corpora, f"{line} {flags}")("valid")
        assert stats["share/a"] == pytest.approx(3 / (3 + 9))
        uniform = math.log2(len(make_dictionary()))
        assert stats["nll_loss/a"] == pytest.approx(uniform, abs=0.3)
        total = sum(stats[f"share/{n}"] * stats[f"nll_loss/{n}"] for n in "ab")
        assert total == pytest.approx(stats["loss"], abs=2e-3)


tables = st.lists(st.lists(st.integers(0, 2), min_size=6, max_size=6), min_size=1)


@given(tables)
def test_packed_sums_add_up_as_tensors_do(batches):
    dense = [torch.tensor(batch).view(3, 2).float() for batch in batches]
    logs = [{sums.LOSS: sums.packed(table)} for table in dense]
    # fairseq pickles such logs, and fairseq-validate may print them as JSON.
    logs = json.loads(json.dumps(pickle.loads(pickle.dumps(logs))))
    assert torch.equal(sums.total([*logs, {}], sums.LOSS, 3), sum(dense).double())
