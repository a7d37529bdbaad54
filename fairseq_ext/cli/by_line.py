"""What ``score`` and ``translate`` share: their flags, their checks and their loop."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fairseq import options, utils
from tqdm import tqdm

from fairseq_ext.adopt.inputs import check_outputs, files_read
from fairseq_ext.by_line.choosing import find_corpus
from fairseq_ext.by_line.corpus import LinedCorpus
from fairseq_ext.by_line.model import LoadedModels
from fairseq_ext.by_line.output import Output, Progress, is_earlier_output
from fairseq_ext.cache.entries import progress_pause
from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.cli.shards import add_shard_flag
from fairseq_ext.cli.user_dir import import_user_dir
from fairseq_ext.core.errors import errors_from, printable
from fairseq_ext.core.files import atomic_write
from fairseq_ext.formats.streams import COMPRESSED_SUFFIXES
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import Node
from fairseq_ext.tasks.flags import flag_of
from fairseq_ext.tasks.mixin import RecipeTask

#: From some rows to a line for each; None for a row that the model cannot take.
Work = Callable[[RecipeCorpus, Progress], Sequence[str | None]]

_USE_SHARD = "Use --shard I/N"
_ONE_LINE = "It writes one line for each line. Use fairseq-generate"
#: fairseq's flags that these commands cannot honour, with what to do.
_REFUSED = {
    **dict.fromkeys(["num_shards", "shard_id", "distributed_world_size"], _USE_SHARD),
    **dict.fromkeys(["score_reference", "replace_unk", "print_alignment"], _ONE_LINE),
    **dict.fromkeys(["constraints", "corpus_metrics"], _ONE_LINE),
    "results_path": "Use --dest",
}


class LineCommand:
    """Parses the arguments of one of the two commands, and then runs it.

    Args:
        like: The command of fairseq whose other flags it takes.
    """

    def __init__(self, name: str, description: str, like: str, argv: list[str]) -> None:
        self._name = name
        parser = argparse.ArgumentParser(
            prog=f"fairseq-ext {name}",
            usage="%(prog)s DATA --recipe FILE --path MODEL --corpus NAME --dest FILE "
            "[options]",
            description=f"{description} It also takes the arguments of {like}.",
            allow_abbrev=False,
        )
        add = parser.add_argument
        add("--path", required=True, metavar="MODEL", help="the checkpoint")
        add("--corpus", metavar="NAME", help="as in news, real/de-en or valid/news")
        add(
            "--dest", required=True, type=Path, metavar="FILE", help="the file to write"
        )
        add_shard_flag(parser, "lines")
        add("--force", action="store_true", help="overwrite what is there")
        add("--task", help="by default, the one that takes recipes for this model")
        add("--user-dir", help="a plugin that registers the task or the model")
        subsets = "--gen-subset", "--valid-subset", "--train-subset"
        add(*subsets, dest="split", metavar="SPLIT", help="the corpus's split")
        self.args, self._rest = parser.parse_known_args(argv)
        self.paths: list[str] = utils.split_paths(self.args.path)
        self._check_dest()
        self._user_dir = import_user_dir(self.args.user_dir)

    def _check_dest(self) -> None:
        dest = self.args.dest
        if dest.exists() and not dest.is_file():
            raise ValueError(
                f"--dest must name a file, but {dest} is a folder or device"
            )
        if dest.suffix.lower() in COMPRESSED_SUFFIXES:
            raise ValueError(
                f"--dest gets plain text, so it cannot end in {dest.suffix}"
            )
        if dest.exists() and not self.args.force:
            raise FileExistsError(
                f"{dest} exists. Choose another --dest, or pass --force"
            )

    def parse(
        self, make_parser: Callable[[], argparse.ArgumentParser], task: str
    ) -> tuple[argparse.Namespace, dict[str, Any]]:
        """Return the values of fairseq's flags: all, and those that were typed."""
        argv = [*self._rest, "--task", task, "--path", self.args.path]

        def parsed(**how: bool) -> argparse.Namespace:
            parser = make_parser()
            parser.prog, parser.usage = f"fairseq-ext {self._name}", argparse.SUPPRESS
            flags = [*argv, "--user-dir", self._user_dir]
            args: argparse.Namespace = options.parse_args_and_arch(parser, flags, **how)
            return args

        args, typed = parsed(), vars(parsed(suppress_defaults=True))
        for name, advice in _REFUSED.items():
            is_harmless = repr(typed.get(name, 0)) in ("0", "1")  # One shard is all.
            if not is_harmless:
                raise ValueError(f"{flag_of(name)} cannot be honoured. {advice}")
        if "device_id" not in typed:
            args.device_id = int(os.environ.get("LOCAL_RANK", 0))
        return args, typed

    def find_corpus(self, task: Any) -> tuple[str, Node, str]:
        """Return the corpus's split, that split's node, and the corpus's name."""
        recipe = (
            task.ext_schema.settings.recipe if isinstance(task, RecipeTask) else None
        )
        if recipe is None:
            raise ValueError(
                "give --recipe, and a --task that takes one, such as ext_translation"
            )
        schema, args = task.ext_schema, self.args
        name = args.corpus or args.split or "train"
        split, name = find_corpus(recipe, name, args.split, schema.pair)
        if refused := task.ext_splits.refused_flags(split):
            raise ValueError(f"{refused[0]} cannot be honoured for a recipe. Remove it")
        schema.change_inputs(recipe=recipe)
        if args.dest.exists() and not is_earlier_output(args.dest):
            folder = schema.settings.data_folder
            patterns = "dict*.txt", "*.bin", "*.idx", "*.model"
            own = (path for pattern in patterns for path in folder.glob(pattern))
            inputs = [*files_read(recipe, schema.pair), *own, *map(Path, self.paths)]
            check_outputs([args.dest], inputs, force=True)
        return split, task.ext_splits.node_of(split), name

    def run(
        self,
        loaded: LoadedModels,
        corpus: LinedCorpus,
        work: Work,
        *,
        settings: object = None,
        header: str | None = None,
    ) -> None:
        """Write the lines. ``settings`` are the flags that all shards must share."""
        dest, (shard, shards) = self.args.dest, self.args.shard
        check_outputs([dest], corpus.built.files, force=True)
        models = [file_digest(Path(path)) for path in self.paths] if shards > 1 else []
        limits = loaded.schema.pair, loaded.max_positions
        key = digest(self._name, models, corpus.key, repr((limits, settings)))
        output = Output(dest, shard, shards, key)
        label = f"shard {shard}/{shards}: " * (shards > 1)
        if not output.is_shard_done:
            with (
                atomic_write(output.path) as file,
                errors_from(corpus.built.node.context),
            ):
                counts = self._write(file, loaded, corpus, work, header, label)
            _say(f"{label}{counts}")
        if left := output.finish():
            _say(
                f"{label}{dest} will be written once these shards are done too, with "
                f"the same model, data and flags: {', '.join(map(str, left))}"
            )
        else:
            _say(f"{label}wrote {dest}")

    def _write(
        self,
        file: BinaryIO,
        loaded: LoadedModels,
        corpus: LinedCorpus,
        work: Work,
        header: str | None,
        label: str,
    ) -> str:
        """Write this shard's lines, and return their counts in words."""
        shard, shards = self.args.shard
        if header is not None and shard == 0:
            file.write(f"{header}\n".encode())
        blank = "\t" * (header or "").count("\t")
        bounds = corpus.bounds_of(shard, shards)
        first = at = corpus.lines_before(bounds[0]) if shard else 0
        rows, unfit = bounds[-1] - bounds[0], 0
        pause = progress_pause()
        with tqdm(
            desc=f"{label}{self._name}",
            total=rows,
            unit=" rows",
            mininterval=pause,
            maxinterval=2 * pause,
            disable=loaded.cfg.common.no_progress_bar,
        ) as bar:
            for section, lines in corpus.sections(bounds):
                utils.set_torch_seed(loaded.cfg.common.seed + int(lines[0]))
                texts = work(section, partial(_advance, bar, len(lines)))
                for line, text in zip(lines.tolist(), texts, strict=True):
                    file.writelines(_blanks(blank, line - at))
                    file.write(f"{blank if text is None else text}\n".encode())
                    at, unfit = line + 1, unfit + (text is None)
            bar.update(rows - bar.n)
        end = corpus.lines_before(bounds[-1])
        file.writelines(_blanks(blank, end - at))
        counts = (
            f"{rows - unfit:,} of {end - first:,} lines are filled. The recipe drops "
            f"{end - first - rows:,}, and {unfit:,} are too long or have no target"
        )
        if header is None and rows - unfit < end - first:
            counts += ". To train without the empty ones, use `filter: {min_length: 2}`"
        return counts


def _advance(bar: tqdm, rows: int, share: float) -> None:
    bar.update(int(share * rows))


def _blanks(blank: str, count: int) -> Iterator[bytes]:
    return itertools.repeat(f"{blank}\n".encode(), count)


def _say(text: str) -> None:
    print(printable(text) + "\n", end="", flush=True)  # One write: shards share stdout.
