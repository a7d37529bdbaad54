"""Applying a recipe's maps to a corpus."""

from __future__ import annotations

import dataclasses
import logging

from fairseq_ext import transforms
from fairseq_ext.core.hashing import key_of
from fairseq_ext.datasets.combine.transformed import Transform
from fairseq_ext.recipe.build.schema import Corpus, Schema
from fairseq_ext.recipe.build.tokenizing import setting_for
from fairseq_ext.recipe.functions import arguments, resolve
from fairseq_ext.recipe.nodes import Function, Step
from fairseq_ext.recipe.nodes.yaml_reader import suggestion

logger = logging.getLogger(__name__)


def apply_step(corpus: Corpus, step: Step, schema: Schema, seed: int) -> Corpus:
    """Return the corpus after one map. ``seed`` is this step's, for this corpus."""
    rows, pair = corpus.rows, corpus.pair
    if step.name == "python":
        options = step.options
        args, kwargs = arguments(options.get("args"))
        lengths = options.get("lengths", "same")
        rows = rows.map(
            resolve(options["function"]),
            options.get("field"),
            options.get("output"),
            fn_args=args,
            fn_kwargs=kwargs,
            lengths=resolve(lengths) if isinstance(lengths, Function) else lengths,
            batched=options.get("batched", False),
            seed=key_of(seed, options["seed"]) if "seed" in options else None,
        )
    elif corpus.is_finished and schema.pair is None:
        raise ValueError(
            f"`{step.name}` works on lines of tokens, but this corpus gives the task's "
            "finished samples. Use a `python` map"
        )
    elif step.name == "swap":
        if pair is None or schema.dictionary("source") != schema.dictionary("target"):
            raise ValueError(
                "`swap` needs a source and a target with one dictionary. Use a joined "
                "dictionary, or read the corpus the other way round with `pair`"
            )
        if setting_for(corpus.node, "source") != setting_for(corpus.node, "target"):
            raise ValueError(
                "`swap` would give each side the other's tokens, as each has its own "
                "`tokenizer`. Read the corpus the other way round with `pair`"
            )
        rows, pair = rows.map(transforms.Swap()), (pair[1], pair[0])
    else:
        fields = schema.fields or ("source", "target")
        default = fields if step.name == "truncate" and schema.pair else fields[:1]
        for field in step.options.get("field", default):
            if field not in fields:
                raise ValueError(
                    f"this task has no field `{field}`. {suggestion(field, fields)}"
                )
            rows = rows.map(_built_in(corpus, step, field, schema, key_of(seed, field)))
    is_swapped = corpus.is_swapped != (step.name == "swap")
    return dataclasses.replace(
        corpus, rows=rows, pair=pair, is_mapped=True, is_swapped=is_swapped
    )


def _built_in(
    corpus: Corpus, step: Step, field: str, schema: Schema, seed: int
) -> Transform:
    options, dictionary = step.options, schema.dictionary(field)
    if step.name == "truncate":
        return transforms.Truncate(
            options["max_length"], field=field, eos=dictionary.eos()
        )
    if step.name in ("prepend", "append"):
        tokens = [schema.token(field, symbol) for symbol in options["token"]]
        if step.name == "prepend":
            return transforms.Prepend(tokens, field=field)
        eos = None if options.get("after_eos") else dictionary.eos()
        return transforms.Append(tokens, field=field, eos=eos)
    words = schema.words(field, schema.tokenizers.chosen(corpus.node, field))
    if step.name == "word_dropout":
        return transforms.WordDropout(options["p"], words, field=field, seed=seed)
    if step.name == "word_shuffle":
        distance = options.get("max_distance", 3)
        return transforms.WordShuffle(distance, words, field=field, seed=seed)
    symbol = options.get("token", "<mask>")
    if "token" not in options and symbol not in dictionary:
        logger.warning(
            "%s: the dictionary has no <mask>; masking with <unk>", step.where
        )
        symbol = dictionary.unk_word
    token = schema.token(field, symbol)
    return transforms.WordMask(options["p"], words, token, field=field, seed=seed)
