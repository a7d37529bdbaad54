"""Whether two datasets make batches in the same way."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from fairseq.data import (
    BaseWrapperDataset,
    ConcatDataset,
    Dictionary,
    FairseqDataset,
    LanguagePairDataset,
    NestedDictionaryDataset,
)

from fairseq_ext.samples.labelling import Labelled
from fairseq_ext.samples.padding import Collator, pad_collate
from fairseq_ext.samples.rows import Samples

# The attributes that fairseq's own collaters read from their dataset.
_SETTINGS = (
    *("left_pad", "left_pad_source", "left_pad_target", "pad_idx", "eos", "pad"),
    *("input_feeding", "pad_to_multiple", "fixed_pad_length", "pad_to_bsz"),
    *("src_lang_id", "tgt_lang_id", "src_dict", "tgt_dict", "vocab"),
    *("sample_rate", "normalize", "max_sample_size", "n_frames_per_step"),
)


def collating_part(dataset: Any) -> Any:
    """Return the dataset whose ``collater`` does the work, or None if none does."""
    while True:
        method = getattr(type(dataset), "collater", None)
        if method is BaseWrapperDataset.collater:
            dataset = dataset.dataset
        elif method is ConcatDataset.collater:
            dataset = dataset.datasets[0]
        elif method is FairseqDataset.collater or not hasattr(dataset, "collater"):
            return None
        else:
            return dataset


def layout_of(collator: Collator) -> dict[str, Any]:
    """Return the settings that shape a collator's batches, by name."""
    if hasattr(collator, "layout"):
        return dict(collator.layout)
    owner: Any = getattr(collator, "__self__", None)
    if owner is None or collator.__name__ != "collater":
        return {"collator": getattr(collator, "__code__", collator)}
    owner = collating_part(owner)
    if owner is None:
        return {}
    method: Any = getattr(type(owner), "collater", collator)
    kind = "translation" if method is LanguagePairDataset.collater else None
    layout = {"collator": kind or getattr(method, "__qualname__", method)}
    for name in _SETTINGS:
        value = getattr(owner, name, NotImplemented)
        if isinstance(value, int | float | str | Dictionary | None):
            layout[name] = value
    if method is NestedDictionaryDataset.collater:
        layout["fields"] = list(owner.defn)
        for field, part in owner.defn.items():
            inner = layout_of(part.collater) if hasattr(part, "collater") else {}
            layout.update({f"{field}.{name}": value for name, value in inner.items()})
    return layout


def first_difference(ours: Dictionary, theirs: Dictionary) -> int | None:
    """Return the first id of ``theirs`` that means something else in ``ours``.

    Symbols added at the end of ours, or in place of padding, are no difference.
    """
    if ours.symbols[: len(theirs)] != theirs.symbols:
        for index, symbol in enumerate(theirs.symbols):
            differs = index >= len(ours) or ours.symbols[index] != symbol
            if differs and not symbol.startswith("madeupword"):
                return index
    return None


def _differ(first: Any, second: Any) -> bool:
    """Say whether two values of a setting would give different batches."""
    if isinstance(first, Dictionary) and isinstance(second, Dictionary):
        shorter, longer = sorted((first, second), key=len)
        return first_difference(longer, shorter) is not None
    if isinstance(first, Dictionary) or isinstance(second, Dictionary):
        return False
    try:
        return first is not second and bool(first != second)
    except (ValueError, RuntimeError):  # Comparing arrays gives no single answer.
        return True


def common_collator(collators: Mapping[str, Collator | None]) -> Collator | None:
    """Return the one collator that serves all corpora, or name two that disagree."""
    given = [(name, c) for name, c in collators.items() if c is not None]
    if len(given) < 2:
        return given[0][1] if given else None
    first_name, first = given[0]
    expected = layout_of(first)
    for name, collator in given[1:]:
        layout = expected if collator is first else layout_of(collator)
        for setting in [key for key in expected if key in layout]:
            if _differ(expected[setting], layout[setting]):
                detail = f"{setting} is {expected[setting]} and {layout[setting]}"
                if isinstance(layout[setting], Dictionary):
                    detail = f"their dictionaries ({setting}) differ"
                raise ValueError(
                    f"corpora {first_name!r} and {name!r} are collated differently: "
                    f"{detail}. Make them agree, or give the mix one collator with "
                    ".collate(fn), or keep them apart with --one-corpus-batches"
                )
    return first


class CorpusCollators:
    """A collator for each corpus, where every batch is of one corpus."""

    def __init__(
        self, collators: Sequence[Collator | None], corpora: Sequence[int]
    ) -> None:
        """Take each child's collator, and the number of corpora in each child."""
        self.each: list[Collator | None] = []
        for collator, count in zip(collators, corpora, strict=True):
            if isinstance(collator, CorpusCollators):
                self.each += collator.each
            else:
                self.each += [collator] * count
        found = (layout_of(c).get("pad_to_multiple", 1) for c in self.each if c)
        self.layout = {"pad_to_multiple": math.lcm(*found)}

    def of(self, corpora: np.ndarray | None) -> Collator | None:
        """Return the collator of the one corpus that a batch's rows are from."""
        if corpora is None:
            raise ValueError(
                "the corpus of these samples is unknown, so their collater is too. "
                "Make them dicts, or give the task to register_recipe_task"
            )
        if corpora.min() != corpora.max():
            raise ValueError(
                "a batch has rows of several corpora, though the mix has "
                "one_corpus_batches. Let the mix itself form the batches"
            )
        return self.each[int(corpora[0])]

    def __call__(self, samples: Samples, **options: Any) -> Any:
        return (self.of(Labelled.corpora(samples)) or pad_collate)(samples, **options)
