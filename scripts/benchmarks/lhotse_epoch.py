"""Lhotse's side of the part ``audio``: an epoch with resampling, speed and noise.

It runs in Lhotse's own environment, and prints the seconds of audio and of CPU.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from lhotse import CutSet, Recording
from lhotse.dataset import AudioSamples, CutMix, PerturbSpeed, SimpleCutSampler

RATE = 16_000


def _cuts(paths: list[Path]) -> CutSet:
    return CutSet.from_cuts(Recording.from_file(path).to_cut() for path in paths)


def main(place: Path, batch_seconds: int) -> None:
    torch.set_num_threads(1)
    rows = (place / "clips.tsv").read_text().splitlines()[1:]
    cuts = _cuts([place / row.split("\t")[0] for row in rows]).resample(RATE)
    cuts = cuts.to_eager().sort_by_duration()
    noises = _cuts(sorted(place.glob("noise*.wav")))
    speed = PerturbSpeed([0.9, 1.1], p=2 / 3, randgen=random.Random(0))
    # By default it would also fill each clip's padding with noise.
    noise = CutMix(noises, snr=(5, 20), p=0.5, pad_to_longest=False)
    collate = AudioSamples()
    for _ in range(2):  # The first epoch sets up the resamplers.
        samples, start = 0, time.process_time()
        for batch in SimpleCutSampler(cuts, max_duration=batch_seconds):
            samples += int(collate(noise(speed(batch)))[1].sum())
    print(json.dumps([samples / RATE, time.process_time() - start]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
