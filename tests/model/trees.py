"""Random trees of every source and wrapper, each beside its plain-list model.

A sample has a source and a target that both spell where they come from. The target's
last token is free for noise, and is not compared.
"""

import itertools
import json
import re
import sys
import types
from functools import cache, partial
from operator import itemgetter

import torch
from fairseq import data

import fairseq_ext as fx
from fairseq_ext.augment import AugmentedDataset, Typos, UpperCase
from model import plain
from model.plain import Plain, Row
from support.commands import ROOT
from support.corpora import make_dictionary, write_rows

WORDS = make_dictionary()
MASK = WORDS.index("<mask>")
KINDS = """concat concat mixed subset shuffled filter filter shorter map append noise
collate cached zip zip every_nth reversed stock"""


def documented_wrapper():
    """Return the wrapper that the manual shows, as it stands there."""
    page = (ROOT / "docs/extending.md").read_text().partition("## A wrapper")[2]
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    assert len(code.splitlines()) <= 20
    module = sys.modules["documented_wrapper"] = types.ModuleType("documented_wrapper")
    exec(code, vars(module))
    return module.EveryNth


EveryNth = documented_wrapper()


class Reversed(fx.Wrapper):
    def __len__(self):
        return len(self.children[0])

    def route(self, indices, epoch):
        return 0, len(self) - 1 - indices

    def with_children(self, children):
        return Reversed(*children)


