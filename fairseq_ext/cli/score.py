"""``fairseq-ext score``: a model's loss on each line of a corpus."""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial
from pathlib import Path

from fairseq import checkpoint_utils, options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks import TASK_REGISTRY

from fairseq_ext.by_line.corpus import LinedCorpus
from fairseq_ext.by_line.model import LoadedModels
from fairseq_ext.by_line.scoring import Scorer
from fairseq_ext.cli.by_line import LineCommand
from fairseq_ext.recipe.nodes import Node, StoredNode
from fairseq_ext.tasks.mixin import RecipeTask


def _recipe_task(path: str) -> str:
    """Return the task that takes recipes for a checkpoint's model."""
    settings = checkpoint_utils.load_checkpoint_to_cpu(path)["cfg"].task
    name = str(getattr(settings, "_name", None) or settings.task)
    if name == "audio_pretraining" and getattr(settings, "labels", None):
        name = "audio_finetuning"  # The released CTC models are older than that task.
    if issubclass(TASK_REGISTRY.get(name, object), RecipeTask):
        return name
    if f"ext_{name}" not in TASK_REGISTRY:
        raise ValueError(f"{path} is of the task {name}. Give --task and --user-dir")
    return f"ext_{name}"


def _without_scores(node: Node, dest: Path, columns: list[str]) -> Node:
    """Leave out ``columns`` if it is the file to be written, so as to score anew."""
    if not isinstance(node, StoredNode) or node.columns is None:
        return node
    if [path.resolve() for path in node.columns.paths] != [dest.resolve()]:
        return node
    tests = {c: test for c, test in (node.conditions or {}).items() if c not in columns}
    return replace(node, columns=None, conditions=tests or None)


def main(argv: list[str]) -> int:
    description = (
        "Write a TSV with a model's `loss` and `gain` on each line of a corpus."
    )
    command = LineCommand("score", description, "fairseq-validate", argv)
    if len(command.paths) > 1:
        raise ValueError("--path must name one checkpoint, and no ensemble")
    name = command.args.task or _recipe_task(command.paths[0])
    args, typed = command.parse(partial(options.get_validation_parser, name), name)
    # As in fairseq-validate, the task has the checkpoint's settings and the typed ones.
    overrides = typed | ast.literal_eval(args.model_overrides)
    models, saved, task = checkpoint_utils.load_model_ensemble_and_task(
        command.paths, arg_overrides=overrides
    )
    split, root, name = command.find_corpus(task)
    loaded = LoadedModels(task, models, convert_namespace_to_omegaconf(args), saved)
    scorer = Scorer(loaded, split)
    root = root.with_corpora(
        lambda node: _without_scores(node, command.args.dest, scorer.columns)
    )
    corpus = LinedCorpus(task.ext_schema, split, root, name)
    command.run(loaded, corpus, scorer, header="\t".join(scorer.columns))
    return 0
