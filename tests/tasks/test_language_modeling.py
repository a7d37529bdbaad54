import pytest
import torch

from fairseq_ext.planning.stock_order import stock_habits
from support.corpora import (
    assert_same,
    batches,
    make_dictionary,
    sentences,
    set_up,
    write_lines,
    write_recipe,
    write_rows,
)

pytestmark = pytest.mark.slow

MODES = ["none", "complete", "complete_doc", "eos"]


def tasks_on(folder, flags, recipe="train: {binarized: .}"):
    flags = f"{folder} --arch transformer_lm {flags}"
    ours = f"--task ext_language_modeling --recipe {write_recipe(folder, recipe)}"
    return set_up(f"{flags} {ours} --batch-order stock"), set_up(
        f"{flags} --task language_modeling"
    )


@pytest.mark.parametrize("more", ["", "--add-bos-token", "--pad-to-fixed-length"])
@pytest.mark.parametrize("mode", MODES)
def test_blocks_are_stocks(tmp_path, mode, more):
    write_lines(tmp_path, 1)
    rows = [row if n % 7 else torch.tensor([2]) for n, row in enumerate(sentences(90))]
    write_rows(tmp_path / "train", rows)
    ours, stock = tasks_on(
        tmp_path, f"--sample-break-mode {mode} --tokens-per-sample 24 {more}"
    )
    stock.load_dataset("train")
    expected, found = stock.dataset("train"), ours.load_dataset("train")
    assert_same(list(found), [expected[i] for i in range(len(expected))])
    if not more:
        expected, found = batches(stock), batches(ours)
        assert len(found) - len(expected) <= stock_habits().drops_odd_batch
        assert_same(found[: len(expected)], expected)
    assert sum(b["nsentences"] for b in batches(ours, max_positions=24)) == len(
        ours.dataset("train")
    )


@pytest.mark.parametrize("mode", MODES)
def test_long_rows_are_cut_not_dropped(tmp_path, mode):
    write_lines(tmp_path, 30, lengths=(4, 70))
    ours, _ = tasks_on(tmp_path, f"--sample-break-mode {mode} --tokens-per-sample 16")
    blocks = list(ours.load_dataset("train"))
    tokens = torch.cat(sentences(30, 0, (4, 70)))
    assert torch.equal(torch.cat([block["target"] for block in blocks]), tokens)
    assert torch.equal(torch.cat([block["source"] for block in blocks]), tokens.roll(1))
    assert sum(batch["ntokens"] for batch in batches(ours, max_positions=16)) == len(
        tokens
    )


def test_blocks_never_span_corpora(tmp_path):
    make_dictionary().save(str(tmp_path / "dict.txt"))
    for name in ("w1", "w2"):
        (tmp_path / name).write_text(f"{name} {name} {name}\n\n" * 11)
    recipe = (
        "train: {corpora: {a: {text: w1, filter: {min_length: 2}}, b: {text: w2, "
        "map: [prepend: <BT>]}}}"
    )
    ours, _ = tasks_on(tmp_path, "--tokens-per-sample 10", recipe)
    blocks = [set(block["target"].tolist()) for block in ours.load_dataset("train")]
    assert [(5 in block, 6 in block) for block in blocks] == [(True, False)] * 5 + [
        (False, True)
    ] * 8


def test_an_endless_source_is_a_block_a_row(tmp_path):
    write_lines(tmp_path, 20)
    recipe = (
        "train: {corpora: {a: {binarized: .}, new: {synthetic: {length: 5}, "
        "epoch_size: 9}}}"
    )
    ours, _ = tasks_on(tmp_path, "--tokens-per-sample 16", recipe)
    *_, last = ours.load_dataset("train")
    assert last["source"].tolist() == [2, *last["target"][:4].tolist()]
    assert (
        sum(int((batch["corpus"] == 1).sum()) for batch in batches(ours, epoch=2)) == 9
    )


@pytest.mark.parametrize(
    ("flags", "node", "message"),
    [
        ("--past-target", "", "--past-target cannot be honoured"),
        ("--shorten-method truncate", "", "--shorten-method cannot be honoured"),
        ("", "map: [word_dropout: 0.1]", "may not change by epoch"),
        ("", "pair: de-en", "is for translation"),
    ],
)
def test_refusals(tmp_path, flags, node, message):
    ours, _ = tasks_on(
        write_lines(tmp_path, 9), flags, f"train: {{binarized: ., {node}}}"
    )
    with pytest.raises(ValueError, match=message):
        ours.load_dataset("train")
