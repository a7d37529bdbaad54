"""Features: which column of a table a field reads, and as which type."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

#: A column's name, or its position from 0.
ColumnName = str | int

_PYTHON_TYPES = {
    int: "int64",
    float: "float32",
    bool: "bool",
    str: "str",
    bytes: "bytes",
}
_METHODS = ("bilinear", "nearest", "bicubic", "lanczos", "box", "hamming")


@dataclass(init=False)
class Feature:
    """A column, and the type to give its cells.

    Args:
        column: Its name, or its position from 0. In JSON and Parquet, a name such as
            ``messages.0.content`` leads into objects and lists.
        dtype: ``int`` (int64), ``float`` (float32), ``bool``, ``str``, ``bytes``, or
            a NumPy or torch type of number. By default it is inferred. ``str`` gives
            text exactly as typed.
        shape: ``()`` for one value, ``(3,)`` for a list of three, ``(None,)`` for a
            list of any length, and so on for nested lists. By default, as the file
            has it. In CSV and TSV a list is ``[1, 2, 3]`` or ``1 2 3``.
        default: Stands in for a missing cell, which is otherwise an error.

    Example:
        >>> Feature("scores", float, shape=(None,)).dtype
        'float32'
    """

    column: ColumnName
    dtype: str | None
    shape: tuple[int | None, ...] | None
    default: object

    def __init__(
        self,
        column: ColumnName,
        dtype: object = None,
        shape: int | Sequence[int | None] | None = None,
        *,
        default: object = None,
    ) -> None:
        self.column, self.default = checked_column(column), default
        self.dtype = None if dtype is None else _type_name(dtype)
        self.shape = None if shape is None else _checked_shape(shape)


@dataclass
class ImageFeature:
    """A column of images, decoded to uint8 tensors of (height, width, channels).

    A cell holds an image file's bytes, or its path relative to the table, or a
    struct with ``bytes`` and ``path``. This needs Pillow.

    Args:
        column: Its name, or its position from 0.
        size: (height, width) to resize to, or one number for both.
        method: ``bilinear``, ``nearest``, ``bicubic``, ``lanczos``, ``box`` or
            ``hamming``.
        mode: ``RGB``, ``RGBA``, or ``L`` for one grey channel.
    """

    column: ColumnName
    size: Any = None
    method: str = "bilinear"
    mode: str = "RGB"

    def __post_init__(self) -> None:
        _pillow()
        self.column = checked_column(self.column)
        if self.size is not None:
            size = (self.size,) * 2 if isinstance(self.size, int) else tuple(self.size)
            if len(size) != 2 or not all(isinstance(n, int) and n > 0 for n in size):
                raise ValueError(f"size must be (height, width), not {self.size!r}")
            self.size = size
        if self.method not in _METHODS:
            raise ValueError(f"method must be one of {_METHODS}, not {self.method!r}")
        if self.mode not in ("RGB", "RGBA", "L"):
            raise ValueError(f"mode must be RGB, RGBA or L, not {self.mode!r}")

    def decode(self, cell: object, folder: Path) -> np.ndarray:
        """Return a cell's pixels. A relative path starts at ``folder``."""
        pillow = _pillow()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if not isinstance(cell, (bytes, str)):
            raise ValueError(f"{cell!r:.60} is neither an image's bytes nor its path")
        source = io.BytesIO(cell) if isinstance(cell, bytes) else folder / cell.strip()
        try:
            with pillow.open(source) as stored:
                image = stored.convert(self.mode)
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(
                f"the image cannot be read ({error}). Replace it"
            ) from None
        if self.size:
            image = image.resize(
                self.size[::-1], pillow.Resampling[self.method.upper()]
            )
        return np.atleast_3d(np.array(image))


Features = Mapping[str, Feature | ImageFeature]


def _pillow() -> ModuleType:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError(
            'images need Pillow. In the fairseq-ext folder: pip install ".[images]"'
        ) from None
    return Image


def checked_column(column: object) -> ColumnName:
    if isinstance(column, str) or (type(column) is int and column >= 0):
        return column
    raise ValueError(f"a column is a name or a position from 0, not {column!r}")


def _type_name(dtype: Any) -> str:
    for kind, name in _PYTHON_TYPES.items():
        if dtype is kind or (isinstance(dtype, str) and dtype == kind.__name__):
            return name
    try:
        is_torch = type(dtype).__module__ == "torch"
        number = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
        if number.kind in "iufb":
            return number.name
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"dtype must be int, float, bool, str, bytes or a type of number, not {dtype!r}"
    )


def _checked_shape(shape: int | Sequence[int | None]) -> tuple[int | None, ...]:
    sizes = [shape] if isinstance(shape, int) else shape
    if not all(n is None or (isinstance(n, int) and n >= -1) for n in sizes):
        raise ValueError(f"shape must be like (), (3,) or (None,), not {shape!r}")
    return tuple(None if n == -1 else n for n in sizes)
