"""The tags that a recipe's maps put around a source, for lines that come without."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

EOS = "</s>"


class Frame(NamedTuple):
    """The symbols before a source's own tokens, and those after them."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = (EOS,)

    @property
    def tags(self) -> set[str]:
        return {*self.before, *self.after} - {EOS}


def framed(
    symbols: list[str], frames: Sequence[Frame], tags: Collection[str]
) -> list[str]:
    """Give a line's symbols, which end in ``</s>``, the tags that training had.

    Args:
        frames: Those of the direction's corpora. The tags that the line has at its
            ends choose among them. If none has all of those, the line stays as it is.
        tags: All of the model's tags.
    """
    own, typed = symbols[:-1], set[str]()
    appended = {tag for frame in frames for tag in frame.after}
    for end, known in (0, tags), (-1, appended):
        while own and own[end] in known and own[end] not in typed:
            typed.add(own.pop(end))
    fitting = [frame for frame in frames if typed <= frame.tags]
    least = [f for f in fitting if all(f.tags <= other.tags for other in fitting)]
    if not fitting or len(least) > 1:  # Several may have the same tags in other orders.
        return symbols
    if not least:
        choices = (" ".join([*f.before, "TEXT", *f.after]) for f in fitting)
        raise ValueError(
            "every such source had a tag in training, and this line has none that "
            "tells which. Write it in one of these forms: "
            + ", ".join(f"`{form.replace(f' {EOS}', '')}`" for form in choices)
        )
    return [*least[0].before, *own, *least[0].after]
