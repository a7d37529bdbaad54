"""Collects the hypotheses and references of ``fairseq-generate`` by corpus."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fairseq import scoring
from fairseq.data import Dictionary, data_utils

from fairseq_ext.metrics.references import Ids, content_ids, file_references
from fairseq_ext.metrics.table import Scored, score_table
from fairseq_ext.recipe.building.schema import RecipeCorpus

logger = logging.getLogger(__name__)


def on_next_scorer(extend: Callable[[Any, Any, Dictionary], None]) -> None:
    """Call ``extend`` with the next scorer that fairseq builds, and its arguments.

    fairseq-generate (0.12.2 and main) has no hook for its end. But it builds a scorer
    just after its iterator, and its last line is that scorer's ``result_string``.
    """
    stock = getattr(scoring.build_scorer, "__wrapped__", scoring.build_scorer)

    @functools.wraps(stock)
    def build_scorer(settings: Any, dictionary: Dictionary) -> Any:
        scoring.build_scorer = stock
        scorer = stock(settings, dictionary)
        extend(scorer, settings, dictionary)
        return scorer

    scoring.build_scorer = build_scorer


class _Row(NamedTuple):
    number: int
    hypothesis: str


class Translations:
    """The best hypothesis of each row, by corpus and reference.

    Args:
        names: The split's corpora, as a batch's ``corpus`` numbers them.
        corpora: Those of them that were read from text, before their maps.
        post_process: fairseq's ``--post-process``.
        decoders: For each corpus, ``--bpe`` and then ``--tokenizer``, where set.
    """

    def __init__(
        self,
        names: Sequence[str],
        corpora: Mapping[str, RecipeCorpus],
        dictionary: Dictionary,
        post_process: str | None,
        decoders: Sequence[Sequence[Any]],
    ) -> None:
        self._names, self._dictionary = names, dictionary
        self._post_process = post_process
        self._decoders = dict(zip(names, decoders, strict=True))
        self._rows: list[dict[Ids, list[_Row]]] = [defaultdict(list) for _ in names]
        self._lacks_references = False
        # Read now, because fairseq adds words to the dictionary as it scores.
        self._references = {
            name: file_references(
                corpus, dictionary, functools.partial(self._join, name)
            )
            for name, corpus in corpora.items()
            if name in names
        }

    def _join(self, name: str, tokens: str) -> str:
        """Turn a line of tokens into text, as fairseq does for its D- and T- lines."""
        text: str = data_utils.post_process(tokens, self._post_process)
        for decoder in self._decoders[name]:
            text = decoder.decode(text)
        return text

    def add(
        self, generator: Any, sample: dict[str, Any], hypotheses: Any, owners: list[int]
    ) -> None:
        """Note a call of ``inference_step``, its result, and each row's corpus."""
        if sample.get("target") is None:
            if not self._lacks_references:
                logger.warning("--corpus-metrics cannot score rows with no reference")
            self._lacks_references = True
            return
        hidden = getattr(generator, "symbols_to_strip_from_output", {generator.eos})
        numbers, targets = sample["id"].tolist(), sample["target"].tolist()
        for number, owner, target, beam in zip(
            numbers, owners, targets, hypotheses, strict=True
        ):
            tokens = self._dictionary.string(
                beam[0]["tokens"].cpu(), extra_symbols_to_ignore=hidden
            )
            ids = content_ids((n for n in target if n not in hidden), self._dictionary)
            text = self._join(self._names[owner], tokens)
            self._rows[owner][ids].append(_Row(number, text))

    def table(self, tokenizers: Sequence[str | None], scoring_settings: Any) -> str:
        """Return the scores, or nothing if no row had a reference."""
        if not any(self._rows):
            return ""
        corpora = {
            name: self._with_references(name, rows)
            for name, rows in zip(self._names, self._rows, strict=True)
        }
        return score_table(corpora, tokenizers, scoring_settings)

    def _with_references(
        self, name: str, by_ids: dict[Ids, list[_Row]]
    ) -> list[Scored]:
        scored: list[Scored] = []
        unknown = 0
        for ids, rows in by_ids.items():
            texts = self._references.get(name, {}).get(ids, [])
            if len(set(texts)) == 1:
                texts = texts[:1] * len(rows)
            # Several texts may have the same ids. Only their order tells them apart.
            if len(texts) != len(rows):
                tokens = self._dictionary.string(ids, escape_unk=True)
                texts = [self._join(name, tokens)] * len(rows)
                unknown += len(rows) * (self._dictionary.unk() in ids)
            scored += zip((row.hypothesis for row in sorted(rows)), texts, strict=True)
        if unknown:
            logger.warning(
                "%r: %d references were rebuilt from ids that include <unk>, so its "
                "scores are not those of the original text",
                name,
                unknown,
            )
        return scored
