"""Counts and tables, as the log and the commands print them."""

from collections.abc import Sequence

from fairseq_ext.core.errors import printable


def plural(count: int, noun: str) -> str:
    """Return "1 row", "2,000 rows" or "3 batches"."""
    ending = "" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{ending}"


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Return a plain table. Columns are right-aligned, except those in ``left``."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column in left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
