"""Reads the schema that Petastorm stores as a pickle, without unpickling it.

The pickle's instructions are only parsed, into lists, dicts and `_Call`s that record what it would
have called. Nothing that it names is imported, and nothing is called.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any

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


def parse(pickled: bytes, file: str) -> tuple[dict[str, Codec], dict[str, Any]]:
    """Return the codecs, and the Arrow types of the scalar columns.

    Spark has fewer types than NumPy, so the files store a uint8 as an int16, for example.
    """
    codecs, scalars = {}, {}
    try:
        for field in _interpret(pickled).state["_fields"].values():
            name, dtype, shape, codec = _arguments(field)[:4]
            number = dtype.name.rstrip("_") if dtype.name in _NUMBERS else None
            if decoder := codec and _CODECS[_class_of(codec)]:
                codecs[name] = Codec(DECODERS[decoder], number, tuple(shape))
            elif not shape and number and not number.startswith("complex"):
                scalars[name] = pa.from_numpy_dtype(np.dtype(number))
            elif not shape and dtype.name in ("unicode_", "str_"):
                scalars[name] = pa.string()
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"Can't read the Petastorm schema in {file}: {error}") from None
    return codecs, scalars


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


def _interpret(pickled: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None) -> list[Any]:
        """Remove that many items from the stack, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(pickled):
        op = opcode.name
        if op.endswith(("INT", "INT1", "INT2", "LONG", "LONG1", "FLOAT", "STRING", "UNICODE")):
            stack.append(argument)
        elif op in ("NONE", "NEWTRUE", "NEWFALSE"):
            stack.append({"NEWTRUE": True, "NEWFALSE": False}.get(op))
        elif op == "MARK":
            marks.append(len(stack))
        elif op.endswith("PUT") or op == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif op.endswith("GET"):
            stack.append(memo[argument])
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_known(*(argument.split(" ", 1) if argument else pop(2))))
        elif op in ("REDUCE", "NEWOBJ"):
            stack.append(_call(*pop(2)))
        elif op == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif "TUPLE" in op:
            count = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}.get(op)
            stack.append(tuple(pop(count)))
        elif op in ("LIST", "EMPTY_LIST"):
            stack.append(pop(None if op == "LIST" else 0))
        elif op in ("DICT", "EMPTY_DICT"):
            stack.append(_dict(pop(None if op == "DICT" else 0)))
        elif op in ("APPEND", "APPENDS"):
            items = pop(1 if op == "APPEND" else None)
            stack[-1].extend(items)
        elif op in ("SETITEM", "SETITEMS"):
            entries = _dict(pop(2 if op == "SETITEM" else None))
            stack[-1].update(entries)
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the instruction {op}, which no schema needs")
    return stack.pop()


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
