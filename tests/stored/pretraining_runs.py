"""Runs of masked LM and denoising, whose positions 499c863_pretraining holds.

That release (0.3.0) wrote positions.json, when this file was run with its package:

    cd tests/stored/499c863_pretraining
    PYTHONPATH=RELEASE:../.. python -m stored.pretraining_runs
"""

import itertools
import json
from pathlib import Path

from support.corpora import iterator, set_up

_BART = (
    "--task ext_denoising --arch bart_base --mask 0.3 --mask-length span-poisson "
    "--replace-length 1 --insert 0.1 --permute-sentences 1"
)
RUNS = {
    "denoising": _BART,
    "denoising, shortened": (
        f"{_BART} --sample-break-mode none --shorten-method truncate"
    ),
    "masked": "--task ext_masked_lm --arch roberta --sample-break-mode eos",
}


def _rows(batch):
    """Return a batch's ids, corpora and tokens, without the noise."""
    source, target = batch["net_input"]["src_tokens"], batch["target"]
    if "prev_output_tokens" not in batch["net_input"]:
        target = source.where(target == 1, target)
    columns = batch["id"].tolist(), batch["corpus"].tolist(), target.tolist()
    return sorted(
        f"{id} {corpus}: {' '.join(str(token) for token in row if token != 1)}"
        for id, corpus, row in zip(*columns, strict=True)
    )


def play(run, steps, state=None):
    """Return the next batches, and the position after them."""
    task = set_up(f". --recipe mix.yaml --tokens-per-sample 12 {RUNS[run]}")
    epochs = iterator(
        task,
        max_tokens=64,
        max_positions=64,
        epoch=state["epoch"] if state else 1,
    )
    if state:
        epochs.load_state_dict(state)
    endless = (batch for _ in itertools.count() for batch in epochs.next_epoch_itr())
    return list(map(_rows, itertools.islice(endless, steps))), epochs.state_dict()


if __name__ == "__main__":
    stored = {}
    for name in RUNS:
        _, position = play(name, 3)
        stored[name] = {"state": position, "following": play(name, 14, position)[0]}
    Path("positions.json").write_text(json.dumps(stored) + "\n")