def row_of(kind, number):
    start = (4 + kind, 4 + number % 60, 4 + number // 60 % 60)
    return Row(start + (9,) * (number % 4) + (2,), start + (8,) * (number % 3) + (2,))


def side(kind, field, number):
    return torch.tensor(getattr(row_of(kind, number), field))


def sample_of(kind, number):
    return {field: side(kind, field, number) for field in ("source", "target")}


def endless(kind):
    return ({"id": n, **sample_of(kind, n)} for n in itertools.count())


class Noisy(fx.DatasetView):
    def __len__(self):
        return 7

    def fetch(self, indices, epoch):
        return [noise(sample_of(7, n), value=epoch) for n in indices.tolist()]


def noise(sample, rng=None, value=0):
    sample["target"][-1] = 10 + (value if rng is None else rng.integers(40))
    return sample


@cache
def sources(folder):
    def rows(kind, size):
        return [row_of(kind, n) for n in range(size)]

    def fixed(kind, size):
        return Plain(lambda epoch: rows(kind, size))

    def windows(kind, size):
        return Plain(lambda e: rows(kind, e * size)[-size:], moves=True)

    def sides(kind, size, read):
        columns = list(zip(*rows(kind, size), strict=True))[:2]
        names = [folder / f"{kind}{field}" for field in "st"]
        return dict(zip(("source", "target"), map(read, names, columns), strict=True))

    def binarized(path, column):
        return fx.BinarizedDataset(write_rows(path, map(torch.tensor, column)))

    def text(path, column):
        path.write_text("".join(WORDS.string(torch.tensor(r)) + "\n" for r in column))
        return fx.TextDataset(path, WORDS)

    def spec(kind):
        return {field: partial(side, kind, field) for field in ("source", "target")}

    def stock(path, column):
        return [torch.tensor(row) for row in column]

    source, target = sides(3, 8, stock).values()
    pairs = data.LanguagePairDataset(
        source, [*map(len, source)], WORDS, target, [*map(len, target)], WORDS
    )
    table = [row._replace(own_id=n % 2) for n, row in enumerate(rows(4, 6))]
    lines = ({"id": r.own_id, "source": r.source, "target": r.target} for r in table)
    (folder / "table.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (folder / "numbers").write_text("\n".join(map(str, range(5))))
    numbers = fx.ScalarDataset(folder / "numbers")
    return {
        "list": ([{"id": 0, **sample_of(0, n)} for n in range(5)], fixed(0, 5)),
        "binarized": (fx.ZipDataset(sides(1, 12, binarized)), fixed(1, 12)),
        "text": (fx.ZipDataset(sides(2, 9, text)), fixed(2, 9)),
        "stock": (pairs, fixed(3, 8)),
        "records": (fx.RecordDataset(folder / "table.jsonl"), Plain(lambda e: table)),
        "scalars": (
            numbers.map(lambda n: sample_of(5, int(n)), lengths="measure"),
            fixed(5, 5),
        ),
        "synthetic": (fx.SyntheticDataset(spec(6), 10), fixed(6, 10)),
        "own": (Noisy(), fixed(7, 7)),
        "generated": (fx.SyntheticDataset(spec(8), epoch_size=6), windows(8, 6)),
        "stream": (fx.StreamDataset(partial(endless, 9), epoch_size=5), windows(9, 5)),
        "kept stream": (
            fx.CachedDataset(
                fx.StreamDataset([*map(partial(sample_of, 10), range(4))]), eager=True
            ),
            fixed(10, 4),
        ),
    }


def passes(modulus, remainder, source):
    return sum(source[:4]) % modulus != remainder


def tagged(row):
    return row._replace(source=(*row.source[:-1], 7, 2))


class Grower:
    """Each method wraps a dataset and its model alike, and notes what it did."""

    kinds = KINDS

    def __init__(self, rng, folder):
        self.rng, self._sources, self.steps = rng, sources(folder), []

    def tree(self, depth):
        if not depth or self.rng.random() < 0.1:
            name = self.rng.choice(list(self._sources))
            self.steps.append(name)
            return self._sources[name]
        kind = self.rng.choice(self.kinds.split())
        self.steps.append(f"{kind}(")
        if kind in ("concat", "mixed"):
            members = [self.tree(depth - 1) for _ in range(self.rng.randint(1, 3))]
            grown = getattr(self, kind)(
                *(dict(zip("xyz", c, strict=False)) for c in zip(*members, strict=True))
            )
        else:
            dataset, model = self.tree(depth - 1)
            if not isinstance(dataset, fx.DatasetView):
                dataset, model = fx.SubsetDataset(dataset), plain.over(model, model.at)
            grown = getattr(self, kind)(dataset, model)
        self.steps.append(")")
        return grown

    def concat(self, datasets, models):
        choices = self.rng.choice([[1], [1, 2], [0, 0.29, 0.5, 1, 1.5]])
        ratios, seed = (
            [self.rng.choice(choices) for _ in models],
            self.rng.randint(1, 9),
        )
        model = plain.Mix(models, ratios, seed)
        return fx.ConcatDataset(datasets, ratios, seed=seed), model

    def mixed(self, datasets, models):
        weights = [(self.rng.randint(1, 5), self.rng.randint(1, 5)) for _ in models]
        size = self.rng.choice([0, 7, 20])
        model = plain.Mix(models, weights, 1, size)
        schedules = [{1: first, 3: then} for first, then in weights]
        return fx.MixedDataset(datasets, schedules, epoch_size=size or None), model

    def subset(self, dataset, model):
        size = len(model)
        if size and self.rng.random() < 0.5:
            rows = self.rng.choices(range(size), k=self.rng.randint(1, 9))
            return fx.SubsetDataset(dataset, indices=rows), plain.picked(model, rows)
        start, stop = self.rng.randint(0, size // 3), self.rng.randint(size // 2, size)
        rows = range(start, stop)
        return fx.SubsetDataset(dataset, start, stop), plain.picked(model, rows)

    def shuffled(self, dataset, model):
        seed = self.rng.randint(1, 9)
        return fx.ShuffledDataset(dataset, seed=seed), plain.shuffled(model, seed)

    def _test(self):
        return partial(passes, self.rng.randint(3, 5), self.rng.randrange(3))

    def filter(self, dataset, model):
        test = self._test()
        model = self._fit(plain.filtered(model, lambda row: test(row.source)))
        return dataset.filter(lambda sample: test(sample["source"].tolist())), model

    def shorter(self, dataset, model):
        model = self._fit(plain.filtered(model, lambda row: len(row.source) <= 6))
        return dataset.filter(max_length={"source": 6}), model

    def _fit(self, model):
        model.at(4)  # It raises if a filter leaves nothing to fill an epoch with.
        return model

    def map(self, dataset, model):
        return dataset.map(dict), plain.Mapped(model, lambda row: row)

    def append(self, dataset, model):
        return dataset.map(fx.transforms.Append(7)), plain.Mapped(model, tagged)

    def noise(self, dataset, model):
        return dataset.map(noise, seed=1), plain.Mapped(model, lambda row: row)

    def collate(self, dataset, model):
        model = plain.Mapped(model, lambda row: row._replace(own_id=None))
        return dataset.collate(fx.TranslationCollator(WORDS)), model

    def cached(self, dataset, model):
        if dataset.varies_by_epoch:
            raise plain.UnfitError
        cached = fx.CachedDataset(dataset, eager=self.rng.random() < 0.5)
        return cached, plain.over(model, model.at)

    def every_nth(self, dataset, model):
        step = self.rng.randint(2, 3)
        rows = range(0, len(model) // step * step, step)
        return EveryNth(dataset, step), plain.picked(model, rows, counts_the_rest=True)

    def reversed(self, dataset, model):
        model = plain.Moved(model, lambda rows, epoch: rows[::-1], needs_shares=True)
        return Reversed(dataset), model

    def stock(self, dataset, model):
        return data.BaseWrapperDataset(dataset), plain.opaque(model)

    def zip(self, dataset, model):
        """Each field loses rows of its own, and is then wrapped."""
        tests = [None if model.moves else self._test() for _ in range(2)]
        wrappers = [lambda rows: rows, lambda rows: fx.ConcatDataset({"": rows})]
        wrappers += [] if dataset.varies_by_epoch else [fx.CachedDataset]
        if model.moves:
            wrappers = wrappers[:1]
        fields = {}
        for field, test in zip(("source", "target"), tests, strict=True):
            rows = dataset
            if test:
                rows = dataset.filter(lambda s, t=test: t(s["source"].tolist()))
            rows = rows.map(itemgetter(field), lengths="measure")
            fields[field] = self.rng.choice(wrappers)(rows)
        try:
            zipped = fx.ZipDataset(fields)
        except ValueError as error:
            # Only behind a foreign wrapper can it not be known which rows are gone.
            if (
                re.search("no telling|had 0 rows", str(error))
                and "stock(" in self.steps
            ):
                raise plain.UnfitError from None
            raise

        def at(epoch):
            rows = model.at(epoch)
            kept = [r for r in rows if all(t(r.source) for t in tests if t)]
            return [row._replace(own_id=None) for row in kept]

        joined = plain.over(model, at, lost=lambda e: [] if model.moves else None)
        if any(isinstance(field, fx.ConcatDataset) for field in fields.values()):
            joined.names = model.names or [""]
        return zipped, joined


@cache
def augmented(folder):
    """Return text whose targets are changed. Its model is the dataset, read alone."""
    rows = [row_of(11, n) for n in range(14)]
    for field in "source", "target":
        lines = (WORDS.string(torch.tensor(getattr(row, field))) for row in rows)
        (folder / f"raw.{field}").write_text("".join(f"{line}\n" for line in lines))

    def opened():
        fields = ("source", "target")
        text = {f: fx.TextDataset(folder / f"raw.{f}", WORDS) for f in fields}
        changes = [
            UpperCase(0.3, field="target"),
            Typos(0.5, words=0.9, field="target"),
        ]
        return AugmentedDataset(fx.ZipDataset(text), changes, variants=2)

    @cache
    def at(epoch):
        alone.set_epoch(epoch)
        found = [Row(*(tuple(s[f].tolist()) for f in Row._fields[:2])) for s in alone]
        assert [row.source for row in found] == [row.source for row in rows]
        return found

    alone = opened()
    assert at(1) != at(2) != rows
    return opened(), Plain(at)


class NoisyGrower(Grower):
    """Adds the noise that changes lengths: augmented text, and masked spans."""

    kinds = f"{KINDS} span_mask span_mask span_mask"

    def __init__(self, rng, folder):
        super().__init__(rng, folder)
        names = ["augmented", "augmented again", "and again"]
        self._sources = self._sources | dict.fromkeys(names, augmented(folder))

    def span_mask(self, dataset, model):
        words = fx.transforms.Words(WORDS)
        spans = fx.transforms.SpanMask(0.5, words, MASK, field="target")
        model = plain.Mapped(model, lambda row: row._replace(is_masked=True))
        return dataset.map(spans), model


class JoiningGrower(Grower):
    """Adds joins, among the kinds that keep rows whole. Its model has first rows."""

    kinds = """concat concat mixed subset subset shuffled filter filter shorter map
    collate reversed join join join join join"""

    def __init__(self, rng, folder):
        super().__init__(rng, folder)
        names = ["list", "binarized", "text", "stock"]
        self._sources = {name: self._sources[name] for name in names}

    def join(self, dataset, model):
        def fixed(corpus):
            if corpus.moves:
                raise plain.UnfitError
            return corpus

        model = model.push(fixed)
        return dataset.map(fx.transforms.Join(0.6, seed=self.rng.randint(1, 9))), model


def unjoined(source, target):
    """Return the rows that a sample was joined from, having checked both sides."""
    rows, rest = [], tuple(source)
    while rest != (2,):
        rows.append(row_of(rest[0] - 4, rest[1] - 4 + 60 * (rest[2] - 4)))
        rest = rest[len(rows[-1].source) - 1 :]
    for field, tokens in ("source", source), ("target", target):
        assert tokens == [*(t for row in rows for t in getattr(row, field)[:-1]), 2]
    return rows
