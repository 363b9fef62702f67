"""The base class of all converters, and the converter that gives tensors on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._batches.tensors import as_array, framework_of, to_tensor
from feedline._batches.tree import map_leaves
from feedline._system.checks import require
from feedline._system.libraries.paddle import paddle_tensor

_USUAL_DTYPES = frozenset(map(np.dtype, ["?", "u1", "i4", "i8", "f2", "f4", "f8"]))


class Converter:
    """The last stage before the loop. This base class applies `convert`, if any, to each batch.

    A loader's iterators share one converter. A batch that is begun may never be finished.
    """

    ahead = 0  # How many batches beyond the one asked for to `begin`, if they are loaded.
    copies_to = ""  # "the device" or "pinned memory", if converting a batch copies it there

    def __init__(self, convert: Callable[[Any], Any] | None = None, copies_to: str = "") -> None:
        self._convert, self.copies_to = convert, copies_to

    def split(self, shard: Any, seed: Any) -> tuple[Any, Any]:
        """The loader's `shard` and `seed`, amended if the device spans several processes."""
        return shard, seed

    def begin_pass(self) -> None:
        """A new iterator is about to start."""

    def begin(self, batch: Any) -> Any:
        """Start on a batch, and return whatever `finish` needs."""
        return batch if self._convert is None else self._convert(batch)

    def finish(self, begun: Any) -> Any:
        """Return the batch for the loop."""
        return begun

    def close(self) -> None:
        """Release any buffers. The converter may still be used afterwards."""


class FrameworkConverter(Converter):
    """Gives torch's or Paddle's CPU tensors, which share the arrays' memory."""

    def __init__(self, framework: str) -> None:
        module = require(framework, framework)
        self._framework = framework
        self._wrap = module.from_numpy if framework == "torch" else paddle_tensor

    def begin(self, batch: Any) -> Any:
        return map_leaves(self._convert_leaf, batch)

    def _convert_leaf(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in _USUAL_DTYPES and value.flags.carray:
            return self._wrap(value)
        if not isinstance(value, np.ndarray):
            if framework_of(value) in (None, self._framework):
                return value
            value = as_array(value)
        return to_tensor(value, self._framework)
