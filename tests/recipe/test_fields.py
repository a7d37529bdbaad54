"""The builder needs no task: plain values and a schema's fields are enough."""

from functools import partial

import pytest
from fairseq.data import Dictionary

from fairseq_ext.recipe.building.builder import RecipeBuilder
from fairseq_ext.recipe.building.schema import BuildInputs, Schema
from fairseq_ext.recipe.nodes.parse import load_recipe
from support.corpora import write_recipe

ROW = {"passage": "a b", "question": "c", "answer": "b a c"}


class Reading(Schema):
    fields = tuple(ROW)
    kinds = ("text", "records", "python", "binarized")


@pytest.fixture
def build(tmp_path):
    for field, text in ROW.items():
        (tmp_path / f"rows.{field}").write_text(f"{text}\n")
    (tmp_path / "rows.csv").write_text(f"{','.join(ROW)}\n{','.join(ROW.values())}\n")
    (tmp_path / "echo.py").write_text("def rows(first, split):\n    return [first]\n")
    dictionary = Dictionary()
    for word in "abc":
        dictionary.add_symbol(word)
    inputs = BuildInputs(
        dictionaries={"source": dictionary},
        data_folder=tmp_path,
        load_folder=None,
        bind=lambda function: partial(function, ROW),
    )

    def rows(node):
        root = load_recipe(write_recipe(tmp_path, f"train: {{{node}}}")).splits["train"]
        dataset = RecipeBuilder(Reading(inputs)).dataset("train", root)
        return [{f: dictionary.string(row[f]) for f in ROW} for row in dataset]

    return rows


@pytest.mark.parametrize(
    "node", ["text: rows", "records: rows.csv", "python: 'echo:rows'"]
)
def test_three_fields_are_filled_and_filtered(build, node):
    assert build(node) == [ROW]
    with pytest.raises(ValueError, match="is empty.*max_length dropped 1"):
        build(f"{node}, filter: {{max_length: {{answer: 3}}}}")


def test_the_third_file_must_have_as_many_lines(build, tmp_path):
    (tmp_path / "rows.answer").write_text("a\nb\n")
    with pytest.raises(ValueError, match="passage has 1 lines, but .*answer has 2"):
        build("text: rows")


def test_one_binarized_file_cannot_fill_three_fields(build):
    with pytest.raises(ValueError, match="passage, question, answer. Use `text`"):
        build("binarized: rows")
