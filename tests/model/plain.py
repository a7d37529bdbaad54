"""What each kind of dataset should give, worked out with lists and loops.

Only the keyed permutation is shared with the product. ``at(epoch)`` lists the rows, and
``drops(epoch)`` those left out on the way, or None where that is not modelled.
"""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.permutation import permute


class Row(NamedTuple):
    source: tuple
    target: tuple
    corpus: str = ""
    #: A table's own id, which the row may keep in place of its index.
    own_id: int | None = None
    #: Whether spans of the target may have been masked.
    is_masked: bool = False
    #: Whether a foreign wrapper or a stream hides its file and line.
    is_hidden: bool = False


class UnfitError(Exception):
    """The tree asks for something impossible, such as a share of an empty corpus."""


def order(size, key):
    return permute(np.arange(size), size, key).tolist()


class Plain:
    """A dataset that filters and maps do not move into."""

    def __init__(self, at, names=(), drops=lambda epoch: [], moves=False, stages=(1,)):
        self.at, self.names, self.drops = at, names, drops
        self.moves, self.stages = moves, stages

    has_shares = False

    def __len__(self):
        return len(self.at(1))

    def push(self, wrap):
        return wrap(self)


def over(child, at, *, lost=lambda epoch: [], moves=False):
    def drops(epoch):
        below, own = child.drops(epoch), lost(epoch)
        return None if None in (below, own) else below + own

    return Plain(at, child.names, drops, moves or child.moves, child.stages)


def picked(child, rows, *, counts_the_rest=False):
    def lost(epoch):
        rest = [row for n, row in enumerate(child.at(epoch)) if n not in rows]
        return rest if counts_the_rest else []

    return over(child, lambda epoch: [child.at(epoch)[n] for n in rows], lost=lost)


def opaque(child):
    """A foreign wrapper: it hides a mix, but not what was dropped."""

    def drops(epoch):
        found = child.drops(epoch)
        return found and [row._replace(corpus="") for row in found]

    def at(epoch):
        return [row._replace(corpus="", is_hidden=True) for row in child.at(epoch)]

    return Plain(at, (), drops, child.moves, child.stages)


class Moved(Plain):
    """One row for each of the child's, so that a filter can go below it."""

    def __init__(self, child, change, *, moves=False, needs_shares=False):
        base = over(child, lambda epoch: change(child.at(epoch), epoch), moves=moves)
        vars(self).update(vars(base))
        self.child, self.change, self.is_shuffle = child, change, moves
        self.has_shares, self._needs_shares = child.has_shares, needs_shares

    def push(self, wrap):
        if self._needs_shares and not (self.has_shares or self.moves):
            return wrap(self)
        options = {"moves": self.is_shuffle, "needs_shares": self._needs_shares}
        return Moved(self.child.push(wrap), self.change, **options)


class Mapped(Moved):
    def __init__(self, child, function):
        super().__init__(child, lambda rows, epoch: [function(row) for row in rows])
        self.function = function

    def push(self, wrap):
        return self.child.push(lambda corpus: wrap(Mapped(corpus, self.function)))


def shuffled(child, seed):
    def change(rows, epoch):
        return [rows[n] for n in order(len(rows), key_of("shuffle", seed, epoch))]

    return Moved(child, change, moves=True)


def filtered(child, keeps):
    def fixed(corpus):
        rows = [n for n, row in enumerate(corpus.at(1)) if keeps(row)]
        return picked(corpus, rows, counts_the_rest=True)

    def refilled(corpus):
        rows = (row for epoch in range(1, 200) for row in corpus.at(epoch))
        passing, size, found = filter(keeps, rows), len(corpus), []

        def at(epoch):
            found.extend(itertools.islice(passing, max(epoch * size - len(found), 0)))
            if len(found) < epoch * size or not size:
                raise UnfitError
            # Rows that are drawn again to fill an epoch are read as a stream's.
            window = found[(epoch - 1) * size : epoch * size]
            return [row._replace(is_hidden=True) for row in window]

        return over(corpus, at, lost=lambda epoch: None)

    return child.push(
        lambda corpus: refilled(corpus) if corpus.moves else fixed(corpus)
    )


