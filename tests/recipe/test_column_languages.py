"""A column that is named for one language is never trained on as the other."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.raw import RawFolder


@pytest.fixture
def raw(tmp_path):
    pq.write_table(pa.table({"en": ["dog"], "de": ["Hund"]}), tmp_path / "a.parquet")
    return RawFolder(tmp_path).write(
        {
            "w.de-en.tsv": "en\tde\ndog\tHund\n",
            "a.csv": "text_de,EN-gb,den,from_de_to_en\nHund,dog,Hund,dog\n",
            "a.jsonl": '{"translation": {"en": "dog", "de": "Hund"}}\n',
        }
    )


@pytest.mark.parametrize(
    ("table", "german", "english"),
    [
        ("w.de-en.tsv", "de", "en"),
        ("w.de-en.tsv, header: true", 1, 0),
        ("a.parquet", 1, 0),
        ("a.csv", "text_de", "from_de_to_en"),
        ("a.csv", "den", "EN-gb"),
        ("a.jsonl", "translation.de", "translation.en"),
    ],
)
def test_exchanged_columns_are_an_error(raw, table, german, english):
    recipe = "train: {records: %s, fields: {source: %s, target: %s}%s}"
    assert raw.rows(recipe % (table, german, english, "")) == [("Hund", "dog")]
    with pytest.raises(ValueError, match="direction is en-de.*Exchange.*pair: de-en"):
        raw.rows(recipe % (table, german, english, ", pair: en-de"))
    with pytest.raises(ValueError, match="direction is de-en"):
        raw.rows(recipe % (table, english, german, ""))


@pytest.mark.parametrize("pair", ["de-en", "en-de"])
def test_a_header_that_contradicts_its_files_name_is_an_error(raw, pair):
    node = 'records: "w.{pair}.tsv", header: true, fields: {source: 0, target: 1}'
    with pytest.raises(ValueError, match="its column in .*w.de-en.tsv is named"):
        raw.rows(f"train: {{{node}, pairs: [{pair}]}}")


def test_one_language_may_be_on_both_sides(raw):
    recipe = (
        "train: {records: w.de-en.tsv, fields: {source: de, target: de}, pair: de-de}"
    )
    assert raw.rows(recipe) == [("Hund", "Hund")]
