"""Lines of text, or the cells of a column, as rows of token ids."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from fairseq.data import Dictionary

from fairseq_ext.cache.token_files import JoinedFiles, open_tokens
from fairseq_ext.core.files import PathLike
from fairseq_ext.core.indexed import IndexedFile
from fairseq_ext.core.lengths import BARE, Lengths
from fairseq_ext.core.rules import flag
from fairseq_ext.corpus.routed import RowWise
from fairseq_ext.corpus.traits import Traits
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.datasets.select.selection import Selection
from fairseq_ext.formats.origin import Origin
from fairseq_ext.formats.streams import list_files
from fairseq_ext.formats.texts import FileText, Text
from fairseq_ext.samples.rows import Rows, Sample
from fairseq_ext.tokenizers import make_tokenizer
from fairseq_ext.tokenizers.encoder import Encoder, RowShape, TextKind
from fairseq_ext.tokenizers.sampling import Sampling
from fairseq_ext.tokenizers.symbols import Symbols
from fairseq_ext.tokenizers.token_cache import overlong_rows, tokenize

if TYPE_CHECKING:
    from fairseq_ext.corpus.sources.records import RecordDataset

logger = logging.getLogger(__name__)

Transform = Callable[[str], str]


class Texts(NamedTuple):
    """The text of one field, file by file."""

    parts: Sequence[Text]
    #: Gives each row's file and line. Without it, the rows are the files' lines.
    origin: Origin | None = None
    #: Whether a row is a document, with ``</s>`` after each of its lines.
    split_lines: bool = False
    kind: TextKind = TextKind.LINE


class RawText:
    """A dataset's text and encoder. Only building needs them, so workers get None."""

    def __init__(self, texts: Texts, encoder: Encoder) -> None:
        self.texts, self.encoder = texts, encoder

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class TextDataset(RowWise):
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
        sampling: Subword sampling, such as ``{"alpha": 0.1, "variants": 4}``. Epochs
            take turns through that many cached segmentations.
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
        rows: DatasetView = _CachedTokens(variants, origin)
        rows.padding, too_long = {BARE: encoder.pad}, overlong_rows(entries)
        self.truncated_rows = len(too_long) if overlong == "truncate" else 0
        if len(too_long):
            logger.warning(
                "max_length=%d %ss %d of %d rows; the first is %s",
                *(max_length, overlong, len(too_long), len(rows), origin(too_long[0])),
            )
            if overlong == "discard":
                rows = Selection(rows, too_long, f"longer than {max_length} tokens")
        super().__init__(rows)
        #: The text and its encoder, from which changed copies of rows can be made.
        self.raw: RawText | None = RawText(files, copy.copy(encoder))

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
    def files(self) -> list[Path]:
        return [Path(file) for file in self._origin.files]

    @property
    def prefix(self) -> str | None:
        """The prefix of a ``.bin``/``.idx`` pair with exactly these rows, if any."""
        rows = self.inner
        if isinstance(rows, _CachedTokens) and not rows.varies_by_epoch:
            return rows.variants[0].prefix
        return None


class _CachedTokens(DatasetView):
    """Token files in the cache. Epochs take turns through the sampled variants."""

    def __init__(self, prefixes: list[list[str]], origin: Origin) -> None:
        self.variants, varies = list(map(open_tokens, prefixes)), len(prefixes) > 1
        self.own_traits = Traits(samples_vary=varies, lengths_vary=varies)
        self._origin = origin

    def __len__(self) -> int:
        return len(self.variants[0])

    def token_file(self, epoch: int) -> IndexedFile | JoinedFiles:  # type: ignore[override]
        return self.variants[(epoch - 1) % len(self.variants)]

    def fetch(self, indices: np.ndarray, epoch: int) -> Rows:
        return Rows.of(self.token_file(epoch).read(indices))

    def lengths(self, indices: np.ndarray, epoch: int) -> Lengths:
        return {BARE: self.token_file(epoch).lengths(indices)}

    def max_lengths(self, indices: np.ndarray) -> Lengths:
        longest = self.variants[0].lengths(indices)
        for file in self.variants[1:]:
            longest = np.maximum(longest, file.lengths(indices))
        return {BARE: longest}

    def locate(self, index: int, epoch: int) -> str:
        return self._origin(index)

    def checksum(self, epoch: int) -> str:
        return ":".join([str(len(self)), *(f"{f.checksum:x}" for f in self.variants)])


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
