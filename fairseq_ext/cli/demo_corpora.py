"""Toy German-English corpora that a tiny model learns in seconds."""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path


def _words(text: str) -> list[tuple[str, str]]:
    pairs = (pair.partition("=") for pair in text.split())
    return [(german, english) for german, _, english in pairs]


_NUMBERS = _words(
    "zwei=two drei=three vier=four fünf=five sechs=six sieben=seven acht=eight "
    "neun=nine"
)
_COLOURS = _words("rote=red blaue=blue grüne=green gelbe=yellow weiße=white graue=grey")
_ANIMALS = _words(
    "Hunde=dogs Katzen=cats Vögel=birds Pferde=horses Mäuse=mice Kühe=cows"
)
_FOODS = _words("Äpfel=apples Birnen=pears Eier=eggs Nüsse=nuts Pilze=mushrooms")
_PEOPLE = _words("Kinder=children Frauen=women Männer=men Gäste=guests Bauern=farmers")
_ACTIONS = _words("sehen=see suchen=seek zählen=count malen=paint finden=find")
_DONE = _words("gekauft=bought gegessen=eaten gekocht=cooked verloren=lost")
_PLACES = _words("Garten=garden Park=park Wald=forest Stall=stable Schnee=snow")

_Pair = tuple[str, str]


def _sentence(
    german: str, english: str, *slots: list[_Pair]
) -> Callable[[random.Random], _Pair]:
    def make(rng: random.Random) -> _Pair:
        sides = list(zip(*(rng.choice(slot) for slot in slots), strict=True))
        return german.format(*sides[0]), english.format(*sides[1])

    return make


#: Each corpus's training rows, and how to make one.
_CORPORA = {
    "animals": (
        3000,
        _sentence(
            "die {} {} {} {} {}",
            "the {} {} {} {} {}",
            _PEOPLE,
            _ACTIONS,
            _NUMBERS,
            _COLOURS,
            _ANIMALS,
        ),
    ),
    "food": (
        400,
        _sentence(
            "die {0} haben {1} {2} {3}",
            "the {0} have {3} {1} {2}",
            _PEOPLE,
            _NUMBERS,
            _FOODS,
            _DONE,
        ),
    ),
    "places": (
        1200,
        _sentence(
            "im {0} schlafen {1} {2} {3}",
            "{1} {2} {3} sleep in the {0}",
            _PLACES,
            _NUMBERS,
            _COLOURS,
            _ANIMALS,
        ),
    ),
}
_HELD_OUT, _CRAWLED = 20, 3000

RECIPE = """\
train:
  corpora:
    animals: {text: animals/train, ratio: 0.5}   # half of it in each epoch
    food: {text: food/train, ratio: 3.5}         # all of it, three and a half times
    places: {text: places/train}
valid:
  corpora:
    animals: {text: animals/valid}
    food: {text: food/valid}
    places: {text: places/valid}
"""


def _write(prefix: Path, pairs: list[_Pair]) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    for language, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
        text = "".join(f"{line}\n" for line in lines)
        prefix.with_suffix(f".{language}").write_text(text, encoding="utf-8")


def write_corpora(folder: Path) -> None:
    """Write the corpora and their recipe. No held-out sentence occurs in training.

    ``crawl`` is for the manual. Its rows are misaligned, and the recipe leaves it out.
    """
    rng, seen = random.Random(1), []
    for name, (rows, make) in _CORPORA.items():
        pairs: dict[_Pair, None] = {}
        while len(pairs) < rows + _HELD_OUT:
            pairs[make(rng)] = None
        _write(folder / name / "valid", list(pairs)[:_HELD_OUT])
        _write(folder / name / "train", list(pairs)[_HELD_OUT:])
        seen += list(pairs)[_HELD_OUT:]
    crawl = [(rng.choice(seen)[0], rng.choice(seen)[1]) for _ in range(_CRAWLED)]
    _write(folder / "crawl" / "train", crawl)
    (folder / "mix.yaml").write_text(RECIPE, encoding="utf-8")
