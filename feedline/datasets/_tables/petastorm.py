"""Reads the schema that Petastorm stores as a pickle, without unpickling it.

The pickle's instructions are only parsed, into lists, dicts and `_Call`s that record what it would
have called. Nothing that it names is imported, and nothing is called.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.datasets._tables.codecs import DECODERS, Codec

KEY = b"dataset-toolkit.unischema.v1"

_CODECS = {
    "NdarrayCodec": "ndarray",
    "CompressedNdarrayCodec": "compressed_ndarray",
    "CompressedImageCodec": "image",
    "ScalarCodec": None,
}
_NUMBERS = {"bool", "bool_", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_SPARK = "Binary Boolean Byte Date Decimal Double Float Integer Long Short String Timestamp"
_PLUMBING = {"copy_reg": {"_reconstructor", "__newobj__"}, "__builtin__": {"object", "tuple"}}
_KNOWN = {
    **_PLUMBING,
    "copyreg": _PLUMBING["copy_reg"],
    "builtins": _PLUMBING["__builtin__"],
    "collections": {"OrderedDict"},
    "decimal": {"Decimal"},
    "numpy": _NUMBERS | {"string_", "bytes_", "unicode_", "str_", "object_", "datetime64"},
    "petastorm.codecs": set(_CODECS),
    "petastorm.unischema": {"Unischema", "UnischemaField"},
    "pyspark.serializers": {"_restore"},
    "pyspark.sql.types": {f"{name}Type" for name in _SPARK.split()},
}


class Unischema(NamedTuple):
    codecs: dict[str, Codec]
    scalars: dict[str, Any]  # Arrow types. Spark has fewer, so a uint8 is stored as an int16.


def parse(pickled: bytes, file: str) -> Unischema:
    schema = Unischema({}, {})
    try:
        for field in _Parser().parse(pickled).state["_fields"].values():
            name, dtype, shape, codec = _arguments(field)[:4]
            number = dtype.name.rstrip("_") if dtype.name in _NUMBERS else None
            if decoder := codec and _CODECS[_class_of(codec)]:
                schema.codecs[name] = Codec(DECODERS[decoder], number, tuple(shape))
            elif not shape and number and not number.startswith("complex"):
                schema.scalars[name] = pa.from_numpy_dtype(np.dtype(number))
            elif not shape and dtype.name in ("unicode_", "str_"):
                schema.scalars[name] = pa.string()
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"Can't read the Petastorm schema in {file}: {error}") from None
    return schema


@dataclass(eq=False)
class _Name:
    name: str


@dataclass(eq=False)
class _Call:
    function: _Name
    arguments: tuple[Any, ...]
    state: Any = None


def _class_of(call: _Call) -> str:
    indirect = call.function.name in ("_reconstructor", "__newobj__")
    return str((call.arguments[0] if indirect else call.function).name)


def _arguments(field: _Call) -> Any:
    """A namedtuple's values, whichever way it was pickled."""
    if field.function.name in ("_reconstructor", "_restore"):
        return field.arguments[2]
    return field.arguments[1:] if field.function.name == "__newobj__" else field.arguments


class _Parser:
    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def parse(self, pickled: bytes) -> Any:
        for opcode, argument, _ in pickletools.genops(pickled):
            self._step(opcode.name, argument)
        return self._stack.pop()

    def _step(self, op: str, argument: Any) -> None:
        stack = self._stack
        if op.endswith(("INT", "INT1", "INT2", "LONG", "LONG1", "FLOAT", "STRING", "UNICODE")):
            stack.append(argument)
        elif op in ("NONE", "NEWTRUE", "NEWFALSE"):
            stack.append({"NEWTRUE": True, "NEWFALSE": False}.get(op))
        elif op == "MARK":
            self._marks.append(len(stack))
        elif op.endswith("PUT") or op == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif op.endswith("GET"):
            stack.append(self._memo[argument])
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_known(*(argument.split(" ", 1) if argument else self._pop(2))))
        elif op in ("REDUCE", "NEWOBJ"):
            stack.append(_call(*self._pop(2)))
        elif op == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif "TUPLE" in op:
            count = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}.get(op)
            stack.append(tuple(self._pop(count)))
        elif op in ("LIST", "EMPTY_LIST"):
            stack.append(self._pop(None if op == "LIST" else 0))
        elif op in ("DICT", "EMPTY_DICT"):
            stack.append(_dict(self._pop(None if op == "DICT" else 0)))
        elif op in ("APPEND", "APPENDS"):
            items = self._pop(1 if op == "APPEND" else None)
            stack[-1].extend(items)
        elif op in ("SETITEM", "SETITEMS"):
            entries = _dict(self._pop(2 if op == "SETITEM" else None))
            stack[-1].update(entries)
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the instruction {op}, which no schema needs")

    def _pop(self, count: int | None) -> list[Any]:
        """That many items, or those since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        items = self._stack[start:]
        del self._stack[start:]
        return items


def _known(module: Any, name: Any) -> _Name:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("a name in it is not text")
    if name not in _KNOWN.get(module, ()):
        raise ValueError(f"it names {module}.{name}, which is not part of Petastorm's own format")
    return _Name(name)


def _call(function: _Name, arguments: Any) -> Any:
    if function.name != "OrderedDict":
        return _Call(function, arguments)
    return _dict(
        [part for key, value in (arguments[0] if arguments else ()) for part in (key, value)]
    )


def _dict(items: list[Any]) -> dict[str, Any]:
    # Hashing a tuple that holds one tuple many times over could take for ever.
    if not all(isinstance(key, str) for key in items[::2]):
        raise ValueError("a key in it is not text")
    return dict(zip(items[::2], items[1::2], strict=True))
