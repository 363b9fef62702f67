"""The loader's own exceptions, and helpers that add to a dataset's where they were raised."""

from __future__ import annotations

import errno
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


class WorkerTraceback(Exception):
    """Shown as the cause of an exception that was raised in another process."""


class LoaderTimeout(TimeoutError, RuntimeError):
    """No batch came in time. torch's loader raises a RuntimeError, so this is one too."""


class Unsendable(TypeError):
    """The dataset, or something that goes with it, can't be rebuilt in a fresh interpreter."""


def user_errors() -> tuple[type[BaseException], ...]:
    """Return every exception class but KeyboardInterrupt, even a library's, such as a panic."""
    return tuple(kind for kind in BaseException.__subclasses__() if kind is not KeyboardInterrupt)


def is_out_of_descriptors(error: BaseException) -> bool:
    """Whether file descriptors ran out, which is no fault of the file that was being opened."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def with_descriptor_advice(error: BaseException) -> BaseException:
    """The same error. If it is about a shortage of descriptors, it now says what to do."""
    if isinstance(error, OSError) and is_out_of_descriptors(error) and "ulimit" not in str(error):
        error.strerror = (
            f"{error.strerror} (no file descriptors are left: raise the limit with `ulimit -n`, "
            "keep fewer files open, or use fewer workers)"
        )
        error.args = error.errno, error.strerror  # A pickle is made from these.
    return error


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<unprintable {type(error).__name__}>"


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"


def located(error: BaseException, where: str) -> BaseException:
    """The error to raise in the loop, saying `where` in its message if that can be changed."""
    message = message_of(with_descriptor_advice(error))
    if isinstance(error, StopIteration) or not isinstance(error, Exception):
        # Raised as they are, these would end the epoch or the program without a word.
        wrapper = RuntimeError(f"{type(error).__name__}({message}) was raised {where}")
        wrapper.__cause__ = error
        return wrapper
    with suppress(Exception):  # Its class may have made `args` anything.
        if all(isinstance(arg, str) for arg in error.args) and error.args in ((), (message,)):
            # A frozen dataclass would refuse a plain assignment.
            object.__setattr__(error, "args", (f"{message} ({where})" if message else where,))
    if where not in message_of(error):
        vars(error).setdefault("__notes__", []).append(f"Raised {where}")
    return error


def name_samples(keys: Sequence[Any]) -> str:
    if len(keys) == 1:
        return f"sample {keys[0]!r}"
    brief = reprlib.Repr()
    brief.maxlist = 64
    return f"samples {brief.repr(list(keys))}"
