"""How a table is to be read, and the cache keys that follow from it.

A new option is a field of ``TableOptions``, which ``RecordDataset`` takes as an
argument. It enters a key only when it is given, so that saved positions stay valid.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.rules import flag
from fairseq_ext.formats.numbers import check_decimal
from fairseq_ext.formats.streams import plain_suffix
from fairseq_ext.formats.tables.conditions import Test, checked_test, is_ranked
from fairseq_ext.formats.tables.features import (
    ColumnName,
    Feature,
    Features,
    ImageFeature,
    checked_column,
)

_EXTENSIONS = {
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "tmx": (".tmx",),
}
#: Files that are given as tables and are none: what each is, and what to do.
_OTHER_FILES = {
    (
        ".xlsx",
        ".xlsm",
        ".xls",
        ".ods",
    ): "a spreadsheet. Export the sheet as CSV (UTF-8)",
    (".zip", ".tar", ".tgz", ".7z", ".rar"): (
        "an archive. Unpack it, and name the files inside"
    ),
    (".xml", ".sgm", ".sgml"): (
        "XML. If it is a translation memory, give `format: tmx`. Otherwise convert it "
        "to JSON Lines, or to a text file for each language"
    ),
    (".po", ".pot", ".mo"): (
        "a gettext catalogue. Convert it to TMX, as Translate Toolkit's po2tmx does"
    ),
    (".xlf", ".xliff", ".sdlxliff"): "an XLIFF file. Export it as TMX",
}
# Raising one of these loses every saved position, or every stored table.
_TABLE_KEY_VERSION, _FILE_KEY_VERSION = 1, 3


@dataclass(frozen=True)
class TableOptions:
    """How to parse the files of a table. ``RecordDataset`` describes the fields."""

    format: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    quoting: bool | None = None
    skip_lines: int = 0
    #: Whether a blank line of CSV or TSV is a row whose cells are all missing.
    keeps_blank_rows: bool = False

    def __post_init__(self) -> None:
        if self.header is not None:
            object.__setattr__(self, "header", flag(self.header, "header"))
        check_decimal(self.decimal)
        mark, skip = self.delimiter, self.skip_lines
        if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
            raise ValueError(f"delimiter must be one character, such as ';': {mark!r}")
        if self.format not in (None, "json", *_EXTENSIONS):
            formats = list(_EXTENSIONS)
            raise ValueError(f"format must be in {formats}, not {self.format!r}")
        if not isinstance(skip, int) or skip < 0:
            raise ValueError(f"skip_lines must be a number of lines, not {skip!r}")

    def for_file(self, file: Path) -> TableOptions:
        """Return these options with the file's format filled in."""
        return dataclasses.replace(self, format=self._format_of(file))

    def _format_of(self, file: Path) -> str:
        if self.format:
            return "jsonl" if self.format == "json" else self.format
        for name, extensions in _EXTENSIONS.items():
            if plain_suffix(file) in extensions:
                return name
        if self.delimiter:
            return "csv"
        for extensions, advice in _OTHER_FILES.items():
            if plain_suffix(file) in extensions:
                raise ValueError(f"{file} is {advice}")
        raise ValueError(
            f"the name of {file} does not tell its format. End it in .csv, .tsv, "
            ".jsonl, .json, .parquet, .arrow or .tmx, or give the format, as in "
            "`format: jsonl`. In a recipe, a file of plain lines goes under `text`"
        )


@dataclass(frozen=True)
class RowRules:
    """Which rows of a table are kept. ``RecordDataset`` describes the fields."""

    where: Mapping[ColumnName, Test] = field(default_factory=dict)
    bad_rows: str = "error"
    required: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.bad_rows not in ("error", "skip"):
            raise ValueError(
                f"bad_rows must be 'error' or 'skip', not {self.bad_rows!r}"
            )
        if not isinstance(self.where, Mapping):
            raise ValueError(f"where must map columns to tests, not {self.where!r}")
        # Sorted, so that the order in which they were given does not change the keys.
        columns = sorted(map(checked_column, self.where), key=repr)
        where = {column: checked_test(self.where[column]) for column in columns}
        object.__setattr__(self, "where", where)
        object.__setattr__(self, "required", sorted(self.required))

    @property
    def may_drop_rows(self) -> bool:
        return bool(self.where) or self.bad_rows != "error"

    @property
    def ranked_columns(self) -> list[ColumnName]:
        return [column for column, test in self.where.items() if is_ranked(test)]


def table_key(
    file_hashes: Sequence[str],
    formats: Sequence[str | None],
    features: Features | None,
    options: TableOptions,
    rules: RowRules,
) -> str:
    """Return a key for the rows of all a table's files. Saved positions hold it."""
    # A header that is found gives the same rows as one that is declared.
    options = dataclasses.replace(options, header=options.header is not False)
    settings = _features_text(features), _options_text(options)
    key = digest(_TABLE_KEY_VERSION, file_hashes, formats, *settings)
    return digest(key, _rules_text(rules)) if rules.may_drop_rows else key


def file_key(
    file_hash: str,
    features: Features | None,
    options: TableOptions,
    rules: RowRules,
    types: Mapping[str, pa.DataType],
) -> str:
    """Return the key of one file's entry, whose fields are widened to ``types``."""
    parts = _features_text(features), _options_text(options), _rules_text(rules)
    return digest(_FILE_KEY_VERSION, file_hash, parts, repr(dict(types)))


def _options_text(options: TableOptions) -> str:
    names = "format header delimiter encoding decimal quoting skip_lines"
    return _key_text("TableOptions", options, names.split())


def _rules_text(rules: RowRules) -> str:
    return _key_text("RowRules", rules, ["where", "bad_rows", "required"])


def _features_text(features: Features | None) -> str:
    if features is None:
        return "None"
    items = (f"{name!r}: {_feature_text(f)}" for name, f in features.items())
    return "{" + ", ".join(items) + "}"


def _feature_text(feature: Feature | ImageFeature) -> str:
    if isinstance(feature, ImageFeature):
        return _key_text("ImageFeature", feature, ["column", "size", "method", "mode"])
    return _key_text("Feature", feature, ["column", "dtype", "shape", "default"])


def _key_text(
    title: str,
    settings: TableOptions | RowRules | Feature | ImageFeature,
    always: Sequence[str],
) -> str:
    """Spell out the fields ``always``, then any other that is not at its default."""
    given = [
        spec.name
        for spec in dataclasses.fields(settings)
        if spec.name not in always and getattr(settings, spec.name) != spec.default
    ]
    parts = (f"{name}={getattr(settings, name)!r}" for name in [*always, *given])
    return f"{title}({', '.join(parts)})"
