"""A list that workers can read without each ending up with a copy."""

from __future__ import annotations

import io
import pickle
from array import array
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from feedline.datasets._gather import position
from feedline.datasets._traits import PLAIN, Builtin, Traits

_TEXT, _BYTES, _OBJECT = range(3)


class SharedList(Builtin, Sequence[Any]):
    """A read-only list of which all worker processes share one copy.

    Use it in your dataset for a long list of file names or annotations. Each forked worker
    gradually copies an ordinary list, because reading a Python object writes to its reference
    count. A `SharedList` packs its items into two flat arrays, and builds a new object each time
    that you read one. An item takes its encoded size plus 9 bytes.

    Args:
        items: Strings, bytes, or any other objects that can be pickled.

    Examples:
        >>> names = SharedList(f"clip-{number}.wav" for number in range(10_000))
        >>> names[-1]
        'clip-9999.wav'
    """

    def __init__(self, items: Iterable[Any] = ()) -> None:
        data, ends, packer = bytearray(), array("q", [0]), _Packer()
        for number, item in enumerate(items):
            if type(item) is str:
                data.append(_TEXT)
                data += item.encode("utf-8", "surrogatepass")  # as file names may have
            elif type(item) is bytes:
                data.append(_BYTES)
                data += item
            else:
                data.append(_OBJECT)
                data += packer.pack(number, item)
            ends.append(len(data))
        self._data = np.frombuffer(data, np.uint8)
        self._ends = np.frombuffer(ends, np.int64)
        self._code = list(packer.code)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = position(index, len(self._ends) - 1)
        record = self._data.data[self._ends.item(at) : self._ends.item(at + 1)]
        if record[0] == _TEXT:
            return str(record[1:], "utf-8", "surrogatepass")
        if record[0] == _BYTES:
            return bytes(record[1:])
        return _Unpacker(record[1:], self._code).load() if self._code else pickle.loads(record[1:])

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items>"

    def _traits(self) -> Traits:
        return PLAIN


class _Packer(pickle.Pickler):
    """Keeps classes and functions aside, so that those of a notebook reach spawned workers too."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, pickle.HIGHEST_PROTOCOL)
        self.code: dict[Any, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, (type, FunctionType)):
            return self.code.setdefault(value, len(self.code))
        return None

    def pack(self, number: int, item: Any) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self.memo = {}  # clear_memo() would keep, and each time sweep, the largest table so far
        try:
            self.dump(item)
        except Exception as error:
            raise TypeError(f"item {number} of a SharedList can't be pickled: {error}") from error
        return self._buffer.getvalue()


class _Unpacker(pickle.Unpickler):
    def __init__(self, record: memoryview, code: list[Any]) -> None:
        super().__init__(io.BytesIO(record))
        self._code = code

    def persistent_load(self, number: int) -> Any:
        return self._code[number]
