"""The manual's hydra config for translation trains, saves and decodes."""

import re

import pytest
from fairseq.models.transformer import TransformerModel

from support.commands import PLUGIN, ROOT, run, updates
from support.project import RAW, write_project

SMALL = (
    "model.encoder.layers=1 model.decoder.layers=1 model.encoder.embed_dim=32 "
    "model.decoder.embed_dim=32 model.decoder.input_dim=32 model.decoder.output_dim=32 "
    "optimization.max_update=1 common.cpu=true dataset.num_workers=0 "
    "dataset.disable_validation=true"
)


@pytest.mark.slow
def test_the_manuals_config_saves_a_transformer(tmp_path):
    page = (ROOT / "docs/tasks.md").read_text().partition("### With hydra")[2]
    config, command = re.findall(r"^```\w+\n(.*?)^```", page, re.M | re.S)[:2]
    (tmp_path / "translation.yaml").write_text(config)
    write_project(tmp_path, "train: {text: train}")
    (tmp_path / "mix.yaml").rename(tmp_path / "multilingual.yaml")
    (tmp_path / "vocab").rename(tmp_path / "multilingual")
    for old, new in (
        ("\\\n", ""),
        ("$(fairseq-ext path)", PLUGIN),
        ("$PWD", tmp_path),
        ("...", SMALL),
    ):
        command = command.replace(old, str(new))
    run(command, cwd=tmp_path)
    assert updates(tmp_path / "model") == 1
    hub = TransformerModel.from_pretrained(
        str(tmp_path / "model"), "checkpoint_last.pt", str(tmp_path / "multilingual")
    )
    assert hub.decode(hub.encode(RAW)) == RAW
