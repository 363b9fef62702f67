"""The compiled libraries that decode and resize faster than Pillow. Some platforms lack them."""

from __future__ import annotations

import importlib
from typing import Any

_JOBS = {"simplejpeg": "decodes JPEGs", "cykooz_resizer": "resizes images"}

# Each library's module, or None if it isn't installed. The first crop that is made fills this.
_modules: dict[str, Any] = {}


def load(name: str) -> Any:
    """The library's module, or None if Pillow has to do its job."""
    if name not in _modules:
        try:
            _modules[name] = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise  # It is installed, but broken.
            _modules[name] = None
    return _modules[name]


def load_all() -> None:
    for name in _JOBS:
        load(name)


def fallbacks() -> list[str]:
    """A sentence for each library that this program's crops have to do without."""
    return [
        f"Pillow {job} for feedline.images, more slowly, because {name} isn't installed. "
        "feedline[images] installs it on the platforms for which it has a wheel."
        for name, job in _JOBS.items()
        if name in _modules and _modules[name] is None
    ]
