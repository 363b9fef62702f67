"""The wire form of a dataset, for workers that are fresh interpreters.

Large arrays go into one slot, which every worker maps copy-on-write, as a fork would have.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from feedline._attributes import reachable
from feedline._errors import Unsendable, summary
from feedline._transport import classes
from feedline._transport.arena import SLOT_SPAN, Arena, Slot
from feedline._transport.regions import Lease, MappedRegion, aligned
from feedline._transport.wire import reduce_tensor

_SHARED_FROM = 1 << 16


class Shipment(NamedTuple):
    data: bytes
    slot: int
    spans: list[slice]  # of the shared buffers, in the slot

    def open(self, arena_fd: int) -> Any:
        buffers = []
        if self.spans:
            size = self.spans[-1].stop
            region = MappedRegion(arena_fd, self.slot * SLOT_SPAN, size, mmap.MAP_PRIVATE)
            contents = np.asarray(Lease(region, size))
            buffers = [contents[span].data for span in self.spans]
        return loads(self.data, buffers)


def loads(data: bytes, buffers: Sequence[Any]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    try:
        value = unpickler.load()
        classes.home_ids.update(unpickler.load())
    except Exception as error:
        raise Unsendable(f"A worker could not rebuild the dataset: {summary(error)}") from error
    return value


def dumps(value: Any, parts: dict[str, Any], share: bool) -> tuple[bytes, list[memoryview]]:
    """The pickle, and with `share` the large buffers left out of it. Blames one of `parts`."""
    file, large = io.BytesIO(), []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if not share or buffer.raw().nbytes < _SHARED_FROM:
            return True
        large.append(buffer.raw())
        return False

    pickler = _Pickler(file, is_in_band)
    try:
        pickler.dump(value)
        pickler.dump([(cls, id(cls)) for cls in pickler.classes])
    except Exception as error:
        raise Unsendable(
            f"Cannot send {_culprit(parts)} to a worker that is a fresh interpreter: "
            f"{summary(error)}. Create it on first use, or leave it out in __getstate__."
        ) from error
    return file.getvalue(), large


def ship(value: Any, parts: dict[str, Any], arena: Arena | None) -> tuple[Shipment, Slot | None]:
    """Pickle `value`, with its large buffers in a slot that the caller frees."""
    data, large = dumps(value, parts, share=arena is not None)
    if arena is None or not large:
        return Shipment(data, 0, []), None

    slot, spans, offset = arena.acquire(), [], 0
    for buffer in large:
        spans.append(slice(offset, offset + buffer.nbytes))
        _write(arena.file.fileno(), buffer, slot.number * SLOT_SPAN + offset)
        offset = aligned(offset + buffer.nbytes)
    return Shipment(data, slot.number, spans), slot


def _write(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, buffer_callback: Any) -> None:
        super().__init__(file, 5, buffer_callback)
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap):
            return _reduce_memmap(value)
        if isinstance(value, io.IOBase) and (reduced := reduce_file(value)):
            return reduced
        if (reduced := reduce_tensor(value)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced


def _reduce_memmap(array: np.memmap[Any, Any]) -> Any:
    """By file name: the file may be far larger than memory."""
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if array.mode == "c" or not (array.filename and os.path.exists(array.filename)):
        return np.asarray, (np.asarray(array),)
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    mode = "r" if array.mode == "r" else "r+"
    layout = array.shape, array.dtype, offset, array.strides
    return _open_memmap, (os.fspath(array.filename), mode, *layout)


def _open_memmap(path: str, mode: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode=mode), offset, strides)


def reduce_file(file: Any) -> Any:
    """A file that is open for reading is opened again, at the same offset."""
    if type(file) not in (io.FileIO, io.BufferedReader, io.TextIOWrapper) or file.closed:
        return None
    if getattr(file, "mode", "") not in ("r", "rb", "rt") or isinstance(file.name, int):
        return None
    text = (file.encoding, file.errors) if type(file) is io.TextIOWrapper else (None, None)
    return _open_at, (os.path.abspath(file.name), file.mode, *text, file.tell())


def _open_at(path: str, mode: str, encoding: str | None, errors: str | None, offset: int) -> Any:
    file = open(path, mode, encoding=encoding, errors=errors)  # noqa: SIM115
    file.seek(offset)
    return file


def _culprit(parts: dict[str, Any]) -> str:
    """The path of the innermost object that doesn't pickle."""
    for name, part in parts.items():
        culprit = None
        for path, value in reachable(part, name):
            inside = culprit is None or path.startswith((f"{culprit}.", f"{culprit}["))
            if inside and not _pickles(value):
                culprit = path
            elif culprit is None:
                break
        if culprit is not None:
            return culprit
    return "the dataset"


def _pickles(value: Any) -> bool:
    try:
        _Pickler(io.BytesIO(), lambda buffer: False).dump(value)
    except Exception:
        return False
    return True
