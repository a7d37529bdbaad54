"""Rows in the layouts of released models. tests/adopt trains and decodes them."""

import pytest
import torch
from fairseq.data import Dictionary

from fairseq_ext.tasks.text.tagging import with_neighbours
from support.corpora import assert_same, batches, set_up, write_recipe, write_rows
from support.stand_ins import stock_task


def text_task(folder, recipe, source="w1 w2\n", target="w3\n"):
    (folder / "few.de").write_text(source)
    (folder / "few.en").write_text(target)
    path = write_recipe(folder, recipe)
    return set_up(f"{folder / 'a'} --task ext_translation --recipe {path}")


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("m2m", ["__de__ w1 w2 </s>", "__en__ w3 </s>", "</s> __en__ w3"]),
        ("mbart", ["w1 w2 </s> __de__", "w3 </s> __en__", "__en__ w3 </s>"]),
    ],
)
def test_each_layout_puts_its_tags_in_their_places(folder, layout, expected):
    task = text_task(folder, f"language_tags: {layout}\ntrain: {{text: few}}")
    [batch] = batches(task)
    inputs = batch["net_input"]
    rows = inputs["src_tokens"], batch["target"], inputs["prev_output_tokens"]
    assert [" ".join(task.tgt_dict[i] for i in row[0]) for row in rows] == expected


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--left-pad-target"])
def test_mbarts_batches_are_those_of_its_stock_task(folder, task_for, flags):
    stock = set_up(f"{folder / 'a'} {stock_task('mbart', 'de-en')} {flags}")
    stock.load_dataset("train")
    for path in folder.glob("a/dict.*"):
        stock.src_dict.save(str(path))
        path.write_text(path.read_text().replace("__", "~"))
    task = task_for("language_tags: mbart\ntrain: {binarized: a}", flags)
    found = batches(task)
    for batch in found:
        rows = stock.dataset("train")
        expected = rows.collater([rows[i] for i in batch["id"].tolist()])
        order = expected["id"].argsort()[batch["id"].argsort().argsort()]
        for name, tensor in expected["net_input"].items():
            assert_same(batch["net_input"][name], tensor[order])
        assert_same(batch["target"], expected["target"][order])
    assert sum(batch["nsentences"] for batch in found) == 120


def test_imitating_mbart_with_a_map_points_to_its_layout(task_for, caplog):
    step = "append: {field: target, token: '[en]', after_eos: true}"
    task_for(f"train: {{binarized: a, map: [{step}]}}")
    assert "write `language_tags: mbart`" in caplog.text


def test_a_layout_stands_alone(task_for):
    with pytest.raises(ValueError, match="each stands alone"):
        task_for("language_tags: [m2m, target]\ntrain: {binarized: a}")


@pytest.mark.parametrize(
    "node",
    [
        "text: few, pair: en-de",
        "records: few.csv, pair: en-de",
        "text: few, map: [swap]",
        "binarized: x, pair: en-de",
        "binarized: x, pair: en-de, remap: true",
    ],
)
def test_with_two_dictionaries_a_language_keeps_its_side(folder, node):
    for language in ("de", "en"):
        write_rows(folder / f"x/train.en-de.{language}", [torch.tensor([4, 2])])
        for name in "ax":
            (folder / f"{name}/dict.{language}.txt").write_text(f"{language}1 1\n")
    (folder / "few.csv").write_text("source,target\nen1,de1\n")
    task = text_task(folder, f"train: {{{node}}}", "de1\n", "en1\n")
    with pytest.raises(ValueError, match="dictionar"):
        task.load_dataset("train")


def test_remapped_rows_end_in_eos_though_its_name_is_overwritten(folder, task_for):
    for language in ("de", "en"):
        (folder / f"a/dict.{language}.txt").write_text(
            "w1 1\nw0 1\n</s> 9 #fairseq:overwrite\n<unk> 9 #fairseq:overwrite\n"
        )
        write_rows(folder / f"b/train.de-en.{language}", [torch.tensor([4, 5, 3, 2])])
    [batch] = batches(task_for("train: {binarized: b, remap: true}"))
    eos = Dictionary.load(str(folder / "a/dict.en.txt")).eos()
    assert batch["target"].tolist() == [[5, 4, 3, eos]]


def test_only_the_run_of_tags_around_a_known_one_is_hidden():
    symbols = ["<s>", "[sic]", "word", "[de_DE]", "[en_XX]", "[fr_XX]", "<mask>"]
    assert with_neighbours([4], symbols) == {3, 4, 5}
    assert with_neighbours([5], symbols[:-1]) == {3, 4, 5}
