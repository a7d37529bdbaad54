"""What training did to raw text, corpus by corpus: the part of a card that says so."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fairseq_ext.recipe.nodes import Pair
from fairseq_ext.tasks.checkpoint import stored_text
from fairseq_ext.tasks.checkpoint.frames import Frame
from fairseq_ext.tokenizers import TokenizerSpec


@dataclasses.dataclass(frozen=True, eq=False)
class TextSetting:
    """A corpus's ``tokenizer`` and ``preprocess``, both packed."""

    tokenizer: stored_text.Packed = None
    preprocess: Sequence[stored_text.Packed] = ()
    #: Whether the tokenizer got a table's cells, with all their white space.
    is_exact: bool = False
    #: The corpus's ``language``, whose rules the built-in changes follow.
    language: str | None = None

    @cached_property
    def spec(self) -> TokenizerSpec:
        """The tokenizer, in a form that is equal wherever its files were."""
        return TokenizerSpec.of(stored_text.by_content(self.tokenizer))

    @property
    def step_names(self) -> tuple[str, ...]:
        return tuple(
            f"{step} {self.language}" if isinstance(step, str) else step["$function"]
            for step in self.preprocess
        )

    @property
    def is_plain(self) -> bool:
        return self.tokenizer in (None, "space") and not self.preprocess


class CorpusInput(NamedTuple):
    """How the rows of one corpus reached the model."""

    #: Its languages, after any swap. None stands for every direction.
    pair: Pair | None
    #: None if it was tokenised beforehand, by something that the recipe does not name.
    setting: TextSetting | None
    frame: Frame = Frame()


class Way(NamedTuple):
    """One way in which training read a language: a setting, and the side it was on."""

    setting: TextSetting
    field: str

    @property
    def spec(self) -> TokenizerSpec:
        return self.setting.spec.side(self.field)


@dataclasses.dataclass(frozen=True)
class TrainedInput:
    """The corpora of a model's training, and the tags that maps put into their rows."""

    corpora: Sequence[CorpusInput] = ()
    tags: Sequence[str] = ()

    @classmethod
    def of_card(cls, card: dict[str, Any]) -> TrainedInput:
        text = card.get("text")
        if text is None:
            is_on_spaces = card.get("is_on_spaces", bool(card))
            return cls([CorpusInput(None, TextSetting())] if is_on_spaces else [])
        if "corpora" not in text:  # Version 1 has one setting for all languages.
            return cls([CorpusInput(None, TextSetting(**text))])
        settings = {n: TextSetting(**own) for n, own in enumerate(text["settings"])}
        corpora = [
            CorpusInput(
                own["pair"] and tuple(own["pair"]),
                settings.get(own["setting"]),
                Frame(tuple(own["before"]), tuple(own["after"])),
            )
            for own in text["corpora"]
        ]
        return cls(corpora, text["tags"])

    def for_card(self) -> dict[str, Any]:
        """Return the card's entries. With no ``text``, a stock task reads alike."""
        if self.is_plain and all(own.frame == Frame() for own in self.corpora):
            return {"text": None, "is_on_spaces": bool(self.settings)}
        numbers = {setting: number for number, setting in enumerate(self.settings)}
        settings = [
            {
                "tokenizer": own.tokenizer,
                "preprocess": list(own.preprocess),
                "is_exact": own.is_exact,
                "language": own.language,
            }
            for own in numbers
        ]
        corpora = [
            {
                "pair": own.pair,
                "setting": numbers[own.setting] if own.setting else None,
                **own.frame._asdict(),
            }
            for own in self.corpora
        ]
        text = {"settings": stored_text.without_code(settings), "corpora": corpora}
        return {"text": {**text, "tags": list(self.tags)}}

    @property
    def settings(self) -> list[TextSetting]:
        return list(dict.fromkeys(own.setting for own in self.corpora if own.setting))

    @property
    def is_plain(self) -> bool:
        """Whether text was only split on spaces, as far as is known."""
        return all(setting.is_plain for setting in self.settings)

    def ways(self, pair: Pair | None, field: str) -> list[Way]:
        """Return the ways in which one side of a direction was read, each once.

        For a direction that training lacked, they are those of the side's language;
        and for a language that it lacked, those of all corpora.
        """
        side, other = (1, "source") if field == "target" else (0, "target")
        known = [(own.pair, own.setting) for own in self.corpora if own.setting]
        named = [(own, setting) for own, setting in known if own and pair]
        language = pair and pair[side]
        found = (
            [Way(setting, field) for own, setting in named if own == pair]
            or [Way(setting, field) for own, setting in named if own[side] == language]
            or [Way(s, other) for own, s in named if own[1 - side] == language]
            or [Way(setting, field) for _, setting in known]
        )
        # Of two ways that differ only in that, the one that keeps white space stays.
        found.sort(key=lambda way: way.setting.is_exact)
        return list({(w.spec, w.setting.step_names): w for w in found}.values())

    def frames(self, pair: Pair | None) -> list[Frame]:
        """Return the tags that maps put around the sources of a direction."""
        return list(dict.fromkeys(c.frame for c in self.corpora if c.pair == pair))

    def joined(self, other: TrainedInput) -> TrainedInput:
        tags = list(dict.fromkeys([*self.tags, *other.tags]))
        return TrainedInput([*self.corpora, *other.corpora], tags)

    def continuing(self, earlier: TrainedInput) -> TrainedInput:
        """Add what a checkpoint that training began from knows, and the recipe not."""
        raw = {own.pair and own.pair[0] for own in self.corpora if own.setting}
        # A language with no raw text keeps its setting, but gets this recipe's tags.
        frames = {own.pair: own.frame for own in self.corpora}
        kept = [
            own._replace(frame=frames.get(own.pair, own.frame))
            for own in earlier.corpora
            if not raw or (own.pair and own.pair[0] not in raw)
        ]
        return self.joined(TrainedInput(list(dict.fromkeys(kept)), earlier.tags))

    def has_other_tokenizer(self, earlier: TrainedInput) -> bool:
        """Say whether some direction has lost every tokenizer that it had earlier."""
        now, before = self._specs_by_pair(), earlier._specs_by_pair()
        if None in before or None in now:
            ours, theirs = set().union(*now.values()), set().union(*before.values())
            return bool(ours and theirs) and ours.isdisjoint(theirs)
        return any(now[pair].isdisjoint(before[pair]) for pair in now.keys() & before)

    def _specs_by_pair(self) -> dict[Pair | None, set[TokenizerSpec]]:
        found: dict[Pair | None, set[TokenizerSpec]] = {}
        for own in self.corpora:
            # Text on spaces may have been tokenised beforehand, in the same way.
            if own.setting and not own.setting.spec.is_space:
                found.setdefault(own.pair, set()).add(own.setting.spec)
        return found


def narrowed(ways: list[Way], wanted: Iterable[Way]) -> list[Way]:
    """Keep the ways whose ``preprocess`` and tokenizer are wanted, if any are."""
    wanted = list(wanted)
    keys: list[Callable[[Way], object]] = [
        lambda way: way.setting.step_names,
        lambda way: way.spec,
    ]
    for key in keys:
        allowed = set(map(key, wanted))
        ways = [way for way in ways if key(way) in allowed] or ways
    return ways
