"""What a task tells the recipe builder about its rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from fairseq_ext.datasets.view import Collator, DatasetView
from fairseq_ext.recipe.build.raw_corpus import Original
from fairseq_ext.recipe.build.tokenizing import Tokenizers
from fairseq_ext.recipe.nodes import Node, Pair
from fairseq_ext.tokenizers import Tokenizer
from fairseq_ext.tokenizers.encoder import Symbols
from fairseq_ext.transforms import Words


@dataclass(frozen=True)
class Corpus:
    """One corpus on its way to a mix."""

    rows: DatasetView
    node: Node
    #: Its languages, which a swap exchanges.
    pair: Pair | None
    #: Whether its rows are a stock loader's finished samples, not lines of tokens.
    is_finished: bool = False
    #: What it was made from, if that is files.
    original: Original | None = None
    #: Whether maps have been applied, and whether they have exchanged its sides.
    is_mapped: bool = False
    is_swapped: bool = False
    #: Whether each row is a document, which may have several lines.
    has_documents: bool = False

    @property
    def files(self) -> list[Path]:
        texts = self.original.texts.values() if self.original else ()
        return list(dict.fromkeys(text.file for side in texts for text in side))


class Schema:
    """By default a task takes only ``task:`` and ``python:`` nodes, as they come."""

    #: The fields of tokens that recipes can fill; none if the task has its own samples.
    fields: tuple[str, ...] = ()
    #: Those that a table may lack.
    optional_fields: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ("task", "python")
    #: Where ``fairseq-ext vocab`` puts the dictionary, besides one for each language.
    dictionary_files: tuple[str, ...] = ("dict.txt",)
    #: Whether a stock loader's samples can share a batch with rows made from files.
    collates_stock_rows = True
    #: Tokens that the task adds beyond what fairseq's ``max_positions`` allows for.
    extra_positions = 0
    #: How many of the units that lengths count make a second, for audio.
    units_per_second: float | None = None
    #: Whether its audio has files of labels, each with a dictionary ``dict.EXT.txt``.
    reads_label_files = False
    #: A greater rate of ``<unk>`` in a field is a warning.
    high_unknown_rate = 0.05
    #: The task's own languages, if it translates.
    pair: Pair | None = None
    #: fairseq's ``--sample-break-mode``, if the task takes a record for a document.
    break_mode: str | None = None
    #: A longer line of a document is cut, for a task that would otherwise drop it.
    longest_line: int | None = None

    def __init__(self, task: Any) -> None:
        self.task = task
        self._words: dict[tuple[int, Tokenizer | None], Words] = {}
        self._symbols: dict[tuple[int, int], Symbols] = {}

    @classmethod
    def has_labels(cls) -> bool:
        return cls.labels is not Schema.labels

    def dictionary(self, field: str) -> Dictionary:
        side = "target" if field == "target" else "source"
        dictionary = dictionaries_of(self.task).get(side)
        if dictionary is None:
            raise ValueError(f"this task has no dictionary for the field {field!r}")
        return dictionary

    def symbols(self, field: str) -> Symbols:
        """Return a field's dictionary for tokenising, read once for all corpora."""
        dictionary = self.dictionary(field)
        key = id(dictionary), len(dictionary)
        return self._symbols.setdefault(key, Symbols(dictionary))

    def dictionary_name(self, field: str) -> str:
        """Return the path of a field's dictionary, for messages."""
        return str(Path(self.task.ext_data_folder) / self.dictionary_files[0])

    @cached_property
    def tokenizers(self) -> Tokenizers:
        return getattr(self.task, "ext_tokenizers", None) or Tokenizers()

    def words(self, field: str, tokenizer: Tokenizer | None = None) -> Words:
        """Return what a word is in a field; one table serves all corpora."""
        dictionary = self.dictionary(field)
        key = id(dictionary), tokenizer
        if key not in self._words:
            tags = [t for t in tags_of(self.task.ext_recipe) if t in dictionary]
            starts = tokenizer.word_starts(dictionary.symbols) if tokenizer else None
            self._words[key] = Words(dictionary, tags=tags, starts=starts)
        return self._words[key]

    def token(self, field: str, symbol: str) -> int:
        """Return a tag's id, or say how to add it to the dictionary."""
        dictionary = self.dictionary(field)
        if symbol not in dictionary:
            raise ValueError(
                f"the tag {symbol} is not in the dictionary "
                f"{self.dictionary_name(field)}. Add the line `{symbol} 1` at the end "
                "of that file (and of any that shares its embeddings); for a trained "
                "model, put it in place of an unused madeupword. `fairseq-ext vocab` "
                "makes dictionaries that have the recipe's tags"
            )
        return int(dictionary.index(symbol))

    def labels(self, node: Node, records: Any) -> DatasetView | None:
        """Return the ``label`` field of a table, for a task that has one."""
        return None

    def label_text(self, label: Any) -> str:
        return str(label)

    def finish(self, corpus: Corpus, split: str) -> DatasetView:
        """Turn a corpus, after its slices, filters and maps, into samples."""
        return corpus.rows

    def load_folder(self, node: Node, split: str, pair: Pair | None) -> Any:
        """Return the stock dataset of a ``task:`` node."""
        for key in ("label_dir", "remap"):
            if node.options.get(key):
                raise ValueError(
                    f"`{key}` on a `task` node is for ext_audio_finetuning and "
                    "ext_hubert_pretraining. Remove it"
                )
        return self.task.ext_load_folder(node.options["task"], split, pair)

    def from_stock(self, rows: DatasetView) -> DatasetView:
        """Mend what a stock loader made, such as lengths that it states wrongly."""
        return rows

    def collator(self, split: str) -> Collator | None:
        return None

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        """Return the options that a recipe cannot honour, each true if it was given."""
        return {}

    def check_folder(self, stock_task: Any, dataset: Any) -> None:
        """Raise if a ``task:`` folder does not go with the task's own."""


def dictionaries_of(task: Any) -> dict[str, Dictionary]:
    found = {}
    for side in ("source", "target"):
        try:
            dictionary = getattr(task, f"{side}_dictionary")
        except (NotImplementedError, AttributeError):
            continue
        if isinstance(dictionary, Dictionary):
            found[side] = dictionary
    return found


def tags_of(recipe: Any) -> list[str]:
    """Return the symbols that a recipe's maps put into rows."""
    steps = [step for node in (recipe.walk() if recipe else ()) for step in node.steps]
    listed = [step.options.get("token", []) for step in steps]
    tags = [t for item in listed for t in ([item] if isinstance(item, str) else item)]
    return list(dict.fromkeys(tags))
