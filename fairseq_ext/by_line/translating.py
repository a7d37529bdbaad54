"""The translation of each row, as ``fairseq-generate`` prints it on its ``D-`` line."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
from fairseq import utils
from fairseq_cli.generate import get_symbols_to_strip_from_output

from fairseq_ext.by_line.model import LoadedModels
from fairseq_ext.by_line.output import Progress
from fairseq_ext.core.lengths import Lengths
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.samples.rows import Samples, as_rows
from fairseq_ext.tasks.row_decoder import for_pair


class EmptyTarget(Transform):
    """Gives each row a target with no words, which will carry its language's tag."""

    def __init__(self, eos: int) -> None:
        self._eos = eos

    def apply(self, samples: Samples, rows: np.ndarray, key: int) -> Samples:
        target = Ragged(np.full(len(rows), self._eos), np.ones(len(rows), np.int64))
        return as_rows(samples).replace("target", target)

    def max_lengths(self, lengths: Lengths) -> Lengths:
        return {**lengths, "target": np.ones_like(lengths["source"])}


class Translator:
    """Gives the best hypothesis for each row, as text in the language ``pair[1]``.

    Args:
        language_model: The model of ``--lm-path``, if any.
    """

    def __init__(
        self, loaded: LoadedModels, split: str, pair: Pair, language_model: Any
    ) -> None:
        self._loaded, self._split, self._pair = loaded, split, pair
        task, cfg = loaded.task, loaded.cfg
        for model in filter(None, [*loaded.models, language_model]):
            loaded.place(model)
            model.prepare_for_inference_(cfg)
        fusion = {"lm_model": language_model, "lm_weight": cfg.generation.lm_weight}
        self._generator = task.build_generator(
            loaded.models, cfg.generation, extra_gen_cls_kwargs=fusion
        )
        decoders = task.build_bpe(cfg.bpe), task.build_tokenizer(cfg.tokenizer)
        self._decoders = [for_pair(own, pair) for own in decoders if own is not None]

    def __call__(self, corpus: RecipeCorpus, progress: Progress) -> list[str | None]:
        loaded, corpus = self._loaded, replace(corpus, pair=self._pair)
        prefix_size = loaded.cfg.generation.prefix_size
        finished = loaded.schema.finish(corpus, self._split)
        dataset = loaded.collated(finished, corpus, self._split)
        lengths = dataset.lengths(np.arange(len(dataset)), 1)["source"]
        rows = loaded.fitting({"source": lengths})
        lines: list[str | None] = [None] * len(dataset)
        for indices in loaded.batches(rows, lengths[rows]):
            batch = loaded.batch(dataset, dataset.fetch(indices, 1), indices)
            prefix = batch["target"][:, :prefix_size] if prefix_size > 0 else None
            beams = loaded.task.inference_step(
                self._generator, loaded.models, batch, prefix_tokens=prefix
            )
            for row, beam in zip(batch["id"].tolist(), beams, strict=True):
                lines[row] = self._text(beam[0])
            progress(len(indices) / len(dataset))
        return lines

    def _text(self, hypothesis: Any) -> str:
        text: str = self._loaded.task.target_dictionary.string(
            utils.move_to_cpu(hypothesis["tokens"]),
            self._loaded.cfg.common_eval.post_process,
            extra_symbols_to_ignore=get_symbols_to_strip_from_output(self._generator),
        )
        for decoder in self._decoders:
            text = decoder.decode(text)
        # A byte-level tokenizer can spell a line break, which would shift all lines.
        return re.sub(r"[\r\n]+", " ", text)
