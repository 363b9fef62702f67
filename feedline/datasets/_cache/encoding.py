"""Turns a sample into bytes, and back into an equal sample of the same types, without pickle.

A record holds the sample's arrays and bytes, then JSON, then the JSON's length as a little-endian
uint64. Lists, strings, numbers, booleans and None are themselves in the JSON. Any other value is an
object with one key, which names its kind. Data is referred to by its start and stop in the record.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from feedline._batches.tensors import (
    as_array,
    extended_name,
    framework_of,
    from_array,
    is_plain_tensor,
    on_accelerator,
)
from feedline._system.attributes import attributes, set_attribute
from feedline._system.errors import summary

_ALIGNMENT = 16
_LENGTH_BYTES = 8
_IN_JSON = frozenset({str, int, float, bool, type(None)})
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}

Classes = weakref.WeakValueDictionary[str, type]


class Unsupported(Exception):
    """The sample can't be given back exactly as it is. The message says what it holds."""


class Codec:
    """Remembers the dataclasses and namedtuples that it has encoded, as some can't be imported."""

    def __init__(self) -> None:
        self._classes: Classes = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec, ()

    def encode(self, sample: Any) -> bytes:
        """Raises `Unsupported`."""
        encoder = _Encoder(self._classes)
        try:
            text = json.dumps(encoder.encode(sample), ensure_ascii=False, separators=(",", ":"))
        except (ValueError, TypeError, RuntimeError) as error:  # A list may hold itself, say.
            raise Unsupported(f"a value that can't be written ({summary(error)})") from None
        data = text.encode("utf-8", "surrogatepass")
        return b"".join([*encoder.parts, data, len(data).to_bytes(_LENGTH_BYTES, "little")])

    def decode(self, record: NDArray[np.uint8]) -> Any:
        """The sample's arrays are views of `record`. Raises `Unsupported` for an unknown class."""
        view = record.data
        length = int.from_bytes(view[-_LENGTH_BYTES:], "little")
        text = str(view[-_LENGTH_BYTES - length : -_LENGTH_BYTES], "utf-8", "surrogatepass")
        return json.loads(text, object_hook=functools.partial(self._decode_object, record))

    def _decode_object(self, record: NDArray[np.uint8], tagged: dict[str, Any]) -> Any:
        ((kind, value),) = tagged.items()
        match kind:
            case "tuple":
                return tuple(value)
            case "data":
                return record[value[0] : value[1]]
            case "array":
                return value[0].view(_dtype(value[1])).reshape(value[2])
            case "dict" | "OrderedDict":
                return _MAPPINGS[kind](zip(*value, strict=True))
            case "scalar":
                return value[()]
            case "memmap":
                return value.view(np.memmap)
            case "torch" | "paddle":
                return _decode_tensor(kind, *value)
            case "bytes":
                return value.tobytes()
            case "bytearray":
                return bytearray(value)
            case "memoryview":
                return memoryview(value.tobytes())
            case "complex":
                return complex(*value)
            case "image":
                return _decode_image(*value)
            case "instance":
                return self._decode_instance(*value)
        raise ValueError(f"there is no kind of value called {kind!r}")

    def _decode_instance(self, name: str, is_global: bool, fields: dict[str, Any]) -> Any:
        kind: Any = self._classes.get(name) or (_imported(name) if is_global else None)
        if _is_namedtuple(kind) and kind._fields == tuple(fields):
            return tuple.__new__(kind, fields.values())
        if not _is_plain_dataclass(kind):
            raise Unsupported(f"a {name}")
        instance = object.__new__(kind)
        for field, value in fields.items():
            set_attribute(instance, field, value)
        return instance


