from pathlib import Path

import pytest
import torch
from fairseq import utils
from fairseq.data import Dictionary

from fairseq_ext.cli.vectors import main
from fairseq_ext.formats.vectors import load_word_vectors

ARGUMENTS = ["glove.txt", "--dict", "dict.txt", "--dest"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("glove.txt").write_text("a 0.1 -2.5e-7\nb 3 4\n")
    Path("dict.txt").write_text("a 6\nx 3\nb 1\nNew York 0\n")


def test_fairseq_loads_exactly_our_matrix(capsys):
    assert main([*ARGUMENTS, "out/embed.txt"]) == 0
    dictionary = Dictionary.load("dict.txt")
    embedding = torch.nn.Embedding(len(dictionary), 2)
    utils.load_embedding(utils.parse_embedding("out/embed.txt"), dictionary, embedding)
    expected = load_word_vectors("glove.txt", dictionary)
    assert embedding.weight[:-1].tolist() == expected[:-1].tolist()
    report = capsys.readouterr().out
    assert "Found 2 of 4 words, which make up 70.0% of the text" in report
    assert "Left out 1 symbols" in report


def test_it_overwrites_only_with_force_and_never_an_input():
    Path("out").write_text("mine")
    with pytest.raises(ValueError, match="--force"):
        main([*ARGUMENTS, "out"])
    assert Path("out").read_text() == "mine"
    assert main([*ARGUMENTS, "out", "--force"]) == 0
    assert Path("out").read_text().startswith("7 2\n")
    with pytest.raises(ValueError, match="one of the inputs"):
        main([*ARGUMENTS, "glove.txt", "--force"])
