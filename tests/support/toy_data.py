"""The public corpora that the manual and the benchmark name, with little in them."""

import random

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
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in content))
    return folder
