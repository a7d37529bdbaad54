"""The keys of tables are in saved positions, so they never change."""

from dataclasses import dataclass

import pytest

from fairseq_ext import Feature, ImageFeature, RecordDataset
from fairseq_ext.corpus.sources import records
from fairseq_ext.formats.tables.options import TableOptions

TYPED = {"t": Feature("text", str), "s": Feature(1, float, (), default=0)}
CSV = {"header": True, "delimiter": ",", "encoding": "cp1252", "decimal": "."}
RULES = {"where": {1: {"min": 2}}, "bad_rows": "skip", "required": ["t"]}
# What release 0.2.0 gave: the start of the table's key.
RELEASED = [
    ("a.csv", None, {}, "2:356bfb2a"),
    ("*.csv", None, {}, "3:d414fbd5"),
    ("a.csv", TYPED, {**CSV, "quoting": False, "format": "csv"}, "2:7cce623a"),
    ("a.csv", {"t": 0}, {**RULES, "header": False, "skip_lines": 1}, "1:36e1350d"),
    ("a.csv", {"i": ImageFeature("text", size=4)}, {}, "2:40b9a90a"),
]


@dataclass(frozen=True)
class OneMoreOption(TableOptions):
    comment: str | None = None


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.csv").write_text("text,score\ndog,1\ncat,2\n")
    (tmp_path / "b.csv").write_text("text,score\nbird,0.5\n")

    def open_table(files, features, options):
        table = RecordDataset(tmp_path / files, features, **options)
        entries = tmp_path.glob("cache/v2/tables/*/table.arrow")
        return table.checksum(1)[:10], sorted(e.parent.name[:8] for e in entries)

    return open_table


@pytest.mark.parametrize("options_class", [TableOptions, OneMoreOption])
@pytest.mark.parametrize(("files", "features", "options", "key"), RELEASED)
def test_keys_are_the_releases_even_if_options_gain_a_field(
    keys, monkeypatch, options_class, files, features, options, key
):
    monkeypatch.setattr(records, "TableOptions", options_class)
    assert keys(files, features, options)[0] == key


def test_a_new_option_enters_the_keys_when_it_is_given(keys, monkeypatch):
    monkeypatch.setattr(records, "TableOptions", OneMoreOption)
    keys("a.csv", None, {})
    key, entries = keys("a.csv", None, {"comment": "#"})
    assert key != "2:356bfb2a" and len(entries) == 2
