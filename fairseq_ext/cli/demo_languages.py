"""Toy corpora in German, French and English, for docs/translation.md."""

from __future__ import annotations

import random
from pathlib import Path

_LANGUAGES = ("de", "fr", "en")
_TEMPLATES = (
    "Die {who} {verb} {number} {colour} {animal}.",
    "Les {who} {verb} {number} {animal} {colour}.",
    "The {who} {verb} {number} {colour} {animal}.",
)
#: The choices for each slot. A choice has a word for each language.
_SLOTS = {
    "who": "Kinder/enfants/children Frauen/femmes/women Männer/hommes/men "
    "Gäste/invités/guests Bauern/paysans/farmers",
    "verb": "sehen/voient/see suchen/cherchent/seek zählen/comptent/count "
    "malen/peignent/paint finden/trouvent/find",
    "number": "zwei/deux/two drei/trois/three vier/quatre/four fünf/cinq/five "
    "sieben/sept/seven acht/huit/eight",
    "colour": "rote/rouges/red blaue/bleus/blue grüne/verts/green "
    "gelbe/jaunes/yellow graue/gris/grey",
    "animal": "Hunde/chiens/dogs Katzen/chats/cats Vögel/oiseaux/birds "
    "Pferde/chevaux/horses Wölfe/loups/wolves",
}
#: The rows of each prefix, and its languages.
_FILES = {
    "parallel/de-en/train": (1500, ("de", "en")),
    "parallel/de-en/valid": (20, ("de", "en")),
    "parallel/de-en/test": (40, ("de", "en")),
    "parallel/fr-en/train": (500, ("fr", "en")),
    "parallel/fr-en/valid": (20, ("fr", "en")),
    "parallel/fr-en/test": (40, ("fr", "en")),
    "mono/news": (500, ("fr",)),
}


def _sentence(rng: random.Random) -> dict[str, str]:
    """Return one random sentence in every language."""
    chosen = {
        slot: rng.choice(choices.split()).split("/") for slot, choices in _SLOTS.items()
    }
    return {
        language: _TEMPLATES[at].format_map(
            {slot: words[at] for slot, words in chosen.items()}
        )
        for at, language in enumerate(_LANGUAGES)
    }


def write_languages(folder: Path) -> None:
    """Write the corpora. As in real ones, some rows repeat, and some are held out."""
    rng = random.Random(1)
    for prefix, (rows, languages) in _FILES.items():
        sentences = [_sentence(rng) for _ in range(rows)]
        (folder / prefix).parent.mkdir(parents=True, exist_ok=True)
        for language in languages:
            text = "".join(f"{sentence[language]}\n" for sentence in sentences)
            (folder / f"{prefix}.{language}").write_text(text, encoding="utf-8")
