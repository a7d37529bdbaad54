"""The files of labels beside a manifest, read into the token cache like any text.

fairseq reads them line by line as it trains. Its HuBERT reader counts bytes and then
reads characters, so a line with an accent runs into the next, and CRLF shifts them all.
"""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np
from fairseq.data import Dictionary

from fairseq_ext.core.lengths import BARE
from fairseq_ext.corpus.sources.raw_text import RawText
from fairseq_ext.corpus.sources.text import TextDataset, Texts
from fairseq_ext.formats.clips import Clips
from fairseq_ext.formats.texts import FileText

#: In seconds, as in fairseq's ``verify_label_lengths``.
_TOLERANCE = 0.1


def read_labels(path: Path, dictionary: Dictionary, clips: Clips) -> TextDataset:
    """Return the ids of each clip's line. Blank lines may follow the last."""
    lines = TextDataset(Texts([FileText(path)]), dictionary, eos=False)
    beyond = np.arange(len(clips), len(lines))
    if len(lines) < len(clips) or lines.lengths(beyond, 1)[BARE].any():
        raise ValueError(
            f"{path} has {len(lines):,} lines, but {clips.origin.files[0]} lists "
            f"{len(clips):,} clips. Each clip needs one line, in the same order"
        )
    return lines


def check_rate(labels: TextDataset, clips: Clips, label_rate: float) -> None:
    """Raise if some lines' labels last longer or shorter than their clips."""
    audio = clips.stretches["frames"] / clips.stretches["rate"]
    labelled = labels.lengths(np.arange(len(clips)), 1)[BARE] / label_rate
    off = np.flatnonzero(np.abs(audio - labelled) > _TOLERANCE)
    if len(off):
        first = off[0]
        raise ValueError(
            f"{labels.files[0]}: {len(off):,} of {len(clips):,} lines do not last as "
            f"long as their clips in {clips.origin.files[0]}. {labels.origin(first)} "
            f"has {labelled[first]:.2f} s of labels for {audio[first]:.2f} s of audio. "
            f"Check label_rate ({label_rate:g}), and that these are the clips' labels"
        )


def _missing_symbols(raw: RawText, dictionary: Dictionary) -> list[str]:
    """Return symbols that the dictionary lacks, from the first block with any."""
    for block in (block for text in raw.texts.parts for block in text.blocks()):
        found = Counter(raw.encoder.tokens(block).flatten().to_pylist())
        symbols = (symbol for symbol, _ in found.most_common() if symbol)
        if missing := [symbol for symbol in symbols if symbol not in dictionary]:
            return missing
    return []


def cause_of_unknowns(raw: RawText, words: Dictionary) -> str:
    """Explain why many of some labels are ``<unk>``, and how to mend that."""
    missing, path = _missing_symbols(raw, words), raw.texts.parts[0].file
    if not missing:
        return f"{path} has the text <unk> itself"
    cause = "Add them to the dictionary; `fairseq-ext vocab` makes one for all corpora"
    if 2 * sum(symbol.swapcase() in words for symbol in missing) > len(missing):
        cause = "The dictionary has them in the other case, so convert the file"
        if raw.texts.origin is not None:  # It is a table.
            case = "upper_case" if missing[0].islower() else "lower_case"
            cause = f"The dictionary has the other case. Add `preprocess: [{case}]`"
    elif len(missing[0]) > 1 and "|" in words:
        cause = "The dictionary has letters, so spell words out, as in `H I | A L L |`"
    shown = " ".join(symbol[:20] for symbol in missing[:12])
    more = " ..." if missing[12:] else ""
    return f"{path} has symbols that the dictionary lacks: {shown}{more}. {cause}"
