"""``fairseq-ext translate``: a model's translation of each line of a corpus."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path

from fairseq import checkpoint_utils, options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_ext.by_line.corpus import LinedCorpus
from fairseq_ext.by_line.model import LoadedModels
from fairseq_ext.by_line.translating import EmptyTarget, Translator
from fairseq_ext.cli.by_line import LineCommand
from fairseq_ext.core.errors import errors_from
from fairseq_ext.recipe.building.files import text_files
from fairseq_ext.recipe.building.preprocessed import find_prefix
from fairseq_ext.recipe.building.reading import TextReader
from fairseq_ext.recipe.building.schema import Schema
from fairseq_ext.recipe.nodes import FilesNode, FolderNode, Node, TextNode, split_kind
from fairseq_ext.recipe.nodes.selection import Bound


def _as_in_test(node: Node, split: str, name: str, dest: Path, schema: Schema) -> Node:
    """Return a corpus to read as a test split's: with any targets but ``dest``."""
    if isinstance(node, FolderNode):
        return replace(node, split=node.split or split_kind(split))
    if isinstance(node, TextNode) and node.name == name and dest.exists():
        pair = node.pair or schema.pair
        files = text_files(node, schema.fields, pair, needs_target=False)
        if any(map(dest.samefile, files.get("target", ()))):
            return replace(node, paths={"source": files["source"]})
    return node


def _without_tests_of_targets(node: Node) -> Node:
    """Leave out the filters that can only be applied once there is a translation."""

    def of_sources(bound: Bound | None) -> Bound | None:
        if not isinstance(bound, dict):
            return bound
        return {field: n for field, n in bound.items() if field != "target"} or None

    tests = replace(
        node.filter,
        min_length=of_sources(node.filter.min_length),
        max_length=of_sources(node.filter.max_length),
        max_length_ratio=None,
    )
    children = {k: _without_tests_of_targets(c) for k, c in node.children.items()}
    return replace(node, filter=tests, children=children)


def _has_targets(node: Node, schema: Schema) -> bool:
    if isinstance(node, FolderNode):
        pair = node.pair or schema.pair
        return find_prefix(node.folder, str(node.split), pair, side=1) is not None
    reader = TextReader(type(schema), schema.pair, "test")
    return isinstance(node, FilesNode) and "target" in reader.read(node).fields


def main(argv: list[str]) -> int:
    description = "Write a model's translation of each line of a corpus."
    command = LineCommand("translate", description, "fairseq-generate", argv)
    name = command.args.task or "ext_translation"
    args, _ = command.parse(options.get_generation_parser, name)
    if args.nbest > 1 and not args.sampling:  # To sample, fairseq asks for the flag.
        raise ValueError("--nbest cannot be honoured: each line gets one translation")
    cfg = convert_namespace_to_omegaconf(args)
    task = tasks.setup_task(cfg.task)
    overrides = ast.literal_eval(args.model_overrides)
    models, saved = checkpoint_utils.load_model_ensemble(
        command.paths, arg_overrides=overrides, task=task
    )
    split, root, name = command.find_corpus(task)
    schema, dest = task.ext_schema, command.args.dest
    if schema.pair is None:
        raise ValueError("--task must be one that translates, such as ext_translation")
    root = root.with_corpora(lambda node: _as_in_test(node, split, name, dest, schema))
    [node] = (node for node in root.corpora() if node.name == name)
    with errors_from(node.context):
        has_targets = _has_targets(node, schema)
    root = root if has_targets else _without_tests_of_targets(root)
    corpus = LinedCorpus(schema, "test", root, name)
    source, target = corpus.built.pair or schema.pair
    if source == target:  # Monolingual text, which training may have denoised.
        target = schema.pair[1]
    if not has_targets:
        if corpus.built.is_swapped or args.prefix_size:
            cause = "`swap`" if corpus.built.is_swapped else "--prefix-size"
            raise ValueError(f"{node.context} has no targets for {cause}")
        corpus.source = corpus.source.map(EmptyTarget(task.target_dictionary.eos()))
    language_model = None
    if args.lm_path is not None:
        [language_model], _ = checkpoint_utils.load_model_ensemble(
            [args.lm_path], arg_overrides={**overrides, "data": args.data}
        )
    loaded = LoadedModels(task, models, cfg, saved)
    translator = Translator(loaded, "test", (source, target), language_model)
    settings = cfg.generation, cfg.bpe, cfg.tokenizer, args.post_process, args.seed
    command.run(loaded, corpus, translator, settings=settings)
    return 0
