"""What ``--corpus-metrics`` adds to an update of fairseq's trainer.

The model is tiny, so this is about the largest part of an update that it can take.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from fairseq import tasks
from fairseq.trainer import Trainer

from . import pairs, setups

SYMBOLS, CORPORA, UPDATES = 8000, 10, 40
FLAGS = (
    "--task ext_translation -s de -t en --arch transformer_tiny --optimizer adam "
    "--max-tokens 1000 --cpu --num-workers 0"
)
CRITERIA = ("cross_entropy", "label_smoothed_cross_entropy")


def run(folder: Path, scale: float) -> Iterator[setups.Row]:
    folder = folder / "metrics"
    words = pairs.write_dictionary(folder, SYMBOLS)
    for number, language in itertools.product(range(CORPORA), ("de", "en")):
        lines = pairs.as_lines(pairs.sentences(words, 300, number))
        (folder / f"{number}.{language}").write_bytes(lines)
    corpora = {f"c{number}": {"text": str(number)} for number in range(CORPORA)}
    recipe = pairs.write_recipe(folder, {"corpora": corpora})
    for name in CRITERIA:
        cfg = setups.config_of(
            folder, "--recipe", recipe, "--criterion", name, *FLAGS.split()
        )
        task = tasks.setup_task(cfg.task)
        model, criterion = (
            task.build_model(cfg.model),
            task.build_criterion(cfg.criterion),
        )
        trainer = Trainer(cfg, task, model, criterion)
        batches = trainer.get_train_iterator(1).next_epoch_itr()
        seconds, count = [0.0, 0.0], max(2, int(UPDATES * scale))
        trainer.train_step([next(batches)])  # The first also makes the optimizer.
        # Each batch is trained both ways, and the two take turns at going first.
        for number, batch in enumerate(itertools.islice(batches, count)):
            for is_on in (False, True)[:: 1 if number % 2 else -1]:
                task.cfg.corpus_metrics = is_on
                start = time.process_time()
                trainer.train_step([batch])
                seconds[is_on] += time.process_time() - start
        yield (
            f"An update with --corpus-metrics, {name} (in place of stock: without)",
            *(f"{1000 * total / count:.1f} ms" for total in seconds),
            f"{seconds[1] / seconds[0] - 1:+.1%}",
        )
