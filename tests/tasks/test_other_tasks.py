"""Masked LM, denoising and speech, beside their stock tasks."""

import sys
from collections import Counter

import pytest
import soundfile

from fairseq_ext import register_recipe_task
from fairseq_ext.cli import vocab
from fairseq_ext.samples.seeding import seeded
from support.commands import ROBERTA, TRANSFORMER, rows_of, train, updates
from support.corpora import (
    assert_same,
    batches,
    iterator,
    set_up,
    write_lines,
    write_recipe,
)
from support.speech import WAV2VEC, write_speech

pytestmark = pytest.mark.slow

S2T = (
    "--arch s2t_transformer_s --encoder-layers 1 --decoder-layers 1 "
    "--encoder-embed-dim 16 --encoder-ffn-embed-dim 16 --conv-channels 16 "
    "--max-tokens 120"
)
BART = TRANSFORMER.replace("transformer", "bart_base")
FLAGS = {
    "masked_lm": (
        f"{ROBERTA} --criterion masked_lm --tokens-per-sample 48 --max-tokens 300"
    ),
    "denoising": f"{BART} --tokens-per-sample 48 --max-tokens 300 --mask 0.3 "
    "--insert 0.1 --replace-length 1 --permute-sentences 1 --sample-break-mode eos",
    "speech_to_text": S2T,
    "audio_pretraining": WAV2VEC,
}


def write_text(folder, name, path, rows):
    lines = [
        line for line in path.read_text().splitlines() if 3 < len(line.split()) < 40
    ]
    (folder / f"{name}.txt").write_text("\n".join(lines[:rows]))


@pytest.fixture(params=FLAGS)
def case(request, tmp_path):
    """A task's name, and its arguments for two corpora at 60:40 by tokens."""
    task = request.param
    nodes = ["task: big", "task: small"]
    if task in ("masked_lm", "denoising"):
        data = request.getfixturevalue("shared_data")
        write_text(tmp_path, "big", data / "multi30k_de-en/train.en", 260)
        write_text(tmp_path, "small", data / "ntrex_de-en/train.en", 60)
        nodes = ["text: big.txt", "text: small.txt, slice: {start: 2}"]
    else:
        write_speech(tmp_path / "big", task, 70)
        write_speech(tmp_path / "small", task, 20)
    recipe = write_recipe(
        tmp_path,
        "allow: [leaks]\n"
        f"train: {{weight_by: tokens, corpora: {{big: {{{nodes[0]}, weight: 60}}, "
        f"small: {{{nodes[1]}, weight: 40}}}}}}\nvalid: {{{nodes[1]}}}",
    )
    if task in ("masked_lm", "denoising"):
        vocab.main(
            [
                "--recipe",
                str(recipe),
                "--dest",
                str(tmp_path / "big"),
                "--task",
                f"ext_{task}",
            ]
        )
    return task, f"{tmp_path / 'big'} --task ext_{task} --recipe {recipe} {FLAGS[task]}"


def test_two_ranks_then_one_get_the_shares_and_the_same_noise(tmp_path, case):
    task, flags = case
    whole = train(f"{flags} --max-epoch 2", tmp_path / "whole")
    first = train(
        f"{flags} --max-update 3 --num-workers 2", tmp_path / "parts", ranks=2
    )
    assert (updates(tmp_path / "parts"), len(first)) == (3, 6)
    rest = train(f"{flags} --max-epoch 2 --num-workers 1", tmp_path / "parts")
    assert rows_of(first + rest) == rows_of(whole)
    for epoch in (1, 2):
        tokens = Counter()
        for row in rows_of(whole, epoch):
            tokens[row["corpus"]] += (
                len(row["target"]) if task == "denoising" else row["length"]
            )
        # One row of the speech corpora is a hundredth of an epoch.
        margin = 0.005 if task in ("masked_lm", "denoising") else 0.015
        assert tokens[0] / tokens.total() == pytest.approx(0.6, abs=margin)
    noise = [{str(row["source"]) for row in rows_of(whole, epoch)} for epoch in (1, 2)]
    assert len(noise[0] & noise[1]) < len(noise[0]) / 2


@pytest.mark.parametrize("task", FLAGS)
def test_one_corpus_gives_the_stock_tasks_samples(tmp_path, task):
    nodes = ["task: data"]
    if task in ("masked_lm", "denoising"):
        write_lines(tmp_path / "data", 60)
        nodes += ["binarized: data", "binarized: data, slice: {start: 0}"]
    else:
        write_speech(tmp_path / "data", task, 12)
        (tmp_path / "data/config.yaml").write_text("input_feat_per_channel: 8")
    flags = f"{tmp_path / 'data'} {FLAGS[task]}"
    if task == "denoising":  # Its noise comes from torch's global generator.
        flags += (
            " --mask 0 --insert 0 --permute-sentences 0 --rotate 0 "
            "--sample-break-mode complete"
        )
    stock = set_up(f"{flags} --task {task}")
    stock.load_dataset("train")
    expected = stock.dataset("train")
    expected.set_epoch(1)
    for node in nodes:
        recipe = write_recipe(tmp_path, f"train: {{{node}}}")
        found = set_up(f"{flags} --task ext_{task} --recipe {recipe}").load_dataset(
            "train"
        )
        rows = list(range(len(expected)))
        assert len(found) == len(expected)
        with seeded(0):
            ours = found.collater(found.__getitems__(rows))
        with seeded(0):
            theirs = expected.collater([expected[row] for row in rows])
        if task == "masked_lm" and node != "task: data":  # The masks are our own.
            for batch in ours, theirs:
                target, inputs = batch.pop("target"), batch["net_input"]
                inputs["src_tokens"] = inputs["src_tokens"].where(target == 1, target)
        assert_same(ours, theirs)


