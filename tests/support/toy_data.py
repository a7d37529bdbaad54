"""The public corpora that the manual and the benchmark name, with little in them."""

import random

import numpy as np
import soundfile

CORPORA = (
    *("multi30k_de-en", "ntrex_de-en", "tatoeba_de-en", "flores_de-en"),
    *("tico19_fr-en", "wikitext2_en"),
)


def write_corpora(folder, rows=200, held_out=2):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=4)) for _ in range(50)]

    def lines(count):
        return [" ".join(rng.choices(words, k=rng.randint(3, 9))) for _ in range(count)]

    files = {
        "banking77/test.csv": ["text,category", *(f"{t},{t[0]}" for t in lines(99))]
    }
    for corpus in CORPORA:
        for language in corpus.partition("_")[2].split("-"):
            files[f"{corpus}/train.{language}"] = lines(rows)
            files[f"{corpus}/valid.{language}"] = lines(held_out)
    for language in ("de", "en"):
        files[f"multi30k_de-en/test.{language}"] = lines(held_out)
    files["fsdd_en/segments.tsv"] = ["audio\tstart\tend\ttext\tspeaker"] + [
        f"all.flac\t{n / 4}\t{n / 4 + 0.2}\t{words[n % 3]}\t{speaker}"
        for n, speaker in enumerate(["george", "theo"] * 4)
    ]
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in content))
    soundfile.write(folder / "fsdd_en/all.flac", np.sin(np.arange(16_000)) / 2, 8000)
    return folder
