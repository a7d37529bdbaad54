"""``rows`` shows what fairseq-train really gave the model, in every kind of task."""

import json
import shutil
from pathlib import Path

import pytest

from fairseq_ext.formats.dictionary import load_dictionary
from support.commands import ROBERTA, TRANSFORMER, run, train
from support.corpora import make_dictionary, origin, write_lines, write_recipe
from support.language_models import LM
from support.tracing import assert_traced, traced, verified

pytestmark = pytest.mark.slow

FLAGS = "--max-tokens 100 --max-update 3 --disable-validation"
BLOCKS = "--tokens-per-sample 24"
TEXT = """
train:
  corpora:
    t: {text: lines.txt}
    d: {records: rows.jsonl, fields: {text: text}}
"""
#: The flags, the recipe, and the field that the recorder sees as the source.
CASES = {
    "language model": (LM, TEXT, "source"),
    "chats": (LM, "train: {records: rows.jsonl, fields: {messages: chat}}", "source"),
    "masked": (
        f"--task ext_masked_lm --criterion masked_lm {ROBERTA} {BLOCKS}",
        TEXT,
        "source",
    ),
    "denoising": (
        f"--task ext_denoising {TRANSFORMER} {BLOCKS} --mask 0.3 --replace-length 1",
        TEXT,
        "source",
    ),
    "classes": (
        f"--task ext_sentence_prediction {ROBERTA} --init-token 0",
        "train: {records: rows.jsonl, fields: {input0: text, label: kind}}",
        "source",
    ),
}


@pytest.fixture
def data(tmp_path):
    """Line n of each file has the word ``w{n}``, so a row's text tells its lines."""
    write_lines(tmp_path, 50)
    make_dictionary(tags=()).save(str(tmp_path / "dict.txt"))
    lines = [" ".join([f"w{n}"] * (3 + n % 4)) for n in range(1, 41)]
    (tmp_path / "lines.txt").write_text("".join(f"{line}\n" for line in lines))
    with open(tmp_path / "rows.jsonl", "w") as file:
        for number, line in enumerate(lines):
            chat = [{"role": role, "content": line} for role in ("user", "assistant")]
            row = {"text": line, "chat": chat, "kind": ["even", "odd"][number % 2]}
            print(json.dumps(row), file=file)
    return tmp_path


def lines_of(row):
    return [place["line"] for place in (row, *row.get("others", []))]


@pytest.mark.parametrize("case", CASES)
def test_a_recipes_rows_are_traced(data, case):
    flags, recipe, field = CASES[case]
    line = f"{data} --recipe {write_recipe(data, recipe)} {flags} {FLAGS}"
    batches = train(line, data / "model")
    words = load_dictionary(data / "dict.txt")
    words.add_symbol("<mask>")
    for row in assert_traced(data / "model", batches, words, field):
        assert Path(row["file"]).name == (
            "lines.txt" if row["corpus"] == "t" else "rows.jsonl"
        )
        if case == "classes":
            assert row["text"]["label"] == ["odd", "even"][row["line"] % 2]
        clean = row["text"].get("target", row["text"][field]).split()
        seen = {int(word[1:]) for word in clean if word[0] == "w"}
        assert seen <= set(lines_of(row))
        assert case == "masked" or len(lines_of(row)) <= len(seen) + 1


@pytest.mark.parametrize("case", ["language model", "masked", "denoising"])
def test_a_folder_of_lines_is_traced_without_a_recipe(data, case):
    line = f"{data} {CASES[case][0]} {FLAGS} --sample-break-mode complete"
    batches, words = train(line, data / "model"), load_dictionary(data / "dict.txt")
    words.add_symbol("<mask>")
    for row in assert_traced(data / "model", batches, words):
        assert row["file"] == str(data / "train.bin")
        if case == "language model":
            first = row["text"]["target"].split(" </s> ")
            found = [
                origin([words.index(w) for w in text.split()])[1] + 1 for text in first
            ]
            assert found == lines_of(row)


