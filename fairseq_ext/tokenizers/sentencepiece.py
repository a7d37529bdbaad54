"""SentencePiece."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.parallel import available_cores
from fairseq_ext.tokenizers import schemes, white_space
from fairseq_ext.tokenizers.base import (
    UNKNOWN,
    WORD_START,
    SpacedTokenizer,
    WordTokens,
    read_model,
)
from fairseq_ext.tokenizers.piece_words import word_tokenizer

# Put after a model, these bytes set normalizer_spec.add_dummy_prefix to false.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
# Threads share one word memo, behind a lock. With more cores, processes are faster.
_MAX_THREADS = 2


class SentencePieceTokenizer(SpacedTokenizer):
    """Splits lines into the pieces of a SentencePiece model.

    Args:
        keep_unk: Whether a literal ``<unk>`` stays whole, and so becomes the unknown
            token. fairseq's ``spm_encode.py`` splits it like any other text.
    """

    scheme = schemes.SENTENCEPIECE

    def __init__(self, path: PathLike, *, keep_unk: bool = True) -> None:
        import sentencepiece

        self.path, model, content = read_model(
            path,
            "the SentencePiece model",
            "Make it with `fairseq-ext vocab --sentencepiece N`, or use the tokenizer "
            "`space`",
        )
        try:
            self.processor = _processor(model)
        except (RuntimeError, OSError, ValueError):
            raise ValueError(
                f"{self.path} is not a SentencePiece model, or is damaged. Give the "
                ".model file that training wrote, not the .vocab file"
            ) from None
        self.keep_unk = keep_unk
        self.key = digest("sentencepiece", content, keep_unk)
        # Only the releases that have ThreadPool are known to release the GIL.
        releases_gil = hasattr(sentencepiece, "ThreadPool")
        self.holds_gil = not releases_gil or available_cores() > _MAX_THREADS

    def spaced(self, lines: list[str]) -> list[str]:
        rows = self.processor.encode(lines, out_type=str, num_threads=1)
        for number, line in enumerate(lines if self.keep_unk else ()):
            if UNKNOWN in line:
                rows[number] = self._split_around_unknown(line)
        return list(map(" ".join, rows))

    def _split_around_unknown(self, line: str) -> list[str]:
        first, *others = line.split(UNKNOWN)
        pieces: list[str] = self.processor.encode(first, out_type=str)
        for part in others:
            # Text that touches <unk>, as in "<unk>s", starts no new word.
            processor = self._within_word if part[:1].strip() else self.processor
            pieces += [UNKNOWN, *processor.encode(part, out_type=str)]
        return pieces

    @cached_property
    def writes_white_space(self) -> bool:
        return white_space.spells_probe(self._kept(self.processor, white_space.PROBE))

    def split_exactly(
        self, texts: list[str], *, continues: bool = False
    ) -> list[list[str]]:
        if not self.writes_white_space:
            return self.split(texts)
        processor = self._within_word if continues else self.processor
        return [self._kept(processor, text) for text in texts]

    def _kept(self, processor: Any, text: str) -> list[str]:
        first, *others = text.split(UNKNOWN) if self.keep_unk else [text]
        pieces: list[str] = processor.encode(first, out_type=str)
        for part in others:
            pieces += [UNKNOWN, *self._within_word.encode(part, out_type=str)]
        if processor.is_byte(processor.piece_to_id(white_space.LINE_BREAK_BYTE)):
            return white_space.line_breaks_as_bytes(pieces)
        return pieces

    @cached_property
    def _within_word(self) -> Any:
        return _processor(self.processor.serialized_model_proto() + _NO_DUMMY_PREFIX)

    @cached_property
    def word_tokenizer(self) -> Callable[[list[str]], WordTokens] | None:
        return word_tokenizer(self.processor, self.symbols(), self.keep_unk)

    def join(self, tokens: list[str]) -> str:
        return self.join_exactly(tokens).strip()

    def join_exactly(self, tokens: list[str]) -> str:
        # The library would write <unk> as "⁇", but leaves a piece that it lacks alone.
        pieces = ["\0" if token == UNKNOWN else token for token in tokens if token]
        text: str = self.processor.decode_pieces(pieces) if pieces else ""
        text = text.replace("\0", UNKNOWN).replace(WORD_START, " ")
        return text if self.writes_white_space else text.strip()

    def symbols(self) -> Sequence[str]:
        return list(self.processor.id_to_piece(list(range(len(self.processor)))))

    def word_starts(self, symbols: Sequence[str]) -> list[bool]:
        return [symbol.startswith(WORD_START) for symbol in symbols]


def _processor(model: bytes) -> Any:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor()
    processor.LoadFromSerializedProto(model)
    return processor