@pytest.mark.parametrize("mode", ["none", "complete", "eos"])
@pytest.mark.parametrize(
    "more", ["", "--shorten-method truncate --tokens-per-sample 10"]
)
def test_denoising_reports_true_lengths(tmp_path, mode, more):
    write_lines(tmp_path, 80)
    flags = (
        f"{FLAGS['denoising']} --sample-break-mode {mode} --mask-length span-poisson "
        f"--replace-length -1 {more}"
    )
    task = set_up(f"{tmp_path} --task ext_denoising {flags}")
    dataset = task.load_dataset("train")
    assert dataset.sizes[:, 1].tolist() == [len(sample["target"]) for sample in dataset]
    assert (
        max(batch["net_input"]["src_tokens"].numel() for batch in batches(task)) <= 200
    )


@pytest.mark.parametrize(
    ("task", "fault", "message"),
    [
        ("speech_to_text", {"bands": 6}, "have size 6"),
        (
            "speech_to_text",
            {"dict.txt": "w1 1\nw0 1\n"},
            "dictionary in .*odd is not that in",
        ),
        (
            "speech_to_text",
            {"config.yaml": "use_audio_input: true\ninput_feat_per_channel: 8"},
            "use_audio_input",
        ),
    ],
)
def test_folders_that_disagree_are_refused_by_name(tmp_path, task, fault, message):
    files = {name: fault.pop(name) for name in list(fault) if "." in name}
    write_speech(tmp_path / "good", task, 4)
    write_speech(tmp_path / "odd", task, 4, **fault)
    for name, text in files.items():
        (tmp_path / "odd" / name).write_text(text)
    recipe = write_recipe(
        tmp_path, "train: {corpora: {good: {task: good}, odd: {task: odd}}}"
    )
    task = set_up(
        f"{tmp_path / 'good'} --task ext_{task} --recipe {recipe} {FLAGS[task]}"
    )
    with pytest.raises(ValueError, match=f"corpus 'odd'.*{message}"):
        task.load_dataset("train")


def test_hours_and_skipped_clips_are_reported(tmp_path):
    write_speech(tmp_path / "a", "audio_pretraining", 20)
    lengths = [soundfile.info(path).frames for path in (tmp_path / "a").glob("*.wav")]
    recipe = write_recipe(tmp_path, "train: {task: a}")
    flags = (
        f"--task ext_audio_pretraining --recipe {recipe} {WAV2VEC} "
        "--min-sample-size 2000"
    )
    itr = iterator(set_up(f"{tmp_path} {flags}"), max_tokens=9000)
    figures = itr.planner.figures(itr.plan, [])["train"]
    assert figures["hours"] == pytest.approx(
        sum(n for n in lengths if n >= 2000) / 16_000 / 3600
    )
    assert (
        figures["drops"]["min_sample_size"]["rows"]
        == sum(n < 2000 for n in lengths)
        > 0
    )


def test_a_missing_audio_library_gets_its_install_command(tmp_path, monkeypatch):
    write_speech(tmp_path / "a", "audio_pretraining", 2)
    recipe = write_recipe(tmp_path, "train: {task: a}")
    task = set_up(
        f"{tmp_path} --task ext_audio_pretraining --recipe {recipe} {WAV2VEC}"
    )
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match="pip install soundfile"):
        task.load_dataset("train")


@pytest.mark.parametrize("node", ["binarized", "task"])
def test_masking_whole_words(tmp_path, node):
    write_lines(tmp_path, 30)
    (tmp_path / "text").write_text("w1 w2\n")
    recipe = write_recipe(tmp_path, "tokenizer: m\ntrain: {text: text}")
    vocab.main(
        f"--recipe {recipe} --dest {tmp_path}/x --task ext_masked_lm "
        "--sentencepiece 7".split()
    )
    write_recipe(tmp_path, f"train: {{{node}: .}}")
    flags = (
        f"{tmp_path} --task ext_masked_lm --recipe {recipe} {FLAGS['masked_lm']} "
        "--mask-whole-words"
    )
    if node == "task":
        with pytest.raises(ValueError, match="needs --bpe"):
            set_up(flags).load_dataset("train")
    task = set_up(f"{flags} --bpe sentencepiece --sentencepiece-model {tmp_path}/m")
    # No symbol begins with the mark of a new word, so a sentence is masked as one.
    masked = [row["target"].ne(1).sum() for row in task.load_dataset("train")]
    assert max(masked) > 0 and any(count >= 4 for count in masked)


@pytest.mark.parametrize("task", ["language_modeling", "masked_lm", "denoising"])
def test_the_dictionary_is_read_as_people_save_it(tmp_path, task):
    (tmp_path / "dict.txt").write_bytes("a 2\r\nb 1\r\n\r\n".encode("utf-8-sig"))
    assert (
        set_up(f"{tmp_path} --task ext_{task} --arch roberta").source_dictionary.index(
            "a"
        )
        == 4
    )
    (tmp_path / "dict.txt").write_text("a 2\nb 1\na 1\n")
    with pytest.raises(ValueError, match="dict.txt.* 1 and 3"):
        set_up(f"{tmp_path} --task ext_{task} --arch roberta")


def test_a_name_can_be_registered_once():
    with pytest.raises(ValueError, match="already a task"):
        register_recipe_task("ext_translation", "translation")
    with pytest.raises(TypeError, match="must be a fairseq task"):
        register_recipe_task("other", "no_such_task")
