"""Every part of the benchmark runs, at a tiny scale. No time is asserted."""

import re
import runpy

import pytest

from support.commands import ROOT
from support.toy_data import write_corpora

SCRIPT = runpy.run_path(str(ROOT / "scripts/benchmark.py"))


@pytest.mark.slow
@pytest.mark.parametrize("part", [*SCRIPT["PARTS"], *SCRIPT["SLOW_PARTS"]])
def test_a_part_gives_rows_of_figures(part, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    data = write_corpora(tmp_path / "data", held_out=8)
    rows = list(SCRIPT["rows_of"](part, tmp_path, 0.001, data))
    assert all(len(row) == 4 for row in rows)
    assert any(re.search(r"\d", row[2]) for row in rows)


def test_every_part_is_listed():
    modules = (ROOT / "scripts/benchmarks").glob("*.py")
    parts = {path.stem for path in modules if "\ndef run(" in path.read_text()}
    assert parts == {*SCRIPT["PARTS"], *SCRIPT["SLOW_PARTS"]}
