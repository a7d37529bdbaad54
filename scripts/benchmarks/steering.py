"""``adapt`` beside temperature 5 and the best mixes that we could make by hand.

Each validation set is cut in two: one half steers, and the other is scored.
"""

from __future__ import annotations

import json
import random
import shlex
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from . import commands, setups

UPDATES, SEEDS = 1000, (1, 2, 3)
MODEL = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 48 "
    "--decoder-embed-dim 48 --encoder-ffn-embed-dim 96 --decoder-ffn-embed-dim 96 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2 --share-all-embeddings "
    "--optimizer adam --adam-betas (0.9,0.98) --lr 1e-2 --lr-scheduler inverse_sqrt "
    "--warmup-updates 100 --dropout 0 --max-tokens 1000 --max-tokens-valid 4000 "
    "--cpu --num-workers 0 --log-format json --no-save --corpus-metrics "
    "--validate-interval 1000 --valid-subset valid_scored"
)
FOLDERS = {
    "captions": "multi30k_de-en",
    "phrases": "tatoeba_de-en",
    "news": "ntrex_de-en",
    "wiki": "flores_de-en",
    "health": "tico19_fr-en",
}


class Setting(NamedTuple):
    #: The corpora that are steered toward, and scored on.
    targets: list[str]
    #: The rows taken of each corpus, or None for all. `junk` is the target, misaligned.
    rows: dict[str, int | None]
    #: The best weights of those tried by hand, on another seed.
    by_hand: dict[str, float]


SETTINGS = {
    "Captions": Setting(
        ["captions"],
        {
            "captions": 5000,
            "phrases": None,
            "news": None,
            "health": None,
            "junk": 15000,
        },
        {"captions": 8, "phrases": 0.3, "news": 0, "health": 0, "junk": 2},
    ),
    "Phrases": Setting(
        ["phrases"],
        {"phrases": 8000, "captions": None, "news": None, "health": None, "junk": 8000},
        {"phrases": 8, "captions": 1, "news": 0.3, "health": 0, "junk": 0},
    ),
    "Clean": Setting(
        list(FOLDERS),
        dict.fromkeys(FOLDERS),
        {"captions": 6, "phrases": 1, "news": 1.5, "wiki": 0.7, "health": 0.8},
    ),
}


class Run(NamedTuple):
    #: The mean loss of the scored corpora, in bits, by update.
    losses: dict[int, float]
    seconds_an_update: float
    weights: dict[str, float]

    @property
    def loss(self) -> float:
        return self.losses[max(self.losses)]

    def updates_to(self, loss: float) -> float:
        """Return when the loss first fell so far, between two validations; or inf."""
        before = None
        for update, now in self.losses.items():
            if now <= loss:
                return (
                    float(np.interp(loss, [now, before[1]], [update, before[0]]))
                    if before
                    else update
                )
            before = update, now
        return float("inf")


def _node(data: Path, name: str, split: str, **part: Any) -> dict[str, Any]:
    node = {"text": f"{data / FOLDERS[name]}/{split}", "pair": FOLDERS[name][-5:]}
    return {**node, "slice": {**part, "shuffle": True}} if part else node


def prepare(
    folder: Path, data: Path, setting: Setting, pieces: int = 1000
) -> dict[str, Any]:
    """Write a setting's junk and dictionaries, and return its recipe."""
    folder.mkdir()
    corpora = {}
    for name, rows in setting.rows.items():
        if name != "junk":
            corpora[name] = _node(
                data, name, "train", **({"stop": rows} if rows else {})
            )
            continue
        for seed, language in enumerate(("de", "en")):
            path = data / FOLDERS[setting.targets[0]] / f"train.{language}"
            lines = path.read_bytes().splitlines(keepends=True)
            random.Random(seed).shuffle(lines)
            (folder / f"junk.{language}").write_bytes(b"".join(lines[:rows]))
        corpora[name] = {"text": "junk"}
    halves = {"valid_steering": {"stop": 0.5}, "valid_scored": {"start": 0.5}}
    recipe = {
        "tokenizer": "spm.model",
        "train": {"corpora": corpora},
        **{
            split: {
                "corpora": {n: _node(data, n, "valid", **half) for n in setting.targets}
            }
            for split, half in halves.items()
        },
    }
    (folder / "mix.yaml").write_text(json.dumps(recipe))
    flags = ["--sentencepiece", pieces, "--sentencepiece-type", "bpe"]
    commands.make_vocab(folder / "mix.yaml", *flags)
    return recipe


