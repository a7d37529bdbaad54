"""The multilingual example, killed under torchrun and resumed on other ranks."""

import json
import shutil

import pytest

from support.commands import ROOT, TRANSFORMER, rows_of, run, torchrun, train, updates
from support.corpora import set_up, write_recipe
from support.toy_data import write_corpora


@pytest.mark.slow
def test_killed_on_two_nodes_and_resumed_on_one_and_three_ranks(tmp_path):
    write_corpora(tmp_path / "data", rows=700)
    recipe = (ROOT / "scripts/examples/recipes/multilingual.yaml").read_text()
    recipe = write_recipe(tmp_path, recipe)
    data = tmp_path / "multilingual"
    run(
        f"fairseq-ext vocab --recipe {recipe} --dest {data} -s de -t en "
        "--sentencepiece 60"
    )
    arguments = f"{data} --task ext_translation --recipe {recipe} -s de -t en"
    flags = (
        f"{arguments} {TRANSFORMER} --max-tokens 300 --max-epoch 1 "
        "--save-interval-updates 60 --disable-validation"
    )
    first = train(
        flags, tmp_path / "one", launch=torchrun, nodes=2, per_node=1, kill_after=62
    )
    assert (updates(tmp_path / "one"), first[-1]["update"], first[-1]["rank"]) == (
        60,
        62,
        1,
    )
    first = [batch for batch in first if batch["update"] <= 60]
    shutil.copytree(tmp_path / "one", tmp_path / "three")
    on_one = train(flags, tmp_path / "one")
    on_three = train(flags, tmp_path / "three", launch=torchrun, per_node=3)
    assert {batch["rank"] for batch in on_three} == {0, 1, 2}
    assert rows_of(on_one) == rows_of(on_three) != []

    preview = json.loads(run(f"fairseq-ext preview {flags} --json").splitlines()[-1])[
        "splits"
    ]["train"]
    rows = rows_of(first + on_three)
    assert sorted(row["id"] for row in rows) == list(range(preview["rows"]))
    assert len(first + on_three) == preview["batches"]
    assert list(preview["corpora"]) == [
        "german/captions",
        "german/news",
        "german/back",
        "french",
    ]
    for number, figures in enumerate(preview["corpora"].values()):
        own = [row["target"] for row in rows if row["corpus"] == number]
        assert (len(own), sum(map(len, own))) == (figures["rows"], figures["tokens"])
    task = set_up(arguments)
    tags = {(row["corpus"], task.src_dict.string(row["source"][:2])) for row in rows}
    assert tags == {
        (0, "__de__ __en__"),
        (1, "__de__ __en__"),
        (2, "__de__ __en__"),
        (3, "__fr__ __en__"),
    }