@pytest.mark.parametrize(
    "flags",
    [
        "--upsample-primary 2 --truncate-source",
        "--upsample-primary 1 --batch-order stock",
    ],
)
def test_pairs_are_traced_without_a_recipe_from_any_folder(folder, flags, monkeypatch):
    for language in ("de", "en"):
        for end in ("bin", "idx"):
            name = f"de-en.{language}.{end}"
            shutil.copy(folder / "b" / f"train.{name}", folder / "a" / f"train1.{name}")
    line = f"a --task ext_translation {TRANSFORMER} {FLAGS} --max-update 9 {flags}"
    batches, words = train(line, folder / "model", cwd=folder), make_dictionary()
    for row in assert_traced(folder / "model", batches, words):
        seed, number = origin([words.index(w) for w in row["text"]["source"].split()])
        name = ["train", "train1"][seed]
        assert (row["file"], row["line"]) == (
            f"{folder}/a/{name}.de-en.de.bin",
            number + 1,
        )


def test_each_epochs_shard_is_traced(folder):
    line = f"{folder}/b:{folder}/a --task ext_translation {TRANSFORMER} {FLAGS}"
    batches = train(f"{line} --max-update 8", folder / "model")
    found = assert_traced(folder / "model", batches, make_dictionary())
    assert [Path(found[at]["file"]).parent.name for at in (0, -1)] == ["b", "a"]


PLUGIN = """
from fairseq.data import LanguagePairDataset
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

import fairseq_ext as fx


@register_task("own_alone", dataclass=TranslationConfig)
class Own(TranslationTask):
    def load_dataset(self, split, **kwargs):
        words = self.src_dict
        with open(f"{self.cfg.data}/../own.txt") as file:
            rows = [words.encode_line(t, add_if_not_exist=False).long() for t in file]
        side = rows, [len(row) for row in rows], words
        self.datasets[split] = LanguagePairDataset(*side, *side)

    def train_step(self, sample, *args, update_num, **kwargs):
        if update_num == 1 and not hasattr(self, "has_failed"):
            self.has_failed = True
            raise RuntimeError("out of memory")  # fairseq drops the batch.
        print(f"update {update_num + 1} has", sorted((sample["id"] + 1).tolist()))
        return super().train_step(sample, *args, update_num=update_num, **kwargs)


@register_task("batching_alone", dataclass=TranslationConfig)
class Batching(Own):
    def get_batch_iterator(self, *args, **kwargs):
        return super().get_batch_iterator(*args, **kwargs)


fx.register_recipe_task("own", Own)
fx.register_recipe_task("batching", Batching)
"""


@pytest.fixture
def own_run(folder):
    (folder / "plugin").mkdir()
    (folder / "plugin" / "__init__.py").write_text(PLUGIN)
    (folder / "own.txt").write_text("".join(f"w{n % 50} w1\n" for n in range(1, 200)))
    return (
        f"fairseq-train a --user-dir plugin {TRANSFORMER} {FLAGS} --optimizer adam "
        "--cpu --num-workers 0 --save-dir model"
    )


def test_a_users_own_loader_is_traced_and_its_file_is_verified(folder, own_run):
    log = run(f"{own_run} --task own --skip-updates 1", cwd=folder)
    output = run(f"fairseq-ext rows {folder}/model --update 1-3 --json")
    found = [json.loads(line) for line in output.splitlines() if line[:1] == "{"]
    assert "attempting to recover from OOM" in log
    for update in (1, 2, 3):
        rows = sorted(row["row"] for row in found if row["update"] == update)
        assert f"update {update} has {rows}" in log
    assert all(
        r["text"]["source"] == f"w{r['row'] % 50} w1" and not r["file"] for r in found
    )
    shutil.copytree(folder / "model", folder / "copy")
    asking = "fairseq-ext rows copy --update 1-3 --json"
    assert "give it with --user-dir" in run(asking, cwd=folder, fails=True)
    assert run(f"{asking} --user-dir plugin", cwd=folder) == output
    (folder / "own.txt").write_text("w1\n")
    assert verified(folder / "model") == (
        1,
        f"{folder}/own.txt has changed since update 3\n",
    )


def test_a_task_that_forms_its_own_batches_is_verified_but_not_traced(folder, own_run):
    line = f"{own_run} --task batching"
    assert "forms its own" in run(f"{line} --skip-updates 2", cwd=folder, fails=True)
    run(line, cwd=folder)
    assert verified(folder / "model")[0] == 0
    with pytest.raises(ValueError, match="update 3 cannot be traced"):
        traced(folder / "model", 3)
