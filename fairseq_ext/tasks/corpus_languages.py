"""The languages of each corpus of a split, for decoding and scoring it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from fairseq_ext.core.languages import Language, language_by_script, language_of
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.metrics.bleu import bleu_tokenizer
from fairseq_ext.recipe.nodes import Node, Pair
from fairseq_ext.recipe.nodes.maps import swaps_sides
from fairseq_ext.tasks.splits import Splits, corpus_names

#: The targets that show the script of a corpus whose language is unknown.
_SAMPLED_ROWS = 200
_DEFAULT_TOKENIZER = "13a"


class CorpusLanguages:
    """Describes one loaded split. Each list has an item for each of its corpora."""

    def __init__(self, splits: Splits, dataset: Any) -> None:
        self._splits, self._settings, self.dataset = splits, splits.settings, dataset
        self.names = corpus_names(dataset)

    def owners(self, sample: dict[str, Any]) -> list[int]:
        """Return the number of the corpus of each row of a batch."""
        is_mixed = len(self.names) > 1
        return sample["corpus"].tolist() if is_mixed else [0] * len(sample["id"])

    @cached_property
    def pairs(self) -> list[Pair | None]:
        """The source's and the target's language. None if the task has none."""
        default, split = self._splits.schema.pair, self._splits.name_of(self.dataset)
        combine = self._settings.get("dataset", "combine_valid_subsets", False)
        root = self._splits.node_of(split, combine) if split and default else None
        by_path = dict(_pairs_by_path(root, default)) if root and default else {}
        # A node of the user's own may hold several corpora, whose names go on from its.
        return [
            next((p for at, p in by_path.items() if f"{name}/".startswith(at)), default)
            for name in self.names
        ]

    @cached_property
    def targets(self) -> list[Language | None]:
        """The target's language, by its code or else by its script."""
        return [
            pair
            and (language_of(pair[1]) or language_by_script(self._text(name, pair)))
            for name, pair in zip(self.names, self.pairs, strict=True)
        ]

    def _text(self, name: str, pair: Pair) -> list[str]:
        """Return the text of a corpus's first targets."""
        corpus: Any = () if self.dataset is None else self.dataset
        if isinstance(corpus, DatasetView):
            corpus = corpus.corpora.get(name, corpus)
        rows = (corpus[n] for n in range(min(len(corpus), _SAMPLED_ROWS)))
        targets = (row["target"] for row in rows if row.get("target") is not None)
        lines = map(self._splits.schema.dictionary("target").string, targets)
        codec = self._splits.card.codec
        return list(map(codec.for_pair(pair).decode, lines) if codec else lines)

    @cached_property
    def bleu_tokenizers(self) -> Sequence[str | None]:
        """The name of BLEU's tokenizer. Where it is None, the references must decide.

        Reading this raises if one of them needs a library that is missing.
        """
        if chosen := self._chosen_tokenizer():
            names: list[str | None] = [chosen] * len(self.names)
        else:
            names = [language and language.bleu for language in self.targets]
        for name in filter(None, names):
            bleu_tokenizer(name)
        return names

    def _chosen_tokenizer(self) -> str | None:
        """Return the tokenizer that the flags name for all corpora, if any."""
        get = self._settings.get
        if get("task", "eval_tokenized_bleu") and get("task", "eval_bleu"):
            return "none"
        if typed := get("task", "sacrebleu_tokenizer"):
            return str(typed)
        # A hydra config may set fairseq's own option, which has a default.
        name = str(get("scoring", "sacrebleu_tokenizer", _DEFAULT_TOKENIZER))
        is_set = name != _DEFAULT_TOKENIZER or get("scoring", "sacrebleu_char_level")
        return name if is_set else None


def _pairs_by_path(node: Node, default: Pair) -> Iterator[tuple[str, Pair]]:
    """Yield each corpus below a node, as ``german/news/``, with its languages."""
    for path, corpus, steps in node.mapped_corpora():
        source, target = corpus.pair or default
        yield path, (target, source) if swaps_sides(steps) else (source, target)
