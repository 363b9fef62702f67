"""Finds a library's function among our callers, for libraries that tell a loader nothing."""

from __future__ import annotations

import inspect
from typing import Any


def local_of_caller(packages: tuple[str, ...], module: str, function: str, variable: str) -> Any:
    """A local variable of that function, or None if the function isn't among our callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function:
            name = frame.f_globals.get("__name__", "")
            if name.startswith(packages) and name.endswith(f".{module}"):
                return frame.f_locals.get(variable)
        frame = frame.f_back
    return None
