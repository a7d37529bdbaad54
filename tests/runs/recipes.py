"""Random recipes as plain values, and the files that they name.

Every row's target begins with three words that spell its corpus and its number, so a
batch shows which rows it holds. Noise is put on the source alone.
"""

import itertools
from dataclasses import dataclass, field

import torch
import yaml
from hypothesis import strategies as st

from support.corpora import WORDS, make_dictionary, write_rows

DICTIONARY = make_dictionary(tags=("x", "<mask>"))
FILLER = DICTIONARY.index("x")
#: A schedule's step comes at the start of this epoch, or after this many updates.
STEP = {"epochs": 2, "updates": 5}
MAX_TOKENS = [28, 40, 64]


def target_length(corpus, row, is_stream=False):
    """Most rows are short. Some fit only the larger budgets, and some fit none."""
    if not is_stream and row % 9 == 4:
        return 32 if (corpus + row) % 2 else 70
    return 4 + (corpus + 3 * row) % 5 + corpus % 3


def pair(corpus, row, is_stream=False):
    spelled = [4 + corpus, 4 + row // WORDS, 4 + row % WORDS]
    fillers = target_length(corpus, row, is_stream) - 4
    return {
        "source": torch.tensor([*spelled, *[FILLER] * (row % 3), 2]),
        "target": torch.tensor([*spelled, *[FILLER] * fillers, 2]),
    }


def spelled_rows(target):
    """Return (corpus, row) for each row in a target: several, if they were joined."""
    words = [token - 4 for token in target if 4 <= token < 4 + WORDS]
    triples = zip(words[::3], words[1::3], words[2::3], strict=True)
    return [(corpus, high * WORDS + low) for corpus, high, low in triples]


def stream(task, split, corpus):
    return (pair(corpus, row, is_stream=True) for row in itertools.count())


def files_of(folder, corpus, rows):
    """Write a corpus as text and binarized. More rows give the same ones first."""
    folder = folder / f"{corpus}-{rows}"
    if not folder.exists():
        pairs = [pair(corpus, row) for row in range(rows)]
        for side, language in ("source", "de"), ("target", "en"):
            column = [each[side] for each in pairs]
            write_rows(folder / f"train.de-en.{language}", column)
            lines = "".join(f"{DICTIONARY.string(row)}\n" for row in column)
            (folder / f"text.{language}").write_text(lines)
            DICTIONARY.save(str(folder / f"dict.{language}.txt"))
    return folder


@dataclass
class Member:
    #: Its weight, or an index into RATIOS; and its weight after a schedule's step.
    share: int
    later: int


RATIOS = [0.3, 0.5, 1, 1.5, 2]
NOISE = {
    "join": {"map": [{"join": 0.3}]},
    "span_mask": {"map": [{"span_mask": 0.4}]},
    "augment": {"augment": [{"lower_case": 0.2}, {"typos": {"p": 0.5, "words": 0.5}}]},
}


@dataclass
class Corpus(Member):
    number: int
    #: For a stream, the rows in each epoch.
    rows: int
    kind: str
    noise: str | None

    @property
    def name(self):
        return f"c{self.number}"

    def kept(self, max_tokens):
        """Return the rows of a fixed corpus that are within the length limit."""
        lengths = (target_length(self.number, row) for row in range(self.rows))
        return [row for row, length in enumerate(lengths) if length <= max_tokens]

    def place(self, folder, row):
        files = files_of(folder, self.number, self.rows)
        if self.kind == "text":
            return f"{files / 'text.de'}, line {row + 1}"
        return f"line {row + 1} of {files / 'train.de-en.de'}"

    def file(self, folder):
        name = {"text": "text.de", "binarized": "train.de-en.de.bin"}.get(self.kind)
        return name and str(files_of(folder, self.number, self.rows) / name)

    def node(self, folder):
        if self.kind == "stream":
            function, args = "runs.recipes:stream", {"corpus": self.number}
            return {"python": function, "args": args, "epoch_size": self.rows}
        files = files_of(folder, self.number, self.rows)
        if self.kind == "text":
            return {"text": str(files / "text"), **NOISE.get(self.noise, {})}
        return {"binarized": str(files), "split": "train", **NOISE.get(self.noise, {})}


@dataclass
class Mix(Member):
    #: ratios, rows, tokens or temperature.
    style: str
    #: What changes the weights: None, epochs, updates or adapt.
    steering: str | None
    epoch_size: int | None
    members: list = field(default_factory=list)
    name = "inner"

    def mixes(self, prefix=""):
        """Yield this mix and the one inside it, each with the prefix of its names."""
        yield prefix, self
        for member in self.members:
            if isinstance(member, Mix):
                yield from member.mixes(f"{prefix}{member.name}/")

    def corpora(self):
        """Return the corpora by their paths, in the recipe's order."""
        found = {}
        for member in self.members:
            if isinstance(member, Mix):
                found |= {f"inner/{n}": c for n, c in member.corpora().items()}
            else:
                found[member.name] = member
        return found

    @property
    def is_steered(self):
        return any(mix.steering in ("updates", "adapt") for _, mix in self.mixes())

    def weights(self, epoch, update):
        """Return the members' weights, if the recipe gives them as numbers."""
        if self.style not in ("rows", "tokens"):
            return None
        now = {"epochs": epoch, "updates": update}.get(self.steering)
        later = [member.later for member in self.members]
        if now is not None and now >= STEP[self.steering] and any(later):
            return later
        return [member.share + 1 for member in self.members]

    def node(self, folder):
        corpora = {member.name: member.node(folder) for member in self.members}
        node, is_scheduled = {"corpora": corpora}, self.steering in STEP
        start, step = int(self.steering == "epochs"), STEP.get(self.steering)
        if self.style == "ratios":
            for member in self.members:
                corpora[member.name]["ratio"] = RATIOS[member.share]
            return node
        if self.style == "temperature":
            node["temperature"] = {start: 5, step: 1} if is_scheduled else 5
        else:
            stages = zip(self.weights(1, 0), self.weights(99, 99), strict=True)
            for own, (first, later) in zip(corpora.values(), stages, strict=True):
                own["weight"] = {start: first, step: later} if is_scheduled else first
            node["weight_by"] = self.style
        node["schedule_by"] = "updates" if self.steering == "updates" else "epochs"
        if self.steering == "adapt":
            node["adapt"] = {"toward": "valid", "rows": 1}
        if self.epoch_size:
            node["epoch_size"] = self.epoch_size
        return node


def recipe_text(mix, folder):
    valid = {"binarized": str(files_of(folder, WORDS - 1, 12)), "split": "train"}
    train = mix.node(folder)
    for node in train, *train["corpora"].values():
        if "adapt" in node:  # Batches of one corpus need a step for each in a round.
            node["adapt"]["every"] = max(4, len(mix.corpora()))
    return yaml.safe_dump({"train": train, "valid": valid}, sort_keys=False)


shares = st.integers(0, len(RATIOS) - 1)


@st.composite
def corpora(draw, number):
    kind = draw(st.sampled_from(["binarized", "text", "binarized", "text", "stream"]))
    noises = {"binarized": ["join", "span_mask"], "text": [*NOISE], "stream": []}[kind]
    noise = draw(st.sampled_from([None, None, None, *noises]))
    rows = draw(st.sampled_from([5, 13, 24, 41]))
    return Corpus(draw(shares), draw(shares), number, rows, kind, noise)


@st.composite
def mixes(draw, numbers, nests=True):
    """Draw a mix whose corpora take their numbers from the iterator ``numbers``."""
    style = draw(st.sampled_from(["rows", "ratios", "tokens", "temperature", "rows"]))
    steering = epoch_size = None
    if style != "ratios":
        steering = draw(st.sampled_from([None, "adapt", "updates", "epochs", "adapt"]))
        # Only in a long epoch is a share of tokens more than a matter of rounding.
        is_long = style == "tokens" and steering is None
        epoch_size = draw(st.sampled_from([None, 30, 400 if is_long else 70]))
    members = [draw(corpora(next(numbers))) for _ in range(draw(st.integers(2, 3)))]
    if nests and draw(st.integers(0, 2)) == 2:
        members[-1] = draw(mixes(numbers, nests=False))
    return Mix(draw(shares), draw(shares), style, steering, epoch_size, members)
