"""A checkpoint serves tools that know nothing of this package."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import sentencepiece
import torch

from fairseq_ext.cli import unpack
from fairseq_ext.recipe.nodes import Function
from fairseq_ext.tasks.checkpoint import stored_text
from support.commands import PLUGIN, run, train
from support.project import MEANING, RAW, decoded, python, write_project

RECIPE = """
tokenizer: vocab/spm.model
language_tags: {tags}
train: {{text: train}}
"""
CONVERT = """
import sys
sys.modules["fairseq_ext"] = None
from ctranslate2.converters.fairseq import main
main()
"""


@pytest.fixture(
    scope="module", params=["[source, target]", "m2m"], ids=["sides", "m2m"]
)
def model(request, tmp_path_factory):
    """A folder with a trained model.pt and its dictionaries, and no tokenizer."""
    root = tmp_path_factory.mktemp("tools")
    recipe = RECIPE.format(tags=request.param)
    flags = write_project(root, recipe, "--sentencepiece 40")
    flags += " --max-tokens 600 --dropout 0 --max-update 120 --disable-validation"
    train(f"{flags} --save-interval 99", root / "saved")
    (root / "saved/checkpoint_last.pt").rename(root / "vocab/model.pt")
    (root / "vocab/spm.model").unlink()
    shutil.copy(root / "valid.de", root / "vocab/input")
    return root / "vocab"


@pytest.mark.slow
def test_ctranslate2_converts_it_and_translates_as_fairseq_does(model):
    ctranslate2 = pytest.importorskip("ctranslate2")
    checkpoint, converted = model / "model.pt", model / "ct2"
    places = "--model_path", checkpoint, "--data_dir", model, "--output_dir", converted
    python(CONVERT, *places, "--no_default_special_tokens")
    unpack.main([str(checkpoint), "--dest", str(converted)])

    layout = json.loads((converted / "input.json").read_text())
    pieces = sentencepiece.SentencePieceProcessor(str(converted / layout["tokenizer"]))
    lines = [RAW, *(model / "input").read_text().splitlines()]
    start = layout["decoder_start"]
    results = ctranslate2.Translator(str(converted)).translate_batch(
        [
            layout["source_prefix"] + tokens + layout["source_suffix"]
            for tokens in pieces.encode(lines, out_type=str)
        ],
        target_prefix=[start] * len(lines),
        beam_size=1,
    )
    theirs = [pieces.decode(row.hypotheses[0][len(start) - 1 :]) for row in results]

    (model / "all").write_text("\n".join(lines) + "\n")
    output = run(
        f"fairseq-interactive {model} --user-dir {PLUGIN} --task ext_translation "
        f"--path {checkpoint} --beam 1 --cpu --input {model / 'all'}"
    )
    assert theirs == decoded(output)
    assert theirs[0] == MEANING


def strings_in(value):
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, dict):
        return [text for item in value.values() for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


@pytest.mark.slow
def test_no_part_of_the_config_names_our_task(model):
    cfg = torch.load(model / "model.pt", weights_only=False)["cfg"]
    assert cfg["model"].task == "translation"
    assert not [text for text in strings_in(cfg) if text.startswith("ext_")]


@pytest.mark.slow
def test_unpack_gives_any_directions_tags_and_overwrites_nothing(model, tmp_path):
    line = f"{model / 'model.pt'} --dest {tmp_path}"
    unpack.main(f"{line} -s en -t de".split())
    layout = json.loads((tmp_path / "input.json").read_text())
    assert layout["source_prefix"] + layout["decoder_start"] in (
        ["__en__", "__de__", "</s>"],
        ["__en__", "</s>", "__de__"],
    )
    with pytest.raises(FileExistsError, match="input.json exists"):
        unpack.main(line.split())
    with pytest.raises(ValueError, match="no tag __fr__"):
        unpack.main(f"{line} -t fr".split())
    assert json.loads((tmp_path / "input.json").read_text()) == layout


@pytest.mark.parametrize("content", [b"", b"some text\n", b"PK\x03\x04 and no more"])
def test_unpack_names_a_file_that_is_no_checkpoint(tmp_path, content):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(ValueError, match="model.pt is no fairseq checkpoint"):
        unpack.main([str(tmp_path / "model.pt"), "--dest", str(tmp_path)])


def test_files_of_one_name_stay_apart_and_a_function_is_only_named(tmp_path):
    for side in ("source", "target"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "codes").write_text(side)
    (tmp_path / "tidying.py").write_text("tidy = str.lower\n")
    sides = {s: {"bpe": tmp_path / s / "codes"} for s in ("source", "target")}
    setting = {"tokenizer": sides, "preprocess": [Function("tidying:tidy", tmp_path)]}
    assert stored_text.as_files(stored_text.pack(setting)) == (
        {
            "tokenizer": {side: {"bpe": f"{side}/codes"} for side in sides},
            "preprocess": ["tidying:tidy"],
        },
        {
            Path("source/codes"): b"source",
            Path("target/codes"): b"target",
        },
    )
