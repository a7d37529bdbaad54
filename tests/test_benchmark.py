"""Every part of the benchmark runs, at a tiny scale. No time is asserted."""

import re
import runpy

import pytest

from support.commands import ROOT
from support.toy_data import write_corpora
from support.versions import skip_on_git_main

SCRIPT = runpy.run_path(str(ROOT / "scripts/benchmark.py"))
COUNT = r"[1-9][\d,]*"
SECONDS = r"\d+\.\d+ s"
WITH_CPU = rf"{SECONDS} \({SECONDS} of CPU\)"
SPEED = rf"{COUNT} rows/s"
MEAN = r"[\d,.]+ \([\d,.]+\)"
PEAKS = rf"{COUNT} and {COUNT} MB, {COUNT} of it imports"
A_STEERED_MIX = [MEAN, rf"{MEAN}|never \(never\)", MEAN]
#: For each part, what the column for fairseq-ext must hold in each of its rows.
FIGURES = {
    "audio": [
        *[f"{COUNT} s of audio/s"] * 8,
        rf"{SECONDS}, 1,000 clips opened",
        rf"{SECONDS}, 0 clips opened",
    ],
    "augment": [SPEED, WITH_CPU, r"\d+\.\d+ MB"],
    "binarize": [SECONDS, f"{COUNT} MB", f"{COUNT} MB"],
    "endurance": [f"{COUNT} MB, 3 processes, {COUNT} files"] * 3,
    "feeding": [SPEED] * 7,
    "functions": [SPEED] * 2,
    "interfaces": [rf"{COUNT}(; {COUNT})+ rows/s"] * 76,
    "metrics": [r"\d+\.\d ms"] * 2,
    "padding": [r"[5-9]\d\.\d%"] * 2,
    "peers": [SPEED, f"{SPEED}|"],  # Grain may not be installed.
    "planning": [*[SECONDS] * 3, f"{COUNT} bytes a row", *[SECONDS] * 2],
    "pretraining": [f"{COUNT} tokens/s"] * 8,
    "pretraining_loss": [MEAN] * 2,
    "quality": [MEAN] * 4,
    "resuming": [SECONDS],
    "robustness": [MEAN] * 4,
    "scale": [
        *[SECONDS, SECONDS, f"{COUNT} MB, {COUNT} of it imports"] * 2,
        rf"0\.0\d+ MB, loads in {SECONDS}",
    ],
    "scoring": [f"{COUNT} MB, {COUNT} of it imports"] * 2,
    "self_cleaning": [MEAN] * 3,
    "startup": [*[WITH_CPU] * 4, f"{WITH_CPU} and {WITH_CPU}"],
    "steering": [*A_STEERED_MIX * 2, r"(\w+ 0\.\d\d(, |$)){5}"],
    "subwords": [SECONDS] * 4,
    "tables": [PEAKS, *[PEAKS, WITH_CPU] * 3, PEAKS],
    "tracing": [r"\d+\.\d µs", r"0\.\d+ MB", WITH_CPU, WITH_CPU],
    "unique": [r"\d+\.\d bytes a row", f"{SECONDS} and {SECONDS}"],
    "waiting": [SECONDS] * 6,
    "word_errors": [MEAN] * 2,
}


def number_in(cell):
    return float(re.match(r"[\d,.]+", cell)[0].replace(",", ""))


@pytest.mark.slow
@pytest.mark.parametrize("part", FIGURES)
def test_a_part_gives_each_of_its_figures(part, tmp_path, monkeypatch):
    if part.startswith("pretraining"):
        skip_on_git_main("the stock denoising task fails with --bpe sentencepiece")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    data = write_corpora(tmp_path / "data", held_out=8)
    rows = list(SCRIPT["rows_of"](part, tmp_path, 0.001, data))
    for (work, stock, ours, ratio), figure in zip(rows, FIGURES[part], strict=True):
        assert re.fullmatch(figure, ours), work
        if re.fullmatch(SPEED, ours) and re.fullmatch(SPEED, stock):
            speedup = number_in(ours) / number_in(stock)
            assert number_in(ratio) == pytest.approx(speedup, rel=0.01, abs=0.06), work


def test_every_part_is_listed():
    modules = (ROOT / "scripts/benchmarks").glob("*.py")
    parts = {path.stem for path in modules if "\ndef run(" in path.read_text()}
    assert parts == {*SCRIPT["PARTS"], *SCRIPT["SLOW_PARTS"]} == set(FIGURES)
