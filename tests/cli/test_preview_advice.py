"""The preview names the batch flags that would save over a tenth, with the figure."""

import json
import re

import numpy as np
import pytest
import soundfile

from fairseq_ext.cli import preview
from support.corpora import write_recipe

pytestmark = pytest.mark.slow


@pytest.fixture
def shown(tmp_path, capsys):
    """Previews stretches of one to nine seconds."""
    soundfile.write(tmp_path / "a.wav", np.zeros(10 * 8000), 8000)
    ends = np.random.default_rng(0).uniform(1, 9, 1500)
    lines = ["audio,start,end", *(f"a.wav,0,{end:.3f}" for end in ends)]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    recipe = write_recipe(tmp_path, "train: {records: a.csv}")

    def show(flags):
        line = f"{tmp_path} --task ext_audio_pretraining --recipe {recipe} {flags}"
        preview.main([*line.split(), "--disable-validation"])
        text = capsys.readouterr().out
        return json.loads(text)["splits"]["train"] if "--json" in flags else text

    return show


def test_the_figures_are_those_of_a_run_with_the_flag(shown):
    flags = "--max-tokens 1400000 --distributed-world-size 8"
    text = shown(flags)
    steps = re.search(r"multiple 1 would save (\d+)% of the steps: (\d+) in", text)
    waiting = re.search(r"--grouped-shuffling would save .*waiting: ([\d.]+)% of", text)
    before = shown(f"{flags} --json")["batches"]
    single = shown(f"{flags} --json --required-batch-size-multiple 1")
    grouped = shown(f"{flags} --json --grouped-shuffling")
    assert int(steps[2]) == -(-single["batches"] // 8)
    assert int(steps[1]) == round(100 - 100 * int(steps[2]) / -(-before // 8)) > 10
    assert waiting[1] == f"{100 * grouped['rank_imbalance']:.1f}"
    assert not any("multiple" in line for line in single["advice"])
    assert not any("grouped" in line for line in grouped["advice"])


def test_large_batches_on_one_rank_get_no_advice(shown):
    assert shown("--max-tokens 14000000 --json")["advice"] == []
