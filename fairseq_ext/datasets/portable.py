"""Getting users' functions, and batches, from one process to another."""

from __future__ import annotations

import io
import pickle
from contextvars import ContextVar
from typing import Any

import cloudpickle
import numpy as np
import torch

_in_cloudpickle = ContextVar("in_cloudpickle", default=False)


class Portable:
    """Holds a value that may contain lambdas or closures, and still pickles."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        if _in_cloudpickle.get():
            # A closure may lead back to its dataset; one pickler can follow that.
            return Portable, (None,), {"value": self.value}
        token = _in_cloudpickle.set(True)
        try:
            return _load_portable, (cloudpickle.dumps(self.value),)
        finally:
            _in_cloudpickle.reset(token)


def _load_portable(data: bytes) -> Portable:
    return Portable(pickle.loads(data))


def _tensor(data: bytearray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            try:
                array = value.numpy()
            except (TypeError, RuntimeError):  # bfloat16, sparse, or with a gradient
                return NotImplemented
            return _tensor, (bytearray(array.data), array.dtype.str, array.shape)
        return NotImplemented


def to_bytes(value: Any) -> bytes:
    """Pickle, many times faster than usual where ``value`` holds small tensors."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, protocol=5).dump(value)
    except (pickle.PicklingError, AttributeError):  # An instance of a local class.
        return bytes(cloudpickle.dumps(value))
    return buffer.getvalue()


class Parcel:
    """Unpickles as its contents, which travel as one string of bytes.

    torch would otherwise give every tensor a shared-memory file of its own, which
    for batches of text costs more than making them.
    """

    def __init__(self, contents: Any) -> None:
        self._data = to_bytes(contents)

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return pickle.loads, (self._data,)