def mixes(recipe: dict[str, Any], setting: Setting) -> dict[str, dict[str, Any]]:
    corpora = recipe["train"]["corpora"]
    weighted = {
        n: {**node, "weight": setting.by_hand[n]} for n, node in corpora.items()
    }
    start = {"corpora": corpora, "temperature": 5}
    return {
        "temperature 5": start,
        "adapt": {**start, "adapt": {"toward": "valid_steering"}},
        "by hand": {"corpora": weighted},
    }


def train(folder: Path, recipe: dict[str, Any], seed: int, updates: int) -> Run:
    (path := folder / f"run{seed}.yaml").write_text(json.dumps(recipe))
    command = [
        *(commands.program("fairseq-train"), folder, "--user-dir", commands.USER_DIR),
        *("--task", "ext_translation", "--recipe", path, "-s", "de", "-t", "en"),
        *("--seed", seed, "--save-dir", folder),
        *("--log-interval", -(-updates // 10)),
        *("--max-update", updates, "--validate-interval-updates", -(-updates // 10)),
        *shlex.split(MODEL),
    ]
    losses, weights, seconds, since, log = {}, {}, 0.0, 0.0, []
    with subprocess.Popen(
        [*map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        # fairseq's own clock leaves out the iterator, and so the probes. This one runs
        # from the first update, and stops for validation alone. It counts CPU time,
        # which is all of the time for one thread with no workers.
        clock = psutil.Process(process.pid).cpu_times
        for line in process.stdout or ():
            log.append(line)
            if "begin validation" in line:
                seconds += sum(clock()[:2]) - since
            elif "| valid_scored | {" in line:
                stats = json.loads(line[line.index("{") :])
                update = int(stats["valid_scored_num_updates"])
                losses[update] = float(stats["valid_scored_mean_nll_loss"])
                since = sum(clock()[:2])
            elif "| train_inner | {" in line:
                stats = json.loads(line[line.index("{") :]).items()
                weights = {k[7:]: float(v) for k, v in stats if k.startswith("weight/")}
            elif "Start iterating" in line:
                since = since or sum(clock()[:2])
    if process.returncode:
        raise RuntimeError(f"fairseq-train failed:\n{''.join(log[-40:])}")
    return Run(losses, seconds / updates, weights)


def _cell(values: list[float], form: str) -> str:
    return setups.mean_and_each(values, form).replace("inf", "never")


def run(folder: Path, scale: float, data: Path) -> Iterator[setups.Row]:
    updates = max(2, round(UPDATES * scale))
    seeds, pieces = (SEEDS, 1000) if scale >= 0.1 else (SEEDS[:1], 40)
    for title, setting in list(SETTINGS.items())[: None if scale >= 0.1 else 1]:
        if scale < 0.1:
            setting = setting._replace(rows=dict.fromkeys(setting.rows))
        recipe = prepare(folder / title, data, setting, pieces)
        runs: dict[str, list[Run]] = {}
        for seed in seeds:
            for name, mix in mixes(recipe, setting).items():
                own = train(folder / title, {**recipe, "train": mix}, seed, updates)
                runs.setdefault(name, []).append(own)
        plain = runs.pop("temperature 5")
        for name, own in runs.items():
            work = f"{title}, temperature 5 against {name}"
            pairs = list(zip(plain, own, strict=True))
            yield (
                f"{work}: final loss, bits",
                *(_cell([r.loss for r in side], "{:.3f}") for side in (plain, own)),
                f"{statistics.mean(b.loss - a.loss for a, b in pairs):+.3f}",
            )
            needed = [b.updates_to(a.loss) for a, b in pairs]
            fewer = 1 - statistics.mean(needed) / updates
            yield (
                f"{work}: updates to that loss",
                f"{updates:,}",
                _cell(needed, "{:,.0f}"),
                f"{fewer:.0%} fewer" if fewer >= 0 else "",
            )
            times = [[1000 * r.seconds_an_update for r in s] for s in (plain, own)]
            yield (
                f"{work}: ms an update",
                *(_cell(side, "{:.1f}") for side in times),
                f"{sum(times[1]) / sum(times[0]) - 1:+.0%}",
            )
        last = [
            f"{name} {statistics.mean(r.weights[name] for r in runs['adapt']):.2f}"
            for name in runs["adapt"][0].weights
        ]
        yield f"{title}: adapt's last weights", "", ", ".join(last), ""
