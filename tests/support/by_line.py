"""A toy model of two directions, and ``score`` and ``translate`` run on its files."""

import shlex

from fairseq_ext.cli import score, translate
from support.commands import train
from support.project import NOUNS, VERBS, write_project

TOP = "tokenizer: vocab/spm.model\nlanguage_tags: m2m\n"
PAIRS = [
    (f"Ein {noun} {verb} hier.", f"A {NOUNS[noun]} {VERBS[verb]} here.")
    for noun in NOUNS
    for verb in VERBS
]
GERMAN, ENGLISH = map(list, zip(*PAIRS, strict=True))
LONG = "Ein Hund " * 40


class Project:
    """Has ``model``, which has learnt ``PAIRS``, and takes up to 40 tokens."""

    def __init__(self, folder):
        self.folder, self.model = folder, folder / "model/checkpoint_last.pt"
        recipe = f"{TOP}train: {{text: train, pairs: [de-en, en-de]}}"
        flags = "--sentencepiece 70 --sentencepiece-type bpe"
        train(
            f"{write_project(folder, recipe, flags)} --max-tokens 400 --max-update 200 "
            "--disable-validation --max-source-positions 40 --max-target-positions 40 "
            "--criterion label_smoothed_cross_entropy --label-smoothing 0.1 "
            "--dropout 0 --encoder-normalize-before --decoder-normalize-before "
            "--lr-scheduler polynomial_decay --total-num-update 200",
            folder / "model",
        )

    def at(self, folder):
        return Place(self, folder)


class Place:
    """A folder for one test's corpora and outputs."""

    def __init__(self, project, folder):
        self.project, self.folder = project, folder
        (folder / "vocab").symlink_to(project.folder / "vocab")

    def write(self, **files):
        for name, lines in files.items():
            path = self.folder / name.replace("_", ".")
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def arguments(self, recipe):
        (self.folder / "mix.yaml").write_text(TOP + recipe, encoding="utf-8")
        folder, model = self.folder, self.project.model
        return f"{folder}/vocab --recipe {folder}/mix.yaml --path {model}"

    def run(self, command, recipe, flags="", dest="out.tsv"):
        """Return the lines of ``dest``, or None if it is not there."""
        dest = self.folder / dest
        line = f"{self.arguments(recipe)} --dest {dest} {flags}"
        assert command.main(shlex.split(line)) == 0
        return dest.read_bytes().decode().split("\n")[:-1] if dest.exists() else None

    def scores(self, recipe, flags="", dest="out.tsv"):
        """Return each line's loss and gain, or None where the cells are empty."""
        header, *lines = self.run(score, recipe, f"--force {flags}", dest)
        assert header == "loss\tgain"
        return [None if x == "\t" else tuple(map(float, x.split("\t"))) for x in lines]

    def translations(self, recipe, flags="", dest="out.txt"):
        return self.run(translate, recipe, f"--force --beam 2 {flags}", dest)
