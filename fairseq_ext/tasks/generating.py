"""Making ``fairseq-generate`` decode and score each row as its own corpus needs."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

from fairseq.scoring.bleu import SacrebleuScorer, Scorer

from fairseq_ext.core.languages import language_by_script
from fairseq_ext.metrics.bleu import bleu_tokenizer
from fairseq_ext.metrics.generation import Translations
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import FilesNode
from fairseq_ext.tasks import run
from fairseq_ext.tasks.corpus_languages import CorpusLanguages
from fairseq_ext.tasks.row_decoder import RowDecoder, for_pair
from fairseq_ext.tasks.splits import Splits


class Generation:
    """Follows the command through one split, by watching ``inference_step``.

    After that step, fairseq (0.12.2 and main) goes through the batch's rows in order.
    It decodes each one's source, reference and hypotheses, and then scores it.
    """

    def __init__(self, splits: Splits, languages: CorpusLanguages) -> None:
        self._splits, self._settings = splits, splits.settings
        self._task, self._languages = splits.schema.task, languages
        self._decoders: list[RowDecoder] = []
        self._translations: Translations | None = None
        #: The corpus of each row of the batch that has yet to be scored.
        self._unscored: collections.deque[int] = collections.deque()

    def by_row(self, decoder: Any, source_tags: Collection[str]) -> Any:
        """Return ``--bpe`` or ``--tokenizer``, heeding each row's own language."""
        if decoder is None:
            return None
        self._decoders.append(RowDecoder(decoder, self._languages.pairs, source_tags))
        return self._decoders[-1]

    def meet_scorer(self, scorer: Any, scoring_settings: Any, dictionary: Any) -> None:
        """Take the scorer that fairseq builds just before it begins to decode."""
        task = self._task
        if dictionary is not task.target_dictionary:
            return  # This task only validated, and the process now decodes another.
        if isinstance(scorer, SacrebleuScorer):
            self._tokenize_by_language(scorer)
        elif isinstance(scorer, Scorer):
            self._score_characters(scorer, dictionary)
        if self._settings.corpus_metrics:
            self._add_table(scorer, scoring_settings)
        decode = task.inference_step

        def inference_step(
            generator: Any, models: Any, sample: Any, **more: Any
        ) -> Any:
            hypotheses = decode(generator, models, sample, **more)
            self._note(generator, sample, hypotheses)
            return hypotheses

        # On the instance, so as to see the hypotheses after every subclass has.
        task.inference_step = inference_step

    def _note(self, generator: Any, sample: Any, hypotheses: Any) -> None:
        owners = self._languages.owners(sample)
        self._unscored = collections.deque(owners)
        given = 1 if sample.get("target") is None else 2
        best = self._settings.get("generation", "nbest", 1)
        for decoder in self._decoders:
            decoder.expect(
                (owner, line == 0)
                for owner, beam in zip(owners, hypotheses, strict=True)
                for line in range(given + len(beam[:best]))
            )
        if self._translations:
            self._translations.add(generator, sample, hypotheses, owners)

    def _tokenize_by_language(self, scorer: Any) -> None:
        names, add = self._languages.bleu_tokenizers, scorer.add_string

        def add_string(reference: str, hypothesis: str) -> None:
            name = names[self._unscored.popleft()]
            name = name or language_by_script([reference]).bleu
            scorer.tokenizer.tokenizer = bleu_tokenizer(name)
            add(reference, hypothesis)

        scorer.add_string = add_string

    def _score_characters(self, scorer: Any, dictionary: Any) -> None:
        """Let the default scorer, which splits on spaces, score text that has none."""
        joining = self._settings.get("common_eval", "post_process")
        if joining not in ("none", "sentencepiece"):
            return  # It scores tokens, or words that the user has set apart.
        lack_spaces = [t and not t.spaces_words for t in self._languages.targets]

        def add_string(*texts: str) -> None:
            split = (
                bleu_tokenizer("char") if lack_spaces[self._unscored.popleft()] else str
            )
            scorer.add(*(dictionary.encode_line(split(text)) for text in texts))

        if any(lack_spaces):
            scorer.add_string = add_string

    def _add_table(self, scorer: Any, scoring_settings: Any) -> None:
        """Record what the task decodes, and put the table after the scorer's line."""
        if self._settings.get("generation", "replace_unk") is not None:
            raise ValueError(
                "--corpus-metrics cannot go with --replace-unk. Remove one"
            )
        tokenizers, pooled = self._languages.bleu_tokenizers, scorer.result_string
        translations = self._translations = Translations(
            self._languages.names,
            self._text_corpora(),
            self._task.target_dictionary,
            self._settings.get("common_eval", "post_process"),
            self._decoders_by_corpus(),
        )

        def result_string(*args: Any, **kwargs: Any) -> str:
            lines = [pooled(*args, **kwargs)]
            shards = self._settings.get(
                "distributed_training", "distributed_world_size", 1
            )
            if shards > 1:
                lines.append(f"These scores are of one shard of {shards}.")
            return "\n".join([*lines, translations.table(tokenizers, scoring_settings)])

        scorer.result_string = result_string

    def _decoders_by_corpus(self) -> list[list[Any]]:
        task, cfg = self._task, self._settings.cfg
        # A legacy task has no groups of settings, but all flags in its namespace.
        is_grouped = run.group(cfg, "common") is not None
        decoders = [
            build(run.group(cfg, name) if is_grouped else cfg)
            for name, build in (
                ("bpe", task.build_bpe),
                ("tokenizer", task.build_tokenizer),
            )
        ]
        return [
            [for_pair(decoder, pair) for decoder in decoders if decoder is not None]
            for pair in self._languages.pairs
        ]

    def _text_corpora(self) -> dict[str, RecipeCorpus]:
        """Return the corpora of the split being decoded, if any has text, by name."""
        split = self._splits.name_of(self._languages.dataset)
        root = self._splits.node_of(split) if split else None
        if not (split and root and any(isinstance(n, FilesNode) for n in root.walk())):
            return {}
        corpora = self._splits.corpora(split, maps=False)
        if not root.children:
            return {self._languages.names[0]: corpora[0]}
        return {corpus.node.name: corpus for corpus in corpora}
