"""A toy translation project, which a tiny model learns in a hundred updates."""

import random
import re
import subprocess
import sys

from fairseq_ext.cli import vocab
from support.commands import TRANSFORMER
from support.corpora import write_recipe

NOUNS = {"Hund": "dog", "Katze": "cat", "Mädchen": "girl", "Vogel": "bird"}
VERBS = {"läuft": "runs", "schläft": "sleeps", "singt": "sings"}
RAW, MEANING = "Ein Mädchen singt hier.", "A girl sings here."


def write_project(folder, recipe, flags=""):
    """Write a toy corpus, a recipe and its dictionaries; return the task's flags."""
    folder.mkdir(exist_ok=True)
    rng = random.Random(0)
    for split, rows in ("train", 400), ("valid", 12):
        words = [(rng.choice([*NOUNS]), rng.choice([*VERBS])) for _ in range(rows)]
        # The model cannot know of the references' last word, so BLEU is below 100.
        end = "here" if split == "train" else "here again"
        german = "".join(f"Ein {noun} {verb} hier.\n" for noun, verb in words)
        english = "".join(f"A {NOUNS[n]} {VERBS[v]} {end}.\n" for n, v in words)
        (folder / f"{split}.de").write_text(german)
        (folder / f"{split}.en").write_text(english)
    task = f"--recipe {write_recipe(folder, recipe)} -s de -t en"
    vocab.main(f"{task} --dest {folder / 'vocab'} {flags}".split())
    return f"{folder / 'vocab'} --task ext_translation {task} {TRANSFORMER}"


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def decoded(output):
    lines = re.findall(r"^D-(\d+)\t\S+\t(.*)", output, re.M)
    return [text for _, text in sorted(lines, key=lambda line: int(line[0]))]
