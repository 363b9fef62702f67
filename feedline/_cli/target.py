"""Finds the dataset that the command line names."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from feedline._api.tune import is_loader
from feedline._cli.errors import CommandError
from feedline._cli.files import KINDS

FORMS = f"FILE.py:NAME, module:NAME or a folder of {KINDS}"


def names_data(target: str) -> bool:
    """Whether it names data files, rather than a dataset in Python code."""
    if os.path.exists(target):
        return not (target.endswith(".py") and os.path.isfile(target))
    source, _, name = target.rpartition(":")
    is_pattern = any(mark in target for mark in ("://", "*", "?", "[", "{", "~"))
    return is_pattern and not (source and _is_dotted_name(name))


def dataset(target: str) -> Any:
    """A function or class is called, with no arguments, for its dataset."""
    found = _find(target, FORMS)
    if inspect.isgeneratorfunction(found):
        return _Stream(found)
    if callable(found) and not _is_dataset(found):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise CommandError(
                f"{target} is called with no arguments, but it needs some ({error}). "
                "Name a function that calls it with them."
            ) from None
        found = found()
    if not _is_dataset(found):
        raise CommandError(f"{target} is not a dataset. Its type is {type(found).__name__}.")
    if is_loader(found):
        raise CommandError(f"{target} is a DataLoader. Name its dataset instead.")
    if isinstance(found, Iterator):
        raise CommandError(
            f"{target} is an iterator, so it can be read only once. "
            "Name a generator function instead."
        )
    return found


def function(target: str) -> Any:
    found = _find(target, "FILE.py:NAME or module:NAME")
    if not callable(found):
        raise CommandError(f"{target} is not a function. Its type is {type(found).__name__}.")
    return found


def _find(target: str, forms: str) -> Any:
    source, _, name = target.rpartition(":")  # from the right, as a Windows path has a colon too
    if not source or not _is_dotted_name(name):
        if os.path.exists(target):
            raise CommandError(f"Say which name in {target} to use, in the form FILE.py:NAME.")
        raise CommandError(f"{target!r} doesn't exist. Give {forms}.")
    sys.argv[:] = [source]  # A script may parse its arguments as it is imported.
    found = _import_file(Path(source).resolve()) if source.endswith(".py") else _import(source)
    for part in name.split("."):
        if not hasattr(found, part):
            if close := difflib.get_close_matches(part, dir(found), 1, 0.8):
                raise CommandError(f"{source} has no {name!r}. Did you mean {close[0]!r}?")
            raise CommandError(
                f"{source} has no {name!r}. Define it at the top level, outside any"
                ' `if __name__ == "__main__":`.'
            )
        found = getattr(found, part)
    return found


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    return not isinstance(value, (type, str, bytes, os.PathLike)) and (
        hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    )


class _Stream:
    """A generator function as a dataset that can be read more than once."""

    def __init__(self, generate: Any) -> None:
        self.generate = generate

    def __iter__(self) -> Any:
        return self.generate()


@functools.cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CommandError(f"There is no file {str(path)!r}.")
    sys.path.insert(0, str(path.parent))  # as `python FILE.py` does, for its own imports
    if path.stem.isidentifier() and path.stem not in sys.modules:
        spec = importlib.util.find_spec(path.stem)
        if spec and spec.origin == str(path):
            return importlib.import_module(path.stem)

    # Its name is taken or unusable, so a spawned worker couldn't import it: send its code along.
    name = f"_feedline_target_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    SourceFileLoader(name, str(path)).exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return module


def _import(name: str) -> ModuleType:
    if not _is_dotted_name(name):
        raise CommandError(f"{name!r} is neither a .py file nor a module's name.")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, but something that it imports is not
        raise CommandError(f"There is no module {name!r}.") from None
