"""Lines of text, or the cells of a column, as rows of token ids."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary

from fairseq_ext.cache.file_digests import file_digest
from fairseq_ext.cache.fingerprint import digest
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.hashing import key_of
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.rules import flag
from fairseq_ext.corpus.composed import Composed
from fairseq_ext.corpus.record import Corpus
from fairseq_ext.corpus.sources.raw_text import RawText, Texts
from fairseq_ext.corpus.sources.records import RecordDataset
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.uses import Uses
from fairseq_ext.corpus.view import ByUse, DatasetView
from fairseq_ext.formats.origin import Origin, Places
from fairseq_ext.formats.streams import list_files
from fairseq_ext.formats.texts import FileText
from fairseq_ext.samples.rows import Rows, Sample
from fairseq_ext.tokenizers import make_tokenizer
from fairseq_ext.tokenizers.encoder import Encoder, RowShape, TextKind
from fairseq_ext.tokenizers.sampling import Sampling
from fairseq_ext.tokenizers.symbols import Symbols
from fairseq_ext.tokenizers.token_cache import overlong_rows, tokenize

logger = logging.getLogger(__name__)

Transform = Callable[[str], str]


class TextDataset(Composed):
    """One int64 tensor of token ids for every line, blank lines included.

    The text is tokenised once, into the cache, and mapped from there. Split on white
    space, it gives the ids that ``fairseq-preprocess`` gives.

    Args:
        files: A path, a glob, or several; plain or compressed.
        dictionary: A fairseq ``Dictionary``, or the path of one.
        tokenizer: None or ``"space"``, the path of a SentencePiece model or of a
            ``tokenizer.json``, a mapping as in a recipe (``{"bpe": "codes"}``), a
            function from a line to its tokens, or an object with ``split(lines)`` and
            ``key``.
        delimiter: Split on this string instead.
        encoding: UTF-8 by default. A byte-order mark overrides it.
        bos: Begin each row with the dictionary's ``<s>``.
        eos: End each row with ``</s>``, also when it is truncated.
        max_length: The most tokens in a row, ``bos`` and ``eos`` included.
        overlong: ``"truncate"`` a longer row, or ``"discard"`` it. In a
            ``ZipDataset``, discarding drops the whole pair.
        pad_to_length: Pad shorter rows on the right to this length.
        transforms: Functions from a line to a line, applied before tokenising.
        sampling: Subword sampling, such as ``{"alpha": 0.1, "variants": 4}``. A
            row's uses take turns through that many cached segmentations.
        seed: Chooses the sampled segmentations.
        workers: How many cores tokenise; all by default. It never changes the rows.

    Attributes:
        files: The files that were read.
        truncated_rows: How many rows ``max_length`` truncated.

    Example:
        >>> rows = TextDataset("train.en", "dict.en.txt")  # doctest: +SKIP
    """

    def __init__(
        self,
        files: PathLike | Iterable[PathLike] | Texts,
        dictionary: Dictionary | PathLike | Symbols,
        *,
        tokenizer: object = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        bos: bool = False,
        eos: bool = True,
        max_length: int | None = None,
        overlong: str = "truncate",
        pad_to_length: int | None = None,
        transforms: Transform | Sequence[Transform] = (),
        sampling: Mapping[str, Any] | None = None,
        seed: int = 1,
        workers: int | None = None,
    ) -> None:
        shape = RowShape(
            flag(bos, "bos"), flag(eos, "eos"), max_length, overlong, pad_to_length
        )
        if not isinstance(files, Texts):
            files = Texts([FileText(path, encoding) for path in list_files(files)])
        encoder = Encoder(
            dictionary,
            make_tokenizer(tokenizer, delimiter=delimiter),
            shape,
            transforms=[transforms] if callable(transforms) else transforms,
            sampling=None
            if sampling is None
            else Sampling.from_options(sampling, seed),
            kind=files.kind,
        )
        entries = tokenize(files.parts, encoder, files.split_lines, workers)
        counts = [entry.rows() for entry in entries]
        origin = files.origin or Origin([text.file for text in files.parts], counts)
        self._origin, self.entries = origin, [entry.folder.name for entry in entries]
        variants = [[e.prefix(n) for e in entries] for n in range(encoder.variants)]
        raw = RawText(files, copy.copy(encoder))
        rows = Corpus(_CachedTokens(variants, origin, raw))
        too_long = overlong_rows(entries)
        self.truncated_rows = len(too_long) if overlong == "truncate" else 0
        if len(too_long):
            logger.warning(
                "max_length=%d %ss %d of %d rows; the first is %s",
                *(max_length, overlong, len(too_long), len(rows), origin(too_long[0])),
            )
            if overlong == "discard":
                rows = rows.without(too_long, f"longer than {max_length} tokens")
        super().__init__(rows)

    @classmethod
    def from_column(
        cls,
        records: RecordDataset,
        field: str,
        dictionary: Dictionary | PathLike,
        **options: Any,
    ) -> TextDataset:
        """Return a row for each cell of a text field. Options are the constructor's.

        A cell with line breaks is still one row, and a tokenizer that can write white
        space is given all of it. The ``transforms`` of ``records`` are not applied.
        """
        texts = Texts(records.texts(field), records.origin, kind=TextKind.CELL)
        return cls(texts, dictionary, **options)

    @property
    def origin(self) -> Origin:
        """Gives a row's file and line, and each file's number of rows."""
        return self._origin

    @property
    def prefix(self) -> str | None:
        """The prefix of a ``.bin``/``.idx`` pair with exactly these rows, if any."""
        tokens = self.token_files()
        files = tokens[BARE].files if tokens else ()
        return files[0].prefix if len(files) == 1 else None

    @property
    def files(self) -> list[Path]:
        return [Path(file) for file in self._origin.files]


class _CachedTokens(ByUse):
    """Token files in the cache. A row's uses take turns through sampled variants."""

    def __init__(self, prefixes: list[list[str]], origin: Origin, raw: RawText) -> None:
        self._variants = list(map(TokenFiles.open, prefixes))
        #: The rows of the first variant, then those of the second, and so on.
        self._tokens = TokenFiles([f for own in self._variants for f in own.files])
        self._origin, self._raw, self.padding = origin, raw, {BARE: raw.encoder.pad}
        self.variant_count, varies = len(prefixes), len(prefixes) > 1
        self.own_traits = Traits(
            samples_vary=varies, lengths_vary=varies, varies_by_use=varies
        )
        files = dict.fromkeys(text.file for text in raw.texts.parts)
        is_sampled = self._variants[0].has_sampled_checksum
        self._file_hashes = list(map(file_digest, files)) if is_sampled else []

    def __len__(self) -> int:
        return len(self._variants[0])

    def token_files(self) -> dict[str, TokenFiles] | None:
        return {BARE: self._tokens} if self.variant_count == 1 else None

    def raw_texts(self) -> Mapping[str, RawText | None]:
        return {BARE: self._raw}

    def _rows(self, indices: np.ndarray, uses: Uses) -> np.ndarray:
        if self.variant_count == 1:
            return indices
        return indices + uses.variants(self.variant_count) * len(self)

    def fetch_uses(self, indices: np.ndarray, uses: Uses) -> Rows:
        return Rows.of(self._tokens.read(self._rows(indices, uses)))

    def lengths_of_uses(self, indices: np.ndarray, uses: Uses) -> Lengths:
        return {BARE: self._tokens.lengths(self._rows(indices, uses))}

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        starts = len(self) * np.arange(self.variant_count)
        each = (self._tokens.lengths(indices + start) for start in starts)
        return {BARE: reduce(np.maximum, each)}

    def places(self, indices: np.ndarray, uses: Uses) -> Places:
        return self._origin.places(indices)

    def locate(self, index: int, epoch: int) -> str:
        return self._origin(index)

    def checksum(self, epoch: int) -> str:
        each = (f"{files.checksum:x}" for files in self._variants)
        return f"{key_of(':'.join([str(len(self)), *each])):x}"

    def samples_key(self) -> str | None:
        # An entry is named after all that its tokens follow from, or after the tokens.
        entries = [Path(file.prefix).parts[-2:] for file in self._tokens.files]
        return digest("tokens", entries)

    def file_hashes(self) -> list[str]:
        return self._file_hashes


def encoded_fields(rows: DatasetView, encoders: Mapping[str, Encoder]) -> DatasetView:
    """Return samples whose fields of text, or lists of ids, are tensors of ids.

    They are encoded as they are fetched. Of their other fields, only ``label`` is kept.
    """
    return rows.map(partial(_encode_fields, encoders), lengths="measure", batched=True)


def _encode_fields(
    encoders: Mapping[str, Encoder], samples: list[Sample]
) -> list[Sample]:
    encoded: list[Sample] = [{} for _ in samples]
    for field, encoder in encoders.items():
        values = [sample[field] for sample in samples]
        if isinstance(values[0], str):
            values = list(Rows.of(encoder.encode_batch(values)))
        for sample, value in zip(encoded, values, strict=True):
            sample[field] = torch.as_tensor(value, dtype=torch.long)
    for sample, given in zip(encoded, samples, strict=True):
        if "label" in given:
            sample["label"] = given["label"]
    return encoded