class _Encoder:
    """Collects the data of one sample in `parts`."""

    def __init__(self, classes: Classes) -> None:
        self.parts: list[Any] = []
        self._classes, self._size = classes, 0

    def encode(self, value: Any) -> Any:
        # Types must match exactly, since a subclass would come back as its base.
        kind = type(value)
        if kind in _IN_JSON:
            return value
        if kind is list:
            return self._each(value)
        if kind is tuple:
            return {"tuple": self._each(value)}
        if kind is np.ndarray:
            return self._array(value)
        if kind is dict or (kind is OrderedDict and not vars(value)):
            return {kind.__name__: [self._each(value), self._each(value.values())]}
        if kind is bytes or kind is bytearray or (kind is memoryview and _is_like_bytes(value)):
            return {kind.__name__: self._data(value)}
        if issubclass(kind, np.generic) and _survives_an_array(value):
            return {"scalar": self._array(np.asarray(value))}
        if kind is np.memmap:
            return {"memmap": self._array(np.asarray(value))}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if (is_plain_tensor(value) and not vars(value)) or _is_plain_paddle_tensor(value):
            return self._tensor(value)
        if kind is getattr(sys.modules.get("PIL.Image"), "Image", None):
            return self._image(value)
        if _is_namedtuple(kind) and not attributes(value):
            return self._instance(kind, dict(zip(kind._fields, value, strict=True)))
        if _is_plain_dataclass(kind):
            return self._instance(kind, attributes(value))
        raise Unsupported(f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _IN_JSON else self.encode(value) for value in values]

    def _data(self, data: Any) -> Any:
        start = self._size + -self._size % _ALIGNMENT
        self.parts += [bytes(start - self._size), data]
        self._size = start + len(data)
        return {"data": [start, self._size]}

    def _array(self, array: NDArray[Any]) -> Any:
        description = None if array.dtype.metadata else _description(array.dtype)
        if description is None:
            raise Unsupported(f"an array of dtype {array.dtype}")
        data = self._data(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return {"array": [data, self.encode(description), list(array.shape)]}

    def _tensor(self, tensor: Any) -> Any:
        array = as_array(tensor)
        if name := extended_name(array.dtype):  # NumPy may have no such type in the reader.
            array = array.view(f"i{array.itemsize}")
        return {framework_of(tensor): [self._array(array), name]}

    def _image(self, image: Any) -> Any:
        palette = image.palette and [image.getpalette(image.palette.mode), image.palette.mode]
        return {"image": self._each([image.mode, image.size, image.tobytes(), palette, image.info])}

    def _instance(self, kind: type, fields: dict[str, Any]) -> Any:
        # `multiprocessing` renames the main module in the processes that it spawns.
        name = f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"
        if self._classes.setdefault(name, kind) is not kind:
            raise Unsupported(f"one of several classes that are all called {kind.__qualname__}")
        return {"instance": [name, _imported(name) is kind, self.encode(fields)]}


@functools.lru_cache(maxsize=256)
def _description(dtype: np.dtype[Any]) -> Any:
    """What `_dtype` makes the same dtype of, or None if there is nothing."""
    if dtype.hasobject or not dtype.itemsize:
        return None
    if dtype.type.__module__.startswith("ml_dtypes"):
        return [dtype.name] if extended_name(dtype) else None
    description = dtype_to_descr(dtype)
    return description if _dtype(description) == dtype else None


def _dtype(description: Any) -> np.dtype[Any]:
    if type(description) is list and type(description[0]) is str:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, description[0]))  # type: ignore[no-any-return]
    return descr_to_dtype(description)


def _decode_tensor(framework: str, array: NDArray[Any], extended: str | None) -> Any:
    tensor = from_array(array, framework)
    return tensor.view(getattr(sys.modules[framework], extended)) if extended else tensor


def _decode_image(mode: str, size: Any, pixels: bytes, palette: Any, info: Any) -> Any:
    import PIL.Image

    image = PIL.Image.frombytes(mode, size, pixels)
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image


def _imported(name: str) -> Any:
    """Look for a class in the modules that are loaded. A name in a file never causes an import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found


def _is_like_bytes(view: memoryview) -> bool:
    return view.readonly and view.contiguous and (view.format, view.ndim) == ("B", 1)


def _survives_an_array(scalar: Any) -> bool:
    """An array drops the zeros at the end of a string, and makes an int64 of a longlong."""
    array = np.asarray(scalar)
    if array.dtype.kind in "SU" and len(array[()]) != len(scalar):
        return False
    description = _description(array.dtype)
    return description is not None and _dtype(description).type is type(scalar)


def _is_plain_paddle_tensor(value: Any) -> bool:
    is_tensor = type(value) is getattr(sys.modules.get("paddle"), "Tensor", None)
    return is_tensor and value.stop_gradient and value.is_dense() and not on_accelerator(value)


def _is_namedtuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_make")


def _is_plain_dataclass(kind: Any) -> bool:
    """Whether its instances are nothing but their attributes, and dropping one runs no code."""
    is_dataclass = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    return is_dataclass and kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
