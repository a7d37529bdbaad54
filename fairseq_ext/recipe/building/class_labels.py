"""From a table's labels to class numbers or regression targets."""

from __future__ import annotations

import reprlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.sources.scalar import Numbers
from fairseq_ext.formats.class_names import read_label_names
from fairseq_ext.recipe.building.files import open_records
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.building.slicing import Slicer
from fairseq_ext.recipe.nodes import Recipe, RecordsNode
from fairseq_ext.samples.trees import digest

_MAX_CLASSES = 1 << 20


class Classes(NamedTuple):
    """The classes' names, in order. Integer labels are named by their numbers."""

    names: list[str]
    #: For integer labels with no list of names, the numbers that training lacks.
    unseen: list[int]


class LabelColumn(Numbers):
    """One class number, or a vector of targets, for each row."""

    def checksum(self, epoch: int) -> str:
        return digest([self._values.array])


def numbered(count: int) -> list[str]:
    """Return the names of classes that have only numbers."""
    return list(map(str, range(count)))


def label_fields(table: RecordDataset) -> list[str]:
    return [field for field in table.fields if field.startswith("label")]


def _label_texts(table: RecordDataset) -> pa.Array:
    """Return each row's label, with single spaces between its words."""
    if len(label_fields(table)) > 1:
        raise ValueError("several label columns need --regression-target")
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(table.column("label0")))
    return pc.binary_join(words, pa.scalar(" ", pa.large_string()))


def _integers(table: RecordDataset) -> np.ndarray | None:
    """Return each row's label as a class number; None if the labels are names."""
    numbers = table.numbers("label0")
    if numbers is None:
        return None
    is_wrong = (numbers % 1 != 0) | (numbers < 0) | (numbers >= _MAX_CLASSES)
    if is_wrong.any():
        row = int(is_wrong.argmax())
        raise ValueError(
            f"{table.origin(row)}: the label {numbers[row]} is no class number. For "
            "scores add --regression-target; for class names list them in `labels`"
        )
    return numbers.astype(np.int64)


def _used_rows(
    node: RecordsNode, table: RecordDataset, schema: type[Schema]
) -> np.ndarray:
    """Return the rows of a table that its node's own ``columns`` and slice leave."""
    whole = RecipeCorpus(Corpus(table), node, None)
    [left] = Slicer(lambda _: whole, TextReader(schema, None, "train")).corpora(node)
    return left.rows.source_rows(np.arange(len(left.rows)))


def _listed_names(recipe: Recipe) -> list[str] | None:
    """Return the class names that the recipe's ``labels`` keys give, if any."""
    listed: list[str] | None = None
    for node in recipe.walk():
        if not isinstance(node, RecordsNode) or node.labels is None:
            continue
        given = node.labels
        names = given if isinstance(given, list) else read_label_names(given)
        names = [" ".join(name.split()) for name in names]
        if len(set(names)) < len(names) or listed not in (None, names):
            raise ValueError(
                f"{node.context}: `labels` must name each class once, and alike "
                "wherever the recipe has it"
            )
        listed = names
    return listed


def infer_classes(recipe: Recipe, schema: type[Schema]) -> Classes | None:
    """Return the classes that ``labels`` lists, or else those found in training."""
    if (listed := _listed_names(recipe)) is not None:
        return Classes(listed, [])
    training = [node for root in recipe.training_roots for node in root.walk()]
    texts: set[str] = set()
    integers: set[int] = set()
    for node in (node for node in training if isinstance(node, RecordsNode)):
        table = open_records(node, schema)
        rows, numbers = _used_rows(node, table, schema), _integers(table)
        if numbers is None:
            texts.update(_label_texts(table).take(rows).unique().to_pylist())
        else:
            integers.update(np.unique(numbers[rows]).tolist())
    if texts and integers:
        raise ValueError(
            f"{recipe.path}: some training tables have class names and others have "
            "numbers. Say which name is which number, with `labels`"
        )
    if integers:
        count = max(integers) + 1
        return Classes(numbered(count), sorted(set(range(count)) - integers))
    return Classes(sorted(texts), []) if texts else None


def check_order(
    trained: list[str], names: list[str], recipe: Recipe, is_resumed: bool
) -> None:
    """Raise unless each output of a checkpoint's model keeps its class.

    Fine-tuning may bring other classes, which the model then learns.
    """
    if len(trained) == len(names):
        changed = [old for old, new in zip(trained, names, strict=True) if old != new]
        has_moved = not set(changed).isdisjoint(names)
        # Sorting may have exchanged two new names, and nothing would show it.
        is_unsure = len(changed) > 1 and _listed_names(recipe) is None
        is_wrong = has_moved or (is_resumed and is_unsure)
    else:
        is_wrong = is_resumed
    if is_wrong:
        raise ValueError(
            f"the checkpoint's classes are {reprlib.repr(trained)}, but the recipe now "
            f"gives {reprlib.repr(names)}, so the model's outputs would stand for "
            "other classes. List them in `labels` in the checkpoint's order, with each "
            "new name in place of its old one. For another number of classes, use "
            "--finetune-from-model with a new --save-dir"
        )


def class_numbers(
    node: RecordsNode, table: RecordDataset, classes: Classes, schema: type[Schema]
) -> np.ndarray:
    """Return each row's class. Only the rows of the node's slice must have one."""
    texts = _label_texts(table)
    found = pc.index_in(texts, pa.array(classes.names, texts.type))
    numbers = np.asarray(found.fill_null(-1), np.int64)
    if (numbers < 0).any():
        # Some labels are no class's name. If they are numbers, they are positions.
        is_numbered = classes.names == numbered(len(classes.names))
        integers = _integers(table) if is_numbered or (numbers < 0).all() else None
        numbers = numbers if integers is None else integers
    unknown = (
        (numbers < 0)
        | (numbers >= len(classes.names))
        | np.isin(numbers, classes.unseen)
    )
    used = _used_rows(node, table, schema)
    if unknown[used].any():
        row = int(used[unknown[used]].min())
        raise ValueError(
            f"{table.origin(row)}: the label {texts[row].as_py()!r} is not among the "
            f"{len(classes.names) - len(classes.unseen)} classes of training. Correct "
            "it, or list all the classes in `labels`"
        )
    return numbers


def regression_targets(table: RecordDataset) -> np.ndarray:
    """Return an array with a row for each record and a column for each label."""
    columns = []
    for field in label_fields(table):
        column = table.numbers(field)
        if column is None:
            raise ValueError(
                f"{table.origin(0)}: --regression-target needs numbers, but the label "
                f"is {table.column(field)[0].as_py()!r}"
            )
        columns.append(column)
    return np.stack(columns, axis=1).astype(np.float32)
