"""Language tags in rows and in decoding.

===========  ==================  ==================  ===========================
Layout       Source              Target              Decoding
===========  ==================  ==================  ===========================
sides        ``s t X </s>``      ``Y </s>``
``m2m``      ``s X </s>``        ``t Y </s>``        ``t`` is forced
``mbart``    ``X </s> s``        ``Y </s> t``        starts and stops at ``t``
===========  ==================  ==================  ===========================
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import numpy as np
import torch
from fairseq import utils
from torch import Tensor

from fairseq_ext.collators.columns import has_field
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.recipe.tags import MBART, spelt
from fairseq_ext.samples.rows import Samples, as_rows
from fairseq_ext.tasks import run

Hypotheses = list[list[dict[str, Any]]]
#: A task's ``inference_step`` of a sample, a prefix and constraints.
Decode = Callable[[dict[str, Any], Tensor | None, Tensor | None], Hypotheses]
_CODE = r"([a-z]{2,3}(?:_[A-Za-z]{2,4})?)"
_TAG = re.compile(rf"__{_CODE}__|\[{_CODE}\]")


class TagTarget(Transform):
    """Tags the targets of rows, unless they have none, as in some test splits.

    Args:
        fault: The error for rows without a target, if they cannot be decoded.
    """

    def __init__(self, tagging: Transform, fault: str | None) -> None:
        self._tagging, self._fault = tagging, fault

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        if has_field(as_rows(samples), "target"):
            return self._tagging.apply(samples, rows, key)
        if self._fault and len(samples):
            raise ValueError(self._fault)
        return samples

    def max_lengths(self, lengths: Lengths) -> Lengths:
        if "target" in lengths or "source" not in lengths:
            return self._tagging.max_lengths(lengths)
        return lengths


def source_tags(
    layout: Sequence[str], pair: Pair, known: Container[str]
) -> tuple[list[str], list[str]]:
    """Return the tags that go before a source, and those that go after its ``</s>``.

    Args:
        known: The source dictionary's symbols, which decide how a tag is spelt.
    """
    tags = [spelt(pair[side == "target"], layout, known) for side in layout]
    return ([], tags) if layout == MBART else (tags, [])


def language_named(symbol: str) -> str | None:
    """Return the language of a tag such as __de__, __deu_Latn__ or [de_DE]."""
    match = _TAG.fullmatch(symbol)
    return (match[1] or match[2]) if match else None


def with_neighbours(tags: Collection[int], symbols: list[str]) -> set[int]:
    """Add the tags that are adjacent to these in the dictionary.

    A model's tags are listed together. Elsewhere, ``[sic]`` may be just a word.
    """
    found = set(tags)
    for tag, step in itertools.product(tags, (-1, 1)):
        at = tag + step
        while at not in found and at < len(symbols) and language_named(symbols[at]):
            found.add(at)
            at += step
    return found


def target_tags(sample: dict[str, Any], pad: int, at: int, default: int) -> Tensor:
    """Return token ``at`` of each row's decoder input; ``default`` if there is none."""
    source = sample["net_input"]["src_tokens"]
    inputs = sample["net_input"].get("prev_output_tokens")
    if inputs is None:
        return source.new_full((len(source),), default)
    places = inputs.ne(pad).int().argmax(1, keepdim=True) + at
    return inputs.gather(1, places.clamp(max=inputs.size(1) - 1)).squeeze(1)


def begun_with(tags: Tensor, prefix: Tensor | None, pad: int) -> Tensor:
    """Return a prefix that begins with each row's tag; ``pad`` stands for no tag."""
    if prefix is None:
        return tags.unsqueeze(1)
    if (prefix[:, 0].eq(tags) | tags.eq(pad)).all():  # As --prefix-size gives it.
        return prefix
    return torch.cat([tags.unsqueeze(1), prefix], 1)


def decode_between(
    tags: Tensor, generator: Any, decode: Decode, inputs: tuple[Any, Any, Any]
) -> Hypotheses:
    """Decode rows that start and stop at their tags, as mBART's do.

    A generator has one end token, so the rows of each tag are decoded apart.
    """
    found: dict[int, Any] = {}
    for tag in tags.unique().tolist():
        rows = tags.eq(tag).nonzero().squeeze(1)
        part = utils.apply_to_sample(lambda t, rows=rows: t[rows], list(inputs))
        with run.changed(generator, eos=tag):
            found.update(zip(rows.tolist(), decode(*part), strict=True))
    return [found[row] for row in range(len(tags))]


def hidden(tokens: Tensor, tags: Collection[int], bos: int) -> Tensor:
    """Replace tags by ``<s>``, which fairseq never prints. Scores stay aligned."""
    return tokens.masked_fill(torch.isin(tokens, tokens.new_tensor([*tags])), bos)
