"""Applying a recipe's maps to a corpus."""

from __future__ import annotations

import dataclasses
import logging

from fairseq_ext import transforms
from fairseq_ext.core.hashing import key_of
from fairseq_ext.corpus.steps import Transform
from fairseq_ext.datasets.function_map import FunctionMap, MapOptions
from fairseq_ext.recipe.building.chat_rows import chat_transforms
from fairseq_ext.recipe.building.schema import RecipeCorpus, Schema
from fairseq_ext.recipe.building.tokenizing import spec_of
from fairseq_ext.recipe.functions import arguments, resolve
from fairseq_ext.recipe.nodes import Function, RecordsNode, maps
from fairseq_ext.recipe.nodes.yaml_reader import suggestion
from fairseq_ext.tokenizers import TokenizerSpec

logger = logging.getLogger(__name__)


def apply_step(
    corpus: RecipeCorpus, step: maps.MapStep, schema: Schema, seed: int
) -> RecipeCorpus:
    """Return the corpus after one map. ``seed`` is this step's, for this corpus."""
    if isinstance(step, maps.AudioStep):
        transform = _audio(step, schema, seed)
        rows = schema.with_audio_map(corpus.rows, transform)
        return dataclasses.replace(corpus, rows=rows, maps=(*corpus.maps, transform))
    rows, pair = corpus.rows, corpus.pair
    added = _transforms(corpus, step, schema, seed)
    for transform in added:
        transform.name, rows = step.name, rows.mapped(transform)
        if pair and transform.swaps_sides:
            pair = pair[1], pair[0]
    return dataclasses.replace(
        corpus, rows=rows, pair=pair, maps=(*corpus.maps, *added)
    )


def _transforms(
    corpus: RecipeCorpus, step: maps.MapStep, schema: Schema, seed: int
) -> list[Transform]:
    if isinstance(corpus.node, RecordsNode) and corpus.node.has_chats:
        return chat_transforms(step, schema)
    if isinstance(step, maps.PythonStep):
        return [_python(step, seed)]
    if corpus.is_finished and schema.pair is None:
        others = ", `speed` or `noise`" if schema.reads_audio else ""
        raise ValueError(
            f"`{step.name}` works on lines of tokens, but this corpus gives the task's "
            f"finished samples. Use a `python` map{others}"
        )
    if isinstance(step, maps.SwapStep):
        return [_swap(corpus, schema)]
    if isinstance(step, maps.JoinStep):
        return [_join(corpus, step, schema, seed)]
    if not isinstance(step, maps.FieldStep):
        raise NotImplementedError(step.name)
    found, fields = [], schema.fields_of(corpus.node) or ("source", "target")
    is_for_both = isinstance(step, maps.TruncateStep) and schema.pair
    for field in step.field or (fields if is_for_both else fields[:1]):
        if field not in fields:
            raise ValueError(
                f"this task has no field `{field}`. {suggestion(field, fields)}"
            )
        found.append(_transform(corpus, step, field, schema, key_of(seed, field)))
    return found


def _audio(step: maps.AudioStep, schema: Schema, seed: int) -> Transform:
    if schema.sample_rate is None:
        raise ValueError(f"`{step.name}` is for the speech tasks. Remove it")
    transform: Transform
    match step:
        case maps.SpeedStep():
            transform = transforms.Speed(step.factors, seed=seed)
        case maps.NoiseStep():
            transform = transforms.Noise(
                step.files, step.p, step.snr, sample_rate=schema.sample_rate, seed=seed
            )
    transform.name = step.name
    return transform


def _python(step: maps.PythonStep, seed: int) -> Transform:
    args, kwargs = arguments(step.args)
    lengths = step.lengths
    options = MapOptions(
        step.field,
        step.output,
        fn_args=args,
        fn_kwargs=kwargs,
        lengths=resolve(lengths) if isinstance(lengths, Function) else lengths,
        batched=step.batched,
        seed=None if step.seed is None else key_of(seed, step.seed),
    )
    return FunctionMap(resolve(step.function), options)


def _join(
    corpus: RecipeCorpus, step: maps.JoinStep, schema: Schema, seed: int
) -> Transform:
    if schema.has_labels():
        raise ValueError(
            "`join` would give several rows the label of the first. Remove it"
        )
    eos = schema.dictionary("source").eos()
    seams = {
        field: schema.seam(
            field,
            schema.tokenizers.chosen(corpus.node, field),
            corpus.pair[field == "target"] if corpus.pair else None,
        )
        for field in schema.fields_of(corpus.node)
    }
    return transforms.Join(step.p, step.rows, eos=eos, seed=seed, seams=seams)


def _swap(corpus: RecipeCorpus, schema: Schema) -> Transform:
    pair = corpus.pair
    if pair is None or schema.dictionary("source") != schema.dictionary("target"):
        raise ValueError(
            "`swap` needs a source and a target with one dictionary. Use a joined "
            "dictionary, or read the corpus the other way round with `pair`"
        )
    tokenizer = spec_of(corpus.node) or TokenizerSpec()
    if tokenizer.side("source") != tokenizer.side("target"):
        raise ValueError(
            "`swap` would give each side the other's tokens, as each has its own "
            "`tokenizer`. Read the corpus the other way round with `pair`"
        )
    return transforms.Swap()


def _transform(
    corpus: RecipeCorpus, step: maps.FieldStep, field: str, schema: Schema, seed: int
) -> Transform:
    dictionary = schema.dictionary(field)
    match step:
        case maps.TruncateStep():
            return transforms.Truncate(
                step.max_length, field=field, eos=dictionary.eos(), keep=step.keep
            )
        case maps.PrependStep():
            tokens = [schema.token(field, symbol) for symbol in step.token]
            return transforms.Prepend(tokens, field=field)
        case maps.AppendStep():
            tokens = [schema.token(field, symbol) for symbol in step.token]
            eos = None if step.after_eos else dictionary.eos()
            return transforms.Append(tokens, field=field, eos=eos)
    words = schema.words(field, schema.tokenizers.chosen(corpus.node, field))
    match step:
        case maps.WordDropoutStep():
            return transforms.WordDropout(step.p, words, field=field, seed=seed)
        case maps.WordShuffleStep():
            distance = step.max_distance
            return transforms.WordShuffle(distance, words, field=field, seed=seed)
        case maps.WordMaskStep():
            token = _mask_token(step, field, schema)
            return transforms.WordMask(step.p, words, token, field=field, seed=seed)
        case maps.SpanMaskStep():
            token = schema.token(field, step.token)
            return transforms.SpanMask(
                step.p, words, token, length=step.length, field=field, seed=seed
            )
    raise NotImplementedError(step.name)


def _mask_token(step: maps.WordMaskStep, field: str, schema: Schema) -> int:
    dictionary = schema.dictionary(field)
    if step.token is None and "<mask>" not in dictionary:
        logger.info("%s: the dictionary has no <mask>; masking with <unk>", step.where)
        return int(dictionary.unk())
    return schema.token(field, "<mask>" if step.token is None else step.token)
