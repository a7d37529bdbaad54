"""A user's task that names its fields gets text, tables, filters, maps and cleaning."""

import json
import logging
import pickle
from dataclasses import dataclass, field

import pytest
import torch
from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask, register_task

import fairseq_ext as fx
from fairseq_ext.cli import preview, vocab
from support.corpora import batches, make_dictionary, set_up, write_recipe


@dataclass
class QuizConfig(FairseqDataclass):
    data: str = field(default="", metadata={"help": "the data folder"})


@register_task("quiz_alone", dataclass=QuizConfig)
class Quiz(FairseqTask):
    source_dictionary = target_dictionary = None

    def __init__(self, cfg):
        super().__init__(cfg)
        self.source_dictionary = Dictionary.load(f"{cfg.data}/dict.txt")
        # Its ids are one greater, to tell which dictionary a field was read with.
        self.target_dictionary = make_dictionary(words=0, tags=["x"])
        self.target_dictionary.update(self.source_dictionary)


def lengths_of(samples):
    samples.sort(key=lambda sample: -len(sample["question"]))
    sizes = [len(sample["question"]) for sample in samples]
    return {"id": torch.tensor([sample["id"] for sample in samples]), "sizes": sizes}


def made_up(task, split):
    return [{"question": "w1 w2", "hint": [7, 2], "answer": "w4"}]


fx.register_recipe_task("quiz", Quiz, fields=("question", "hint", "answer"))
fx.register_recipe_task("quiz_pairs", Quiz, fields=("question", "target"))
fx.register_recipe_task(
    "quiz_lines", Quiz, fields="question", collator=lambda task: lengths_of
)

TABLE = """question,hint,answer
w0 w1,w2,w3
w4,w5 w6 w7,w8
w0 w1,w2,w3
w9 w9 w9 w9 w9 w9,w1,w2
w5,w5,w5
"""


@pytest.fixture
def data(tmp_path):
    make_dictionary().save(str(tmp_path / "dict.txt"))
    (tmp_path / "train.csv").write_text(TABLE)
    (tmp_path / "valid.csv").write_text("question,hint,answer\nw5,w5,w5\n")
    return tmp_path


def batch_of(data, recipe, task="quiz"):
    rows = fx.open_recipe(write_recipe(data, recipe), data=data, task=task)
    rows = pickle.loads(pickle.dumps(rows))
    batch = rows.collater([rows[n] for n in range(len(rows))])
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in batch.items()}


def test_a_table_is_filtered_cleaned_mapped_and_padded(data):
    recipe = """
    train:
      records: train.csv
      filter: {max_length: 5, unique: true, not_in: valid}
      map: [prepend: {token: <BT>, field: hint}, truncate: 2]
    valid: {records: valid.csv}
    """
    assert batch_of(data, recipe) == {
        "id": [0, 1],
        "corpus": [0, 0],
        "nsentences": 2,
        "ntokens": 4,
        "question": [[4, 2], [8, 2]],
        "hint": [[64, 6, 2, 1, 1], [64, 9, 10, 11, 2]],
        "answer": [[7, 2], [12, 2]],
    }


def test_a_table_and_a_function_share_a_batch(data):
    recipe = f"""
    train:
      corpora:
        table: {{records: valid.csv}}
        code: {{python: "{__name__}:made_up"}}
    """
    batch = batch_of(data, recipe)
    assert batch["question"] == [[9, 2, 1], [5, 6, 2]]
    assert (batch["hint"], batch["corpus"]) == ([[9, 2], [7, 2]], [0, 1])


def test_two_fields_are_read_from_text_and_target_has_its_own_dictionary(data):
    (data / "a.question").write_text("w0\n")
    (data / "a.target").write_text("w0 w0\n")
    batch = batch_of(data, "train: {text: a}", "quiz_pairs")
    assert (batch["question"], batch["target"]) == ([[4, 2]], [[5, 5, 2]])
    assert batch["ntokens"] == 3


def test_a_users_collator_gets_ids_and_may_reorder_the_rows(data):
    (data / "a.txt").write_text("w0\nw1 w2\n")
    (data / "b.txt").write_text("w1 w2 w3\n")
    recipe = "train: {corpora: {a: {text: a.txt}, b: {text: b.txt}}}"
    expected = {"id": [2, 1, 0], "sizes": [4, 3, 2], "corpus": [1, 0, 0]}
    assert batch_of(data, recipe, "quiz_lines") == expected


@pytest.mark.parametrize(
    ("recipe", "error", "message"),
    [
        ("train: {text: a}", ValueError, "cannot read `text`. It takes `records`"),
        ("train: {records: dict.txt, format: tsv}", ValueError, "question"),
        ("valid: {records: valid.csv}", FileNotFoundError, "has no split 'train'"),
    ],
)
def test_what_it_cannot_read_is_named(data, recipe, error, message):
    with pytest.raises(error, match=message):
        batch_of(data, recipe)


@pytest.mark.parametrize(
    ("base", "arguments", "message"),
    [
        (Quiz, {"fields": ("a", "a")}, "`a` twice"),
        (Quiz, {"fields": ("id",)}, "cannot be called `id`"),
        (Quiz, {"fields": "a, b"}, "needs a name"),
        (Quiz, {"fields": "a", "collator": 3}, "must be a function of the task"),
        ("ext_translation", {"fields": "a"}, "takes recipes already"),
    ],
)
def test_a_wrong_argument_is_refused(base, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fx.register_recipe_task("refused", base, **arguments)


@pytest.mark.slow
def test_vocab_and_preview_see_every_field(data, capsys):
    text = "train: {records: train.csv}\nvalid: {records: valid.csv}"
    flags = f"--task quiz --recipe {write_recipe(data, text)}"
    vocab.main(f"{flags} --dest {data / 'vocab'} --threshold 2".split())
    words = Dictionary.load(str(data / "vocab/dict.txt"))
    assert {f"w{n}" for n in range(10) if f"w{n}" in words} == {
        *("w0", "w1", "w2", "w3", "w5", "w9")
    }
    capsys.readouterr()
    preview.main(f"{data / 'vocab'} {flags} --max-tokens 50 --json".split())
    splits = json.loads(capsys.readouterr().out)["splits"]
    [corpus] = splits["train"]["corpora"].values()
    assert corpus["unknown_rate"] == pytest.approx(4 / 39)
    assert set(corpus["examples"][0]) >= {"question", "hint", "answer"}
    assert splits["valid"]["rows_in_training"] == 1


class Composing(Quiz):
    def load_dataset(self, split, **kwargs):
        lines = fx.TextDataset(f"{self.cfg.data}/{split}.csv", self.source_dictionary)
        self.datasets[split] = fx.ConcatDataset({"a": lines, "b": lines})


class Extending(fx.register_recipe_task("composing", Composing)):
    load_dataset = Composing.load_dataset


register_task("extending", dataclass=vars(Extending.__base__)["__dataclass"])(Extending)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["composing", "extending"])
def test_the_splits_of_a_tasks_own_loader_are_logged_by_name(data, caplog, name):
    task = set_up(f"{data} --task {name}")
    with caplog.at_level(logging.INFO):
        for split in ("train", "valid"):
            batches(task, split)
            assert f"{split}, epoch 1" in caplog.text
