"""Sends an exception to the training process. It keeps its message even if it can't be pickled."""

from __future__ import annotations

import io
import pickle
import traceback
from contextlib import suppress
from typing import Any

from feedline._system.errors import WorkerTraceback, message_of
from feedline._transport.classes import reduce_class


class Failure:
    """Unpickles as the exception that it was made from."""

    def __init__(self, error: BaseException, origin: str) -> None:
        trace = f"raised in {origin}\n\n{''.join(traceback.format_exception(error))}"
        attributes = {name: _try_dumps(value) for name, value in vars(error).items()}
        kind = type(error)
        self._parts = (
            _try_dumps(error),
            [_try_dumps(base) for base in kind.__mro__ if issubclass(base, BaseException)],
            attributes,
            kind.__name__,
            message_of(error),
            trace,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_class(value) if isinstance(value, type) else NotImplemented


def _try_dumps(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, 5).dump(value)
    except Exception:
        return b""
    return file.getvalue()


def _rebuild(
    whole: bytes, bases: list[bytes], attributes: dict[str, bytes], name: str, text: str, trace: str
) -> BaseException:
    if (error := _unpickled(whole, text)) is None:
        error = _assembled(bases, attributes, name, text)
    object.__setattr__(error, "__cause__", WorkerTraceback(trace))  # It may be a frozen dataclass.
    return error


def _unpickled(whole: bytes, text: str) -> BaseException | None:
    with suppress(Exception):
        error = pickle.loads(whole)
        # An __init__ that formats its arguments would have formatted them twice.
        if isinstance(error, BaseException) and str(error) == text:
            return error
    return None


def _assembled(
    bases: list[bytes], attributes: dict[str, bytes], name: str, text: str
) -> BaseException:
    """An instance of the nearest class that can show the message, made without its __init__."""
    for base in bases:
        with suppress(Exception):
            cls = pickle.loads(base)
            error: BaseException = cls.__new__(cls)
            message = text if cls.__name__ == name else f"{name}: {text}"
            object.__setattr__(error, "args", (message,))
            for attribute, value in attributes.items():
                with suppress(Exception):
                    vars(error)[attribute] = pickle.loads(value)
            if text in str(error) or repr(text) in str(error):
                return error
    return RuntimeError(f"{name}: {text}")
