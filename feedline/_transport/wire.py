"""How a worker packs a batch, and how the training process unpacks it.

The arrays' bytes go into the task's buffer, which is usually a slot. The message holds only a table
of those arrays, and the form in which to put them together again.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from feedline._batches.tensors import as_array, framework_of, from_array, is_plain_tensor
from feedline._transport.classes import reduce_class
from feedline._transport.regions import Array, Bytes, aligned_copy

Entry = tuple[tuple[int, ...], Any, int]  # shape, dtype, offset
# A pickle, a long pickle's place in the buffer, a dict's keys, or one of the constants below.
Form = bytes | slice | tuple[str, ...] | int
Packed = tuple[Form, list[Entry]]

# Most batches are an array, or a tuple, list or dict of arrays, and need no pickle.
_ARRAY, _TUPLE, _LIST = range(3)

_LONGEST_PICKLE_IN_A_MESSAGE = (
    1024  # A worker that fills its socket has to wait for the training process.
)
_LARGE_ARRAY, _SMALL_ARRAY = 1 << 20, 1 << 12
_nbytes = operator.attrgetter("nbytes")

# Protocol 5 lets the reader supply any object for an out-of-band buffer. We supply the array.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())


class Packer(pickle.Pickler):
    """`place` puts an array's bytes in the task's buffer, and returns their offset."""

    def __init__(self, place: Callable[[Array], int]) -> None:
        self._place = place
        self._file = io.BytesIO()
        self._table: list[Entry] = []
        super().__init__(self._file, 5, buffer_callback=lambda buffer: buffer is not _PLACEHOLDER)

    def pack(self, batch: Any) -> Packed:
        if flat := _flat_form(batch):
            return flat[0], [self._entry(array) for array in flat[1]]
        try:
            self.dump(batch)
            data = self._file.getvalue()
            if len(data) <= _LONGEST_PICKLE_IN_A_MESSAGE:
                return data, self._table
            offset = self._place(np.frombuffer(data, np.uint8))
            return slice(offset, offset + len(data)), self._table
        finally:
            self._table = []
            self._file.seek(0)
            self._file.truncate()
            self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_array(value)
        if value is _supplied:
            return NotImplemented
        if isinstance(value, type):
            return reduce_class(value)
        if kind is memoryview:
            return bytes, (value.tobytes(),)
        return reduce_tensor(value)

    def _reduce_array(self, array: Array) -> Any:
        dtype = array.dtype
        if dtype.hasobject or not dtype.itemsize:
            return NotImplemented
        if not array.flags.c_contiguous:
            axes = np.argsort(array.strides)[::-1]
            if (dense := array.transpose(axes)).flags.c_contiguous:  # as with channels-last
                return np.transpose, (dense, np.argsort(axes).tolist())
        self._table.append(self._entry(array))
        return _supplied, (_PLACEHOLDER,)

    def _entry(self, array: Array) -> Entry:
        dtype = array.dtype
        return array.shape, dtype.char if dtype.isbuiltin == 1 else dtype, self._place(array)


class EncodedBatches:
    """Unpacks the batches of one task in the training process.

    `fetch` is called for the first batch. It returns the task's buffer, and whether batches must be
    copies of it rather than views. Batches from the training process need no `fetch`.
    """

    def __init__(self, fetch: Callable[[], tuple[Bytes, bool]] | None = None) -> None:
        self._fetch = fetch
        self._fetched: tuple[Bytes, bool] | None = None

    def open(self, packed: Any) -> Any:
        if self._fetch is not None:
            self._fetched, self._fetch = self._fetch(), None
        return packed if self._fetched is None else _unpack(packed, *self._fetched)


def _flat_form(batch: Any) -> tuple[Form, Collection[Array]] | None:
    kind = type(batch)
    form: Form
    if kind is tuple or kind is list:
        form, arrays = _TUPLE if kind is tuple else _LIST, batch
    elif kind is dict and all(type(key) is str for key in batch):
        form, arrays = tuple(batch), batch.values()
    else:
        form, arrays = _ARRAY, (batch,)
    for array in arrays:
        if type(array) is not np.ndarray or array.dtype.kind not in "biufc":
            return None
        if not array.flags.c_contiguous:
            return None
    return form, arrays


def reduce_tensor(value: Any) -> Any:
    """Send a plain CPU tensor as an array. Any other pickles itself."""
    framework = framework_of(value)
    if framework is None or (framework == "torch" and (not is_plain_tensor(value) or vars(value))):
        return NotImplemented
    try:
        return from_array, (as_array(value), framework)
    except TypeError:  # A dtype with no counterpart in NumPy.
        return NotImplemented


def _unpack(packed: Packed, contents: Bytes, copy: bool) -> Any:
    form, table = packed
    arrays = [np.ndarray(shape, dtype, contents, offset) for shape, dtype, offset in table]
    # Small arrays beside a large one are copied, so that keeping labels doesn't keep the images.
    has_large = len(contents) > _LARGE_ARRAY and max(map(_nbytes, arrays), default=0) > _LARGE_ARRAY
    if copy or has_large:
        arrays = [aligned_copy(a) if copy or a.nbytes <= _SMALL_ARRAY else a for a in arrays]
    if isinstance(form, int):
        return tuple(arrays) if form == _TUPLE else arrays if form == _LIST else arrays[0]
    if isinstance(form, tuple):
        return dict(zip(form, arrays, strict=True))
    return pickle.loads(form if isinstance(form, bytes) else contents[form].data, buffers=arrays)


def _supplied(array: Array) -> Array:
    return array
