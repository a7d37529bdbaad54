"""Cells of small tables that are easily mistaken for other values."""

from pathlib import Path

import pytest

from fairseq_ext import Feature, RecordDataset


def read(name):
    where = {"domain": "web"} if name.startswith(("tag", "domains")) else None
    file = Path(__file__).parent / "awkward_cells" / name
    return RecordDataset(file, {"de": Feature("de", str)}, where=where)


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("plain.jsonl", ["Hund"]),
        ("brackets.jsonl", ["[1]", "2.5"]),
        ("float.jsonl", ["3.10"]),
        ("tag.jsonl", ["Hund"]),
        ("tags.jsonl", ["Hund"]),
        ("plain.tmx", ["Hund"]),
        ("break.tmx", ["Ende Anfang"]),
        ("domains.tmx", ["Hund"]),
    ],
)
def test_a_single_value_is_read_as_it_was_typed(name, texts):
    assert [row["de"] for row in read(name)] == texts


@pytest.mark.parametrize(
    ("name", "cause"),
    [("list.jsonl", "a list"), ("nan.jsonl", "missing"), ("struct.parquet", "object")],
)
def test_any_other_value_is_an_error(name, cause):
    with pytest.raises(ValueError, match=f"column 'de': .*{cause}"):
        read(name)
