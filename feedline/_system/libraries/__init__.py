"""The private names of other libraries that feedline uses, with one module for each library.

A module here never imports an optional library. It uses the one that the program has imported.
"""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any


def private(module: str, name: str, checked: str) -> Any:
    """Return an imported module's attribute, or say which version of the library still has it."""
    try:
        return attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        raise RuntimeError(
            f"feedline needs {module}.{name}, which the installed version of that library lacks. "
            f"Upgrade feedline, or install {checked}."
        ) from None
