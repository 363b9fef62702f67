"""A batch's arrays as a framework's values, over the same memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline._checks import require
from feedline._tensors import as_array, framework_of, from_array, is_numeric
from feedline._tree import map_leaves

FRAMEWORKS = ("numpy", "torch", "paddle", "jax")


class Handover:
    """The last stage before the loop. This one leaves batches as they are."""

    ahead = 0  # How many batches beyond the one asked for to `begin`, if they are loaded.

    def begin(self, batch: Any) -> Any:
        """Start on a batch, and return whatever `finish` needs."""
        return batch

    def finish(self, begun: Any) -> Any:
        return begun

    def close(self) -> None:
        """Release what is held. It may be used again afterwards."""


class FrameworkHandover(Handover):
    def __init__(self, framework: str) -> None:
        require(framework, framework)
        self._framework = framework

    def begin(self, batch: Any) -> Any:
        return map_leaves(self._convert, batch)

    def _convert(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            if framework_of(value) in (None, self._framework):
                return value
            value = as_array(value)
        if not is_numeric(value.dtype):
            return value
        if self._framework == "paddle" and value.dtype == np.uint16:
            value = value.astype(np.int32)  # Paddle would read its bits as bfloat16.
        return from_array(value, self._framework)


def make_handover(framework: str, device: Any, pin_memory: bool) -> Handover:
    return Handover() if framework == "numpy" else FrameworkHandover(framework)
