"""A small model cleans its own corpus: Multi30k, with junk for some of its targets.

The model trains on all the rows and scores them. A second one trains on the rows that
`gain` ranks highest, and a third on those that are truly clean.
"""

from __future__ import annotations

import csv
import json
import random
import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sacrebleu

from . import commands, setups
from .robustness import MODEL, PIECES

UPDATES, SEEDS = 2500, (1, 2)

Pairs = list[tuple[str, str]]
#: From the pairs that are to be junk, to their new targets.
Spoil = Callable[[Pairs], list[str]]


def _misaligned(pairs: Pairs) -> list[str]:
    """Give each row another's target, of as many words where there is one."""
    by_length = defaultdict(list)
    for row, (_, target) in enumerate(pairs):
        by_length[len(target.split())].append(row)
    targets = [target for _, target in pairs[-1:] + pairs[:-1]]
    for rows in (rows for rows in by_length.values() if len(rows) > 1):
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
            targets[row] = pairs[other][1]
    return targets


def _copied(pairs: Pairs) -> list[str]:
    return [source for source, _ in pairs]


def _cut_short(pairs: Pairs) -> list[str]:
    words = (target.split() for _, target in pairs)
    return [" ".join(own[: (len(own) + 1) // 2]) for own in words]


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def _write(path: Path, lines: list[Any]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


class _Trial:
    """A corpus with junk in a ``share`` of its rows, and the models of one seed."""

    def __init__(
        self,
        folder: Path,
        data: Path,
        spoil: Spoil,
        share: float,
        seed: int,
        scale: float,
    ) -> None:
        self._folder, self._corpus = folder, data / "multi30k_de-en"
        self._seed, self._updates = seed, max(2, round(UPDATES * scale))
        self._kept_share = round(1 - share, 6)
        german, english = (
            _lines(self._corpus / f"train.{end}") for end in ("de", "en")
        )
        rows = range(len(german))
        self._junk = random.Random(seed).sample(rows, round(share * len(rows)))
        spoilt = spoil([(german[row], english[row]) for row in self._junk])
        new = dict(zip(self._junk, spoilt, strict=True))
        folder.mkdir(parents=True)
        _write(folder / "crawl.de", german)
        _write(folder / "crawl.en", [new.get(row, english[row]) for row in rows])
        _write(folder / "truth.tsv", ["junk", *(int(row in new) for row in rows)])
        pieces = PIECES if scale >= 0.1 else 40
        flags = "--sentencepiece", pieces, "--sentencepiece-type", "bpe"
        commands.make_vocab(self._recipe("all"), *flags)
        self._train("all")
        self._run("score", "all", "--corpus", "train", "--dest", folder / "scores.tsv")

    def _recipe(self, name: str) -> Path:
        keys: dict[str, Any] = {
            "all": {},
            "kept": {
                "columns": "scores.tsv",
                "where": {"gain": {"top": self._kept_share}},
            },
            "clean": {"columns": "truth.tsv", "where": {"junk": 0}},
        }[name]
        train, test = {"text": "crawl", **keys}, {"text": f"{self._corpus}/test"}
        path = self._folder / f"{name}.yaml"
        path.write_text(
            json.dumps({"tokenizer": "spm.model", "train": train, "test": test})
        )
        return path

    def _task(self, name: str) -> list[object]:
        return [
            *(
                self._folder,
                "--user-dir",
                commands.USER_DIR,
                "--task",
                "ext_translation",
            ),
            *(
                "--recipe",
                self._recipe(name),
                "-s",
                "de",
                "-t",
                "en",
                "--num-workers",
                0,
            ),
        ]

    def _train(self, name: str) -> None:
        updates = self._updates
        run = [
            "--seed",
            self._seed,
            "--max-update",
            updates,
            "--save-dir",
            self._folder / name,
        ]
        run += ["--warmup-updates", updates // 10, "--total-num-update", updates]
        commands.output_of(
            "fairseq-train", *self._task(name), *shlex.split(MODEL), *run
        )

    def _run(self, command: str, name: str, *flags: object) -> None:
        model = "--path", self._folder / name / "checkpoint_last.pt"
        commands.output_of("fairseq-ext", command, *self._task(name), *model, *flags)

    def junk_removed(self, column: str) -> float:
        """Return the percentage of the junk that is among as many of the worst rows."""
        rows = csv.DictReader(_lines(self._folder / "scores.tsv"), delimiter="\t")
        values = [float(row[column]) for row in rows]
        order = sorted(
            range(len(values)), key=values.__getitem__, reverse=column == "loss"
        )
        worst = set(order[: len(self._junk)])
        return 100 * statistics.mean(row in worst for row in self._junk)

    def bleu(self, name: str) -> float:
        if name != "all":
            self._train(name)
        dest = self._folder / f"{name}.en"
        limit = "--max-len-a", 2, "--max-len-b", 10
        self._run("translate", name, "--corpus", "test", "--dest", dest, *limit)
        references = _lines(self._corpus / "test.en")
        return float(sacrebleu.corpus_bleu(_lines(dest), [references]).score)


def _removed(junk: str, trials: list[_Trial]) -> setups.Row:
    by_loss, by_gain = (
        setups.mean_and_each([trial.junk_removed(column) for trial in trials], "{:.1f}")
        for column in ("loss", "gain")
    )
    work = f"{junk}: % of the junk removed by `gain`; in place of stock: by `loss`"
    return work, by_loss, by_gain, ""


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    folder, seeds = folder / "self_cleaning", SEEDS if scale >= 0.1 else SEEDS[:1]
    trials = [
        _Trial(folder / f"half{s}", data, _misaligned, 0.5, s, scale) for s in seeds
    ]
    yield _removed("Half the rows misaligned, mean (each seed)", trials)
    kept = [trial.bleu("kept") for trial in trials]
    for name, rows in ("clean", "the clean half"), ("all", "all rows"):
        other = [trial.bleu(name) for trial in trials]
        yield (
            f"BLEU on the half that `gain` keeps; in place of stock: on {rows}",
            setups.mean_and_each(other, "{:.1f}"),
            setups.mean_and_each(kept, "{:.1f}"),
            f"{statistics.mean(kept) - statistics.mean(other):+.1f}",
        )
    kinds = {"misaligned": _misaligned, "copied": _copied, "cut short": _cut_short}
    # At a tiny scale the other kinds would show nothing more.
    for name in kinds if scale >= 0.1 else ():
        trial = _Trial(folder / name, data, kinds[name], 0.1, SEEDS[0], scale)
        yield _removed(f"A tenth of the targets {name}", [trial])
