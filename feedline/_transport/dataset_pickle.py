"""Pickles a dataset for workers that are fresh interpreters.

Large arrays go into one slot, which every worker maps copy-on-write, as a fork would have.
"""

from __future__ import annotations

import functools
import gc
import io
import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from feedline._batches.tensors import is_plain_tensor
from feedline._system.attributes import reachable
from feedline._system.errors import Unsendable, summary
from feedline._transport import classes
from feedline._transport.arena import SLOT_SPAN, Arena, Slot
from feedline._transport.overlaps import blocks_in, view_of
from feedline._transport.regions import aligned, map_private, write_at
from feedline._transport.wire import reduce_tensor

_SHARED_FROM = 1 << 16

# The pickle, the number of the slot that holds its large buffers, and their places in that slot.
DatasetPickle = tuple[bytes, int, list[slice]]


def load_from_arena(pickled: DatasetPickle, arena_fd: Any) -> Any:
    (data, slot, spans), buffers = pickled, []
    if spans:
        contents = map_private(io.FileIO(arena_fd, closefd=False), slot * SLOT_SPAN, spans[-1].stop)
        buffers = [contents[span].data for span in spans]
    return loads(data, buffers)


def loads(data: bytes, buffers: Sequence[Any]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    try:
        value = unpickler.load()
        classes.trainer_ids.update(unpickler.load())
    except Exception as error:
        raise Unsendable(f"A worker could not rebuild the dataset: {summary(error)}") from error
    return value


def dumps(
    value: Any, parts: dict[str, Any], share: bool, same_host: bool = False
) -> tuple[bytes, list[memoryview]]:
    """The pickle, and with `share` the large buffers left out. Errors name one of `parts`."""
    file, large = io.BytesIO(), []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if not share or buffer.raw().nbytes < _SHARED_FROM:
            return True
        large.append(buffer.raw())
        return False

    pickler = _Pickler(file, is_in_band, same_host)
    for block in blocks_in(part for _, part in reachable(list(parts.values()))):
        if len(block.views) > 1:
            memory = block.memory()
            pickler.views |= {key: (memory, *layout) for key, layout in block.layouts().items()}
    try:
        pickler.dump(value)
        pickler.dump([(cls, id(cls)) for cls in pickler.classes])
    except Exception as error:
        raise Unsendable(
            f"Cannot send {_unpicklable_part(parts)} to a worker that is a fresh interpreter: "
            f"{summary(error)}. Create it on first use, or leave it out in __getstate__."
        ) from error
    return file.getvalue(), large


def dump_to_arena(
    value: Any, parts: dict[str, Any], arena: Arena | None
) -> tuple[DatasetPickle, Slot | None]:
    """Pickle `value`, with its large buffers in a slot that the caller frees."""
    data, large = dumps(value, parts, share=arena is not None, same_host=True)
    if arena is None or not large:
        return (data, 0, []), None

    slot, spans, offset = arena.acquire_largest(), [], 0
    for buffer in large:
        spans.append(slice(offset, offset + buffer.nbytes))
        write_at(arena.file.fileno(), buffer, slot.number * SLOT_SPAN + offset)
        offset = aligned(offset + buffer.nbytes)
    slot.used = spans[-1].stop
    return (data, slot.number, spans), slot


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, buffer_callback: Any, same_host: bool = False) -> None:
        super().__init__(file, 5, buffer_callback)
        self.classes: list[type] = []
        self.views: dict[int, tuple[Any, ...]] = {}  # for `view_of`, by the id of an array
        self._same_host = same_host

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.views:
            return view_of, self.views[id(value)]
        if isinstance(value, np.memmap):
            return _reduce_memmap(value)
        if reduced := reduce_file(value):
            return reduced
        if self._same_host and is_plain_tensor(value) and value.is_shared() and value.numel():
            return _reduce_shared_tensor(value)
        if (reduced := reduce_tensor(value)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced


def _reduce_memmap(array: np.memmap[Any, Any]) -> Any:
    """Send the file's name, since the file may be far larger than memory."""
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


def _reduce_shared_tensor(tensor: Any) -> Any:
    """torch's own pickle of a shared tensor can be opened only once, and workers come and go."""
    storage = tensor.untyped_storage()
    layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
    if storage.filename and os.path.isfile(storage.filename):  # It came from `torch.from_file`.
        handle: Any = storage.filename, storage.nbytes()
    elif sys.modules["torch"].multiprocessing.get_sharing_strategy() == "file_system":
        handle = storage._share_filename_cpu_()
    else:
        fd, size = storage._share_fd_cpu_()
        handle = f"/proc/{os.getpid()}/fd/{fd}", size, os.fstat(fd)
    return _open_shared_tensor, (handle, *layout)


def _open_shared_tensor(handle: Any, dtype: Any, *layout: Any) -> Any:
    import torch

    if isinstance(handle[0], bytes):
        storage = torch.UntypedStorage._new_shared_filename_cpu(*handle)
    elif handle[2:] and not os.path.samestat(handle[2], os.stat(handle[0])):
        raise OSError("the training process has freed a shared tensor that the dataset held")
    else:
        storage = torch.UntypedStorage.from_file(handle[0], True, handle[1])
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


def reduce_file(file: Any) -> Any:
    """A file that is open for reading is opened again, at the same offset. None if it can't be."""
    if type(file) not in (io.FileIO, io.BufferedReader, io.TextIOWrapper):
        return None
    try:
        if file.mode not in ("r", "rb", "rt") or isinstance(file.name, int):
            return None
        if not os.path.samestat(os.stat(file.name), os.fstat(file.fileno())):
            return None
        options = {}
        if type(file) is io.TextIOWrapper:
            options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
        return _open_at, (os.path.abspath(file.name), file.mode, options, file.tell())
    except (AttributeError, OSError, ValueError):  # It is closed, deleted or not on a disk.
        return None


def _open_at(path: str, mode: str, options: dict[str, Any], offset: int) -> Any:
    file = open(path, mode, **options)  # noqa: SIM115
    file.seek(offset)
    return file


def _newline(file: io.TextIOWrapper) -> str | None:
    """The `newline` that the file was opened with, for which Python has no attribute."""
    if not _newline_can_be_read():
        raise OSError("this version of Python hides the newline argument of an open file")
    return _read_newline(file)


@functools.cache
def _newline_can_be_read() -> bool:
    kinds = [None, "", "\n", "\r", "\r\n"]
    files = [io.TextIOWrapper(io.BytesIO(), "ascii", newline=kind) for kind in kinds]
    return list(map(_read_newline, files)) == kinds


def _read_newline(file: io.TextIOWrapper) -> str | None:
    """CPython's file refers to its encoding, its `newline` unless that is None, and so on."""
    parts = gc.get_referents(file)
    strings = [part for part in parts if type(part) is str]
    if not any(type(part) is io.IncrementalNewlineDecoder for part in parts):
        return strings[1]
    if strings[1:-1] == [""]:  # It may be the text decoded at the file's end, which a seek drops.
        file.seek(file.tell())
    return "" if "" in [part for part in gc.get_referents(file) if type(part) is str][:2] else None


def _unpicklable_part(parts: dict[str, Any]) -> str:
    """The path of the innermost object that doesn't pickle."""
    for name, part in parts.items():
        found = None
        for path, value in reachable(part, name):
            inside = found is None or path.startswith((f"{found}.", f"{found}["))
            if inside and not _pickles(value):
                found = path
            elif found is None:
                break
        if found is not None:
            return found
    return "the dataset"


def _pickles(value: Any) -> bool:
    try:
        _Pickler(io.BytesIO(), lambda buffer: False).dump(value)
    except Exception:
        return False
    return True
