"""Getting users' functions, and batches, from one process to another."""

from __future__ import annotations

import contextlib
import io
import pickle
import shutil
from contextvars import ContextVar
from typing import Any

import cloudpickle
import numpy as np
import torch

#: An int64 tensor with more items than this is sent in the narrowest dtype that fits.
_NARROWED_ITEMS = 512
#: A message with more bytes than this goes through shared memory, not the pipe.
_PIPED_BYTES = 1 << 18
#: Room in /dev/shm to leave for NCCL and others. Docker gives it 64 MiB in all.
_SPARED_BYTES = 1 << 25
#: Arrays are read where they lie in a block, so each starts at a multiple of this.
_ALIGNMENT = 16
_in_cloudpickle = ContextVar("in_cloudpickle", default=False)


class Portable:
    """Holds a value that may contain lambdas or closures, and still pickles."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        if _in_cloudpickle.get():
            # A closure may refer back to its dataset. Only a single pickler can
            # handle that cycle, so do not start a second one.
            return Portable, (None,), {"value": self.value}
        token = _in_cloudpickle.set(True)
        try:
            return _load_portable, (cloudpickle.dumps(self.value),)
        finally:
            _in_cloudpickle.reset(token)


def _load_portable(data: bytes) -> Portable:
    return Portable(pickle.loads(data))


def _tensor(data: bytes, sent: str, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, sent, data).astype(dtype))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        try:
            array = sent = value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, or with a gradient
            return NotImplemented
        if array.dtype == np.int64 and array.size > _NARROWED_ITEMS:
            # Token ids mostly fit in 16 bits. Viewed as unsigned, a negative number
            # is huge, so a tensor that has one keeps all 64.
            sent = array.astype(np.min_scalar_type(array.view(np.uint64).max()))
        return _tensor, (sent.tobytes(), sent.dtype.str, array.dtype.str, array.shape)


def to_bytes(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """Pickle, many times faster than usual where ``value`` holds small tensors.

    With ``buffers``, the memory of arrays is added to that list, and not to the result.
    """
    file, keep = io.BytesIO(), None if buffers is None else buffers.append
    try:
        _Pickler(file, protocol=5, buffer_callback=keep).dump(value)
    except (pickle.PicklingError, AttributeError):  # An instance of a local class.
        return bytes(cloudpickle.dumps(value))
    return file.getvalue()


def _unpacked(data: bytearray | torch.Tensor, spans: list[slice]) -> Any:
    block = memoryview(data if isinstance(data, bytearray) else data.numpy().data)
    pickled, *buffers = (block[span] for span in spans)
    return pickle.loads(pickled, buffers=buffers)


def _has_room(size: int) -> bool:
    try:
        return shutil.disk_usage("/dev/shm").free >= size + _SPARED_BYTES
    except OSError:  # There is no /dev/shm, as on macOS.
        return True


def _new_block(size: int, shared: bool) -> bytearray | torch.Tensor:
    # Python reads a long message from a pipe in quadratic time, so the pipe is only for
    # short ones, and for when shared memory is short.
    if shared and size > _PIPED_BYTES and _has_room(size):
        with contextlib.suppress(RuntimeError):  # Another worker took the room.
            # As torch's own collation does, since share_memory_ would make a copy.
            storage = torch.UntypedStorage._new_shared(size)
            return torch.empty(0, dtype=torch.uint8).set_(storage)
    return bytearray(size)


class Parcel:
    """Unpickles as its contents, which travel as one block of bytes.

    torch would otherwise give every tensor a shared-memory file of its own, which
    for batches of text costs more than making them.
    """

    def __init__(self, contents: Any, *, shared: bool = False) -> None:
        buffers: list[pickle.PickleBuffer] = []
        parts = [memoryview(to_bytes(contents, buffers)), *(b.raw() for b in buffers)]
        self._spans, size = [], 0
        for part in parts:
            self._spans.append(slice(size, size + len(part)))
            size += len(part) + -len(part) % _ALIGNMENT
        self._data = _new_block(size, shared)
        block = np.asarray(self._data)
        for part, span in zip(parts, self._spans, strict=True):
            block[span] = part

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _unpacked, (self._data, self._spans)
