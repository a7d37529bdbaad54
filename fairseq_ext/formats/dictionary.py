"""fairseq's ``dict.txt``."""

from __future__ import annotations

from collections.abc import Iterable

from fairseq.data import Dictionary

from fairseq_ext.core.errors import printable_errors
from fairseq_ext.core.files import PathLike
from fairseq_ext.formats.lines import read_lines

_OVERWRITE = " #fairseq:overwrite"


@printable_errors()
def load_dictionary(path: PathLike) -> Dictionary:
    """Do as ``Dictionary.load`` does, but with errors that name the line.

    A byte-order mark, CRLF, spaces around a symbol and blank lines at the end make
    no difference.
    """
    lines = [line.rstrip() for line in read_lines(path)]
    while lines and not lines[-1]:
        lines.pop()
    dictionary = Dictionary()
    symbols, counts, indices = dictionary.symbols, dictionary.count, dictionary.indices
    for number, line in enumerate(lines, 1):
        entry = line.removesuffix(_OVERWRITE)
        try:
            symbol, count = entry.rsplit(" ", 1)
            counts.append(int(count))
        except ValueError:
            found = repr(line[:80]) if line else "a blank line"
            raise ValueError(
                f"{path}, line {number}: expected a symbol, a space and a count, such "
                f"as 'the 120', but found {found}. Correct or remove the line"
            ) from None
        # A dictionary of characters may hold the space itself.
        symbol = symbol.strip(" \t") or symbol
        if symbol in indices and entry == line:
            raise _repeat_error(
                path, symbol, indices[symbol] - dictionary.nspecial, number
            )
        indices[symbol] = len(symbols)
        symbols.append(symbol)
    return dictionary


def dictionary_of(symbols: Iterable[str]) -> Dictionary:
    """Return the special symbols, and then an id for each of these, even a repeat."""
    dictionary = Dictionary()
    for symbol in symbols:
        dictionary.add_symbol(symbol, overwrite=True)
    return dictionary


def dictionary_file(dictionary: Dictionary) -> bytes:
    """Return the content of a dictionary's file."""
    seen, lines = set(), []
    for symbol, count in zip(dictionary.symbols, dictionary.count, strict=True):
        if "\n" in symbol or "\r" in symbol:
            raise ValueError(
                f"the token {symbol!r} has a line break, which no dictionary can hold"
            )
        # fairseq refuses a repeated symbol unless its line has this flag.
        lines.append(f"{symbol} {count}{_OVERWRITE if symbol in seen else ''}\n")
        seen.add(symbol)
    return "".join(lines[dictionary.nspecial :]).encode()


def _repeat_error(path: PathLike, symbol: str, earlier: int, line: int) -> ValueError:
    if earlier < 0:
        fault = f"line {line}: {symbol!r} is a symbol that fairseq adds by itself"
    else:
        fault = f"lines {earlier + 1} and {line}: {symbol!r} appears twice"
    return ValueError(
        f"{path}, {fault}. Remove line {line}, or end it with '{_OVERWRITE}' to keep "
        "the ids of the symbols after it"
    )
