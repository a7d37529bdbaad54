"""Faults of fairseq that show only with other flags, versions or sizes than usual."""

import math
import re
import shlex
import struct
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from fairseq import options
from fairseq.data import indexed_dataset
from fairseq.logging import metrics
from fairseq.ngram_repeat_block import NGramRepeatBlock
from hypothesis import given
from hypothesis import strategies as st

from compat.stock import TRAIN, TRANSFORMER, run
from fairseq_ext import BinarizedDataset
from support.corpora import batches, set_up


@pytest.mark.slow
@pytest.mark.parametrize(
    "version", ["2.8.0a0+5228986", "2.9.0rc1", "2.9.0.dev20250701+cu128"]
)
def test_an_early_version_of_torch_trains(folder, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    for name in ("modules.transformer_layer", "models.transformer.transformer_encoder"):
        monkeypatch.setattr(sys.modules[f"fairseq.{name}"], "torch", torch)
    task, model = task_and_model(f"{folder / 'a'} --task ext_translation")
    model(**batches(task)[0]["net_input"])[0].sum().backward()
    assert model.encoder.layers[0].fc1.weight.grad.any()
    assert torch.__version__ == version


def task_and_model(line, arch="transformer"):
    line = f"{line} --arch {arch} {TRANSFORMER}"
    task = set_up(line)
    args = options.parse_args_and_arch(options.get_training_parser(), shlex.split(line))
    return task, task.build_model(args)


@pytest.mark.slow
@pytest.mark.parametrize("beam", [2, 5])
def test_eval_bleu_does_not_change_what_bart_computes(folder, beam):
    found = []
    for flags in ("", f"--eval-bleu --eval-bleu-args '{{\"beam\":{beam}}}'"):
        torch.manual_seed(0)
        task, model = task_and_model(f"{folder / 'a'} {flags}", "bart_base")
        found.append(model.eval()(**batches(task)[0]["net_input"])[0])
    assert torch.equal(*found)


@given(st.lists(st.integers(4, 6), max_size=9), st.integers(1, 4))
def test_exactly_the_tokens_that_would_repeat_an_ngram_are_blocked(written, size):
    tokens = torch.tensor([[2, *written, 1, 1, 1]])
    blocker = NGramRepeatBlock(size, use_extension=False)
    scores = blocker(tokens, torch.zeros(1, 7), 1, 1, len(written))
    seen = [written[at : at + size] for at in range(len(written) - size + 1)]
    expected = [[*written, token][-size:] in seen for token in range(7)]
    assert (scores[0] == -math.inf).tolist() == expected


def test_the_blocker_still_compiles():
    blocker = torch.jit.script(NGramRepeatBlock(2, use_extension=False))
    scores = blocker(torch.tensor([[2, 4, 5, 4, 1]]), torch.zeros(1, 6), 1, 1, 3)
    assert scores.isinf().nonzero().tolist() == [[0, 5]]


@pytest.mark.slow
def test_empty_hypotheses_score_0_and_no_bigram_repeats(stock_data, tmp_path):
    data = f"{stock_data}/pairs --max-tokens 100"
    at_once = '{"beam": 1, "max_len_b": 0, "min_len": 0}'
    output = run(
        "train",
        f"{data} --arch transformer {TRANSFORMER} {TRAIN} --max-update 1 --eval-bleu "
        f"--eval-bleu-args '{at_once}' --best-checkpoint-metric bleu "
        "--maximize-best-checkpoint-metric",
        cwd=tmp_path,
    )
    assert (
        "| bleu 0 " in output and (tmp_path / "checkpoints/checkpoint_best.pt").exists()
    )

    def repeats(flags):
        decode = "--path checkpoints/checkpoint_best.pt --cpu --min-len 9 --max-len-b 9"
        output = run(
            "generate", f"{data} {decode} --num-workers 0 {flags}", cwd=tmp_path
        )
        rows = [row.split() for row in re.findall(r"^H-\d+\t\S+\t(.*)", output, re.M)]
        return [len(row) - 1 - len(set(pairwise(row))) for row in rows]

    assert any(repeats(""))
    assert set(repeats("--no-repeat-ngram-size 2")) == {0}


@pytest.mark.slow
def test_the_references_of_an_empty_batch_count_towards_the_brevity_penalty(folder):
    task = set_up(f"{folder / 'a'} --task translation --eval-bleu")
    with metrics.aggregate(new_root=True) as meters:
        for words in (0, 10):
            log = {"_bleu_sys_len": words, "_bleu_ref_len": 10, "ntokens": 1}
            for kind in ("counts", "totals"):
                log |= {f"_bleu_{kind}_{order}": words for order in range(4)}
            task.reduce_metrics([{**log, "nsentences": 1}], NoCriterion())
    assert meters.get_smoothed_value("bleu") == round(100 * math.exp(-1), 2)


class NoCriterion:
    @staticmethod
    def reduce_metrics(logging_outputs):
        pass


ROWS, TOKENS = 1100, 2**20


def write_sparse(prefix, offsets):
    """Write 1,100 rows of 2²⁰ tokens, in a file that takes no room."""
    header = struct.pack("<9sQBQ", b"MMIDIDX", 1, 8, ROWS)
    sizes = np.full(ROWS, TOKENS, "<i4")
    prefix.with_suffix(".idx").write_bytes(header + sizes.tobytes() + offsets.tobytes())
    with open(prefix.with_suffix(".bin"), "wb") as file:
        file.seek(2 * ROWS * TOKENS - 4)
        file.write(np.array([7, 2], "<u2").tobytes())


def test_merging_over_two_gibibytes_gives_a_good_index(tmp_path):
    offsets = np.arange(ROWS, dtype="<i8") * 2 * TOKENS
    write_sparse(tmp_path / "part", offsets)
    (tmp_path / "part.bin").write_bytes(b"")  # Only the index is at stake.
    builder = indexed_dataset.make_builder(str(tmp_path / "all.bin"), "mmap", 100)
    builder.merge_file_(str(tmp_path / "part"))
    builder.finalize(str(tmp_path / "all.idx"))
    assert (tmp_path / "all.idx").read_bytes() == (tmp_path / "part.idx").read_bytes()


def test_an_index_whose_offsets_wrapped_round_is_read(tmp_path):
    offsets = np.arange(ROWS, dtype="<i8") * 2 * TOKENS
    write_sparse(tmp_path / "a", offsets.astype("<i4").astype("<i8"))
    assert BinarizedDataset(tmp_path / "a")[ROWS - 1][-2:].tolist() == [7, 2]
    stock = indexed_dataset.MMapIndexedDataset.Index(str(tmp_path / "a.idx"))
    assert stock[ROWS - 1] == (offsets[-1], TOKENS)