def split(total, parts):
    """Share out by largest remainder."""
    exact = [Fraction(total * part, sum(parts) or 1) for part in parts]
    quotas = [math.floor(share) for share in exact]
    for n in sorted(range(len(parts)), key=lambda n: quotas[n] - exact[n]):
        quotas[n] += sum(quotas) < total
    return quotas


def unshuffled(node):
    if isinstance(node, Mix):
        return node.but({name: unshuffled(m) for name, m in node.members.items()})
    return unshuffled(node.child) if getattr(node, "is_shuffle", False) else node


class Mix(Plain):
    """``shares`` are ratios, or with ``size`` a pair of weights for epochs 1 and 3."""

    def __init__(self, members, shares, seed, size=None):
        self.shares, self.seed, self._size = shares, seed, size
        self.members = {n: m.push(lambda corpus: corpus) for n, m in members.items()}
        inner = [
            m for m in map(unshuffled, self.members.values()) if isinstance(m, Mix)
        ]
        self.is_whole = size is None and all(
            [*(ratio % 1 == 0 for ratio in shares), *(mix.is_whole for mix in inner)]
        )
        if not self.is_whole:
            self.members = {n: unshuffled(m) for n, m in self.members.items()}
        sizes = [len(member) for member in self.members.values()]
        if size is None:
            pairs = zip(shares, sizes, strict=True)
            self._own = [math.floor(Fraction(str(r)) * n) for r, n in pairs]
        elif not all(sizes):
            raise UnfitError
        self._rows = sum(self._own) if size is None else size or sum(sizes)
        self.has_shares = not self.is_whole
        self.moves = self.has_shares or any(m.moves for m in self.members.values())
        self.names = [
            f"{name}/{path}".strip("/")
            for name, member in self.members.items()
            for path in member.names or [""]
        ]
        own = {1} if size is None else {1, 3}
        self.stages = sorted(own.union(*(m.stages for m in self.members.values())))

    def __len__(self):
        return self._rows

    def but(self, members):
        return Mix(members, self.shares, self.seed, self._size)

    def push(self, wrap):
        return self.but({name: m.push(wrap) for name, m in self.members.items()})

    def runs(self, rows, epoch):
        """List each corpus's path, key and quota."""
        if self.is_whole and rows > len(self) > 0 and rows % len(self) == 0:
            return self.runs(len(self), epoch) * (rows // len(self))
        is_weighted = self._size is not None
        parts = [w[epoch >= 3] for w in self.shares] if is_weighted else self._own
        found = []
        for (name, member), quota in zip(
            self.members.items(), split(rows, parts), strict=True
        ):
            if quota and isinstance(member, Mix):
                found += [
                    (f"{name}/{path}", corpus, key_of(self.seed, name, key), quota)
                    for path, corpus, key, quota in member.runs(quota, epoch)
                ]
            elif quota:
                found.append((name, member, key_of(self.seed, name), quota))
        return found

    def at(self, epoch):
        earlier = [run for e in range(1, epoch) for run in self.runs(len(self), e)]
        found = []
        for path, corpus, key, quota in self.runs(len(self), epoch):
            rows = corpus.at(epoch)
            used = sum(run[3] for run in earlier if run[0] == path)
            turn = order(len(rows), key)
            rest = [turn[(used + n) % len(rows)] for n in range(quota % len(rows))]
            taken = rows * (quota // len(rows)) + [rows[n] for n in rest]
            found += named(path, taken)
        return found

    def drops(self, epoch):
        found = {name: member.drops(epoch) for name, member in self.members.items()}
        if None in found.values():
            return None
        return [row for name, rows in found.items() for row in named(name, rows)]


def named(name, rows):
    return [row._replace(corpus=f"{name}/{row.corpus}".strip("/")) for row in rows]
