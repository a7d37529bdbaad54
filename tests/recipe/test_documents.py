"""For language models a record is a document, as in plain text with blank lines."""

import json

import pytest
import torch

from support.commands import rows_of, train
from support.corpora import assert_same, batches, make_dictionary, write_recipe
from support.raw import RawFolder

pytestmark = pytest.mark.slow

LANGUAGE_MODEL = "--task ext_language_modeling --arch lstm_lm --tokens-per-sample 8"
MASKED = "--task ext_masked_lm --arch roberta --tokens-per-sample 8"
RECORDS = "train: {records: a.jsonl, fields: {text: text}%s}"


@pytest.fixture
def write(tmp_path):
    def write(*texts):
        rows = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        lines = [[line for line in text.splitlines() if line] for text in texts]
        plain = "".join("\n".join(document) + "\n\n" for document in lines)
        return RawFolder(tmp_path).write({"a.jsonl": rows, "a.txt": plain})

    return write


def blocks(task):
    words = task.source_dictionary
    return [" ".join(words[n] for n in row["target"]) for row in task.dataset("train")]


def test_each_record_is_a_block_with_its_lines(write):
    raw = write("a a\na\n\na", "b b\nb")
    task = raw.task(RECORDS % "", f"{LANGUAGE_MODEL} --sample-break-mode complete_doc")
    assert blocks(task) == ["a a </s> a </s> a </s>", "b b </s> b </s>"]


@pytest.mark.parametrize("mode", ["none", "complete", "complete_doc"])
@pytest.mark.parametrize("task", [LANGUAGE_MODEL, MASKED], ids=["causal", "masked"])
def test_records_give_the_batches_of_the_same_documents_as_text(write, task, mode):
    raw = write("a b\r\nc d e\nf g h\n", "i", "j k l\n\nm n o p")
    flags = f"{task} --sample-break-mode {mode}"
    ours, plain = (raw.task(r, flags) for r in (RECORDS % "", "train: {text: a.txt}"))
    if task == MASKED:  # The noise differs, for it depends on more than the rows.
        assert (
            ours.dataset("train").sizes.tolist()
            == plain.dataset("train").sizes.tolist()
        )
    else:
        assert_same(batches(ours), batches(plain))


def test_where_each_line_is_a_block_there_are_no_blank_ones(write):
    task = write("a\nb", "c").task(
        RECORDS % "", f"{LANGUAGE_MODEL} --sample-break-mode eos"
    )
    assert blocks(task) == ["a </s>", "b </s>", "c </s>"]


def test_slices_and_unique_take_or_leave_a_document_whole(write):
    raw = write("z\nz", "a\nb", "a\nc", "a\nb")
    recipe = RECORDS % ", slice: {start: 1}, filter: {unique: true}"
    task = raw.task(recipe, f"{LANGUAGE_MODEL} --sample-break-mode complete_doc")
    assert blocks(task) == ["a </s> b </s>", "a </s> c </s>"]


def test_documents_can_be_turned_off(write):
    task = write("a\nb", "c").task(RECORDS % ", documents: false", LANGUAGE_MODEL)
    assert blocks(task) == ["a b </s> c </s>"]


@pytest.mark.parametrize("mode", ["complete", "complete_doc", "eos"])
@pytest.mark.parametrize("words", [20, 21])
def test_a_masked_model_cuts_a_long_record_and_loses_no_word(write, mode, words):
    unmasked = "--leave-unmasked-prob 1 --random-token-prob 0"
    flags = f"{MASKED} --sample-break-mode {mode} {unmasked}"
    task = write("a " * words, "b").task(RECORDS % "", flags)
    found = [batch["net_input"]["src_tokens"] for batch in batches(task)]
    assert max(tokens.shape[1] for tokens in found) <= 8
    word = task.source_dictionary.index("a")
    assert sum(int(tokens.eq(word).sum()) for tokens in found) == words


def test_a_run_from_before_documents_goes_on_with_its_lines(tmp_path):
    """Such a checkpoint is as `documents: false` makes it, but has no model card."""
    rows = [json.dumps({"text": f"w{n} w1\nw2 w{n}"}) for n in range(40)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    make_dictionary().save(str(tmp_path / "dict.txt"))
    recipe = write_recipe(tmp_path, RECORDS % ", documents: false")
    flags = (
        f"{tmp_path} {LANGUAGE_MODEL} --recipe {recipe} --max-tokens 16 "
        "--decoder-embed-dim 8 --decoder-hidden-size 8 --decoder-out-embed-dim 8 "
        "--disable-validation --max-update"
    )
    unbroken = train(f"{flags} 6", tmp_path / "unbroken")
    seen = train(f"{flags} 2", tmp_path / "old")
    state = torch.load(path := tmp_path / "old/checkpoint_last.pt", weights_only=False)
    del state["task_state"]["fairseq_ext_model"]
    torch.save(state, path)
    write_recipe(tmp_path, RECORDS % "")
    for updates in 4, 6:
        seen += train(f"{flags} {updates}", tmp_path / "old")
    assert rows_of(seen) == rows_of(unbroken)
    tuned = train(f"{flags} 2 --finetune-from-model {path}", tmp_path / "tuned")
    assert rows_of(tuned) != rows_of(seen[:2])
