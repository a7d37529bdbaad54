import pytest
import torch

from fairseq_ext.testing import check_dataset
from support.corpora import (
    assert_same,
    batches,
    make_dictionary,
    sentences,
    set_up,
    write_recipe,
    write_rows,
)

pytestmark = pytest.mark.slow

FLAGS = "--arch roberta --criterion sentence_prediction"


@pytest.fixture
def classifier(tmp_path):
    make_dictionary().save(str(tmp_path / "dict.txt"))

    def make(train, valid, flags="", more=""):
        for name, labels in ("train", train), ("valid", valid):
            rows = "".join(f"w{n},{label}\n" for n, label in enumerate(labels))
            (tmp_path / f"{name}.csv").write_text(f"input0,label\n{rows}")
        recipe = write_recipe(
            tmp_path,
            f"train: {{records: train.csv, {more}}}\nvalid: {{records: valid.csv}}",
        )
        return set_up(
            f"{tmp_path} --task ext_sentence_prediction "
            f"--recipe {recipe} {FLAGS} {flags}"
        )

    return make


def labels(task, split):
    dataset = task.load_dataset(split)
    return dataset.collater(list(dataset))["target"].flatten().tolist()


def test_integer_labels_keep_their_numbers(classifier):
    task = classifier([5, 5, 5, 0, 2], [2, "5.0"])
    assert (labels(task, "train"), labels(task, "valid")) == ([5, 5, 5, 0, 2], [2, 5])
    assert task.ext_schema.class_count() == 6
    check_dataset(task.dataset("train"))


def test_names_are_numbered_in_sorted_order_or_as_listed(classifier):
    task = classifier(["pos", "neg", "pos "], ["neg"])
    assert (
        labels(task, "train"),
        labels(task, "valid"),
        task.ext_schema.class_count(),
    ) == (
        [1, 0, 1],
        [0],
        2,
    )
    task = classifier(["pos", "neg"], [2, 0], more="labels: [pos, neg, no]")
    assert (
        labels(task, "train"),
        labels(task, "valid"),
        task.ext_schema.class_count(),
    ) == (
        [0, 1],
        [2, 0],
        3,
    )
    assert task.label_dictionary[task.label_dictionary.nspecial + 1] == "neg"


@pytest.mark.parametrize(
    ("train", "valid"), [(["a", "b"], ["a", "c"]), ([0, 2], [2, 1]), ([0, 1], [1, 7])]
)
def test_a_validation_label_that_training_lacks(classifier, train, valid):
    with pytest.raises(
        ValueError, match=f"valid.csv, line 3: the label '{valid[1]}' is not among"
    ):
        classifier(train, valid).load_dataset("valid")


def test_scores_need_the_regression_flag(classifier):
    with pytest.raises(ValueError, match="line 2.*--regression-target"):
        classifier([0.5, -1], [2]).load_dataset("train")
    task = classifier([0.5, -1], [2], "--regression-target")
    assert (labels(task, "train"), task.ext_schema.class_count()) == ([0.5, -1], 1)


def test_a_wrong_class_count_is_refused(classifier):
    with pytest.raises(ValueError, match="--num-classes is 3, but the data has 2"):
        classifier(["a", "b"], ["a"], "--num-classes 3").load_dataset("train")


def test_batches_are_stocks(tmp_path):
    dictionary, inputs = make_dictionary(), [sentences(30, seed) for seed in (0, 1)]
    for name, rows in (
        ("input0", inputs[0]),
        ("input1", inputs[1]),
        ("label", [torch.tensor([4 + n % 3, 2]) for n in range(30)]),
    ):
        write_rows(tmp_path / name / "train", rows)
        dictionary.save(str(tmp_path / name / "dict.txt"))
    lines = [
        f"{dictionary.string(a)}\t{dictionary.string(b)}\t{n % 3}\n"
        for n, (a, b) in enumerate(zip(*inputs, strict=True))
    ]
    (tmp_path / "rows.tsv").write_text("".join(lines))
    recipe = (
        "train: {records: rows.tsv, header: false, fields: {input0: 0, input1: 1, "
        "label: 2}}"
    )
    flags = (
        f"{tmp_path} {FLAGS} --num-classes 3 --init-token 0 --separator-token 2 "
        "--add-prev-output-tokens --shorten-method truncate --max-positions 22"
    )
    ours = set_up(
        f"{flags} --task ext_sentence_prediction --batch-order stock "
        f"--recipe {write_recipe(tmp_path, recipe)}"
    )
    stock = set_up(f"{flags} --task sentence_prediction")
    assert_same(
        *(batches(task, required_batch_size_multiple=1) for task in (ours, stock))
    )
