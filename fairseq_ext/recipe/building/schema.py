"""What the builder is given: a run's plain values, and the layout of a task's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from fairseq.data import Dictionary

from fairseq_ext.core.languages import language_of
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.corpus.view import Collator, DatasetView
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.texts import Text
from fairseq_ext.recipe.building.raw_corpus import Original
from fairseq_ext.recipe.building.tokenizing import Tokenizers
from fairseq_ext.recipe.nodes import Node, Pair, Recipe, RecordsNode, TaskNode
from fairseq_ext.tokenizers import Tokenizer
from fairseq_ext.tokenizers.symbols import Symbols
from fairseq_ext.transforms import Seam, Words

#: The field of a clip's transcript.
TRANSCRIPT = "text"


@dataclass(frozen=True, kw_only=True)
class BuildInputs:
    """All that the builder knows of a run."""

    #: The dictionaries of the ``source`` and the ``target``, as far as there are any.
    dictionaries: Mapping[str, Dictionary]
    #: Holds the dictionaries, and the splits that the recipe lacks.
    data_folder: Path
    #: Runs fairseq's own loader on a folder, split and pair, and returns its dataset.
    load_folder: Callable[[Path, str, Pair | None], Any]
    #: Gives a ``python`` node's function its first argument. The result must pickle.
    bind: Callable[[Callable[..., Any]], Callable[..., Any]]
    seed: int = 1
    #: The languages of a corpus that has no ``pair``, in a run that translates.
    pair: Pair | None = None
    recipe: Recipe | None = None
    tokenizers: Tokenizers = field(default_factory=Tokenizers)
    one_corpus_batches: bool = False
    #: Whether a record is one line and no document, as in a run begun by release 0.1.0.
    records_are_lines: bool = False


@dataclass(frozen=True)
class RecipeCorpus:
    """The record of one corpus before it is mixed, and what the recipe knows of it."""

    rows: Corpus
    node: Node
    #: Its languages, which a swap exchanges.
    pair: Pair | None
    #: Whether its rows are a stock loader's finished samples, not lines of tokens.
    is_finished: bool = False
    #: Its rows before `augment`, slices, filters and maps, if they come from files.
    original: Original | None = None
    #: The recipe's maps, as opposed to any that a `python` node's rows came with.
    maps: tuple[Transform, ...] = ()
    #: Whether each row is a document, which may have several lines.
    has_documents: bool = False

    @property
    def is_swapped(self) -> bool:
        return sum(transform.swaps_sides for transform in self.maps) % 2 == 1

    @property
    def has_python_map(self) -> bool:
        return any(transform.runs_user_code for transform in self.maps)

    @property
    def clips(self) -> Clips | None:
        return self.original.clips if self.original else None

    @property
    def files(self) -> list[Path]:
        texts = self.original.texts.values() if self.original else ()
        return list(dict.fromkeys(text.file for side in texts for text in side))


class Schema:
    """The fields of a task's rows, and how rows become its samples and batches.

    Each task has a subclass. This base takes only ``task`` and ``python`` nodes, and
    leaves their samples as they are.
    """

    #: The fields of tokens that recipes can fill; none if the task has its own samples.
    fields: tuple[str, ...] = ()
    #: The fields that a table may lack.
    optional_fields: tuple[str, ...] = ()
    #: The kinds of corpus that the task can read.
    kinds: tuple[str, ...] = ("task", "python")
    #: Where ``fairseq-ext vocab`` puts the dictionary. A task that translates has none
    #: here, and a ``dict.LANG.txt`` for each language.
    dictionary_files: tuple[str, ...] = ("dict.txt",)
    #: The other files that the stock task needs, which ``vocab`` writes if missing.
    default_files: ClassVar[Mapping[str, bytes]] = {}
    #: Whether a stock loader's samples can share a batch with rows made from files.
    collates_stock_rows = True
    #: Whether ``finish`` adds noise, which each corpus must have of its own.
    adds_noise = False
    #: Tokens that the task adds beyond what fairseq's ``max_positions`` allows for.
    extra_positions = 0
    #: Whether a row is a clip of audio, and the rate that clips are brought to.
    reads_audio = False
    sample_rate: int | None = None
    #: For audio, the length of one second.
    units_per_second: float | None = None
    #: Whether its audio has files of labels, each with a dictionary ``dict.EXT.txt``.
    reads_label_files = False
    #: A greater rate of ``<unk>`` in a field gets a warning.
    high_unknown_rate = 0.05
    #: fairseq's ``--sample-break-mode``, if the task reads a record as a document.
    break_mode: str | None = None
    #: A longer line of a document is split, for a task that would otherwise drop it.
    longest_line: int | None = None

    def __init__(self, inputs: BuildInputs) -> None:
        self.inputs = inputs
        self.pair = inputs.pair
        self._words: dict[tuple[int, Tokenizer | None], Words] = {}
        self._seams: dict[tuple[object, ...], Seam] = {}
        self._symbols: dict[tuple[int, int], Symbols] = {}

    @classmethod
    def has_labels(cls) -> bool:
        return cls.labels is not Schema.labels

    @classmethod
    def fields_of(cls, node: Node) -> tuple[str, ...]:
        """Return the fields of tokens that one corpus fills."""
        return cls.fields

    def is_running_text(self, node: Node) -> bool:
        """Say whether a corpus's lines are packed into blocks. Prompts are not."""
        return self.break_mode is not None and self.fields_of(node) == self.fields

    def takes_tags(self, layout: Sequence[str]) -> bool:
        """Say whether the task can honour this value of ``language_tags``."""
        return self.pair is not None

    @property
    def tokenizers(self) -> Tokenizers:
        return self.inputs.tokenizers

    def dictionary(self, field: str) -> Dictionary:
        side = "target" if field == "target" else "source"
        dictionary = self.inputs.dictionaries.get(side)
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
        return str(self.inputs.data_folder / self.dictionary_files[0])

    def words(self, field: str, tokenizer: Tokenizer | None = None) -> Words:
        """Return which of a field's tokens begin words; all corpora share the table."""
        dictionary, recipe = self.dictionary(field), self.inputs.recipe
        key = id(dictionary), tokenizer
        if key not in self._words:
            tags = [tag for tag in recipe.tags() if tag in dictionary] if recipe else []
            self._words[key] = Words(dictionary, tags=tags, tokenizer=tokenizer)
        return self._words[key]

    def seam(
        self, field: str, tokenizer: Tokenizer | None, language: str | None
    ) -> Seam:
        """Return how a field's rows are joined. Like languages share the tables."""
        dictionary, known = self.dictionary(field), language_of(language)
        key = id(dictionary), tokenizer, known and known.spaces_sentences
        if key not in self._seams:
            self._seams[key] = Seam(dictionary, tokenizer, language)
        return self._seams[key]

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

    def labels(self, node: RecordsNode, records: RecordDataset) -> DatasetView | None:
        """Return the ``label`` field of a table, for a task that has one."""
        return None

    def planning_state(self) -> dict[str, Any]:
        """Return, as JSON values, what a checkpoint or a model has set for its rows."""
        return {"records_are_lines": self.inputs.records_are_lines}

    def restore_planning_state(self, state: dict[str, Any]) -> None:
        """Make the rows as they were in training, where there is no model."""
        self.inputs = replace(self.inputs, records_are_lines=state["records_are_lines"])

    def label_text(self, label: Any) -> str:
        """Return a sample's ``label`` as ``preview`` shows it."""
        return str(label)

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        """Turn a corpus, after its slices, filters and maps, into samples."""
        return corpus.rows

    @classmethod
    def folder_text(cls, node: TaskNode, split: str) -> Sequence[Text]:
        """Return the raw text of a ``task`` node, if it has any for ``vocab``."""
        return ()

    def open_table(
        self,
        node: RecordsNode,
        split: str,
        table: RecordDataset,
        clips: Clips,
        texts: Mapping[str, Sequence[Text]],
    ) -> RecipeCorpus:
        """Return the corpus of a table of clips, for a task that reads audio."""
        raise NotImplementedError

    def with_audio_map(self, rows: Corpus, transform: Transform) -> Corpus:
        """Return a corpus with a map of its waveforms, for a task that reads audio."""
        raise NotImplementedError

    def open_folder(self, node: TaskNode, split: str, seed: int) -> RecipeCorpus | None:
        """Return the corpus of a ``task`` node; None leaves it to the stock loader."""
        return None

    def load_folder(self, node: TaskNode, split: str, pair: Pair | None) -> Any:
        """Return the stock dataset of a ``task`` node."""
        refuse_label_keys(node)
        return self.inputs.load_folder(node.folder, split, pair)

    def from_stock(self, rows: DatasetView) -> DatasetView:
        """Correct a stock loader's dataset, such as lengths that it states wrongly."""
        return rows

    def collator(self, split: str) -> Collator | None:
        """Return the function that makes batches; None leaves each corpus its own."""
        return None


def refuse_label_keys(node: TaskNode) -> None:
    for key, value in ("label_dir", node.label_dir), ("remap", node.remap):
        if value:
            raise ValueError(
                f"`{key}` on a `task` node is for ext_audio_finetuning and "
                "ext_hubert_pretraining. Remove it"
            )
