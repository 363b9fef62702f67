"""The lists of keys that any batch sampler yields, and a checksum by which a replay is checked."""

from __future__ import annotations

import zlib
from array import array
from typing import Any


def keys_of(batch: Any) -> list[Any]:
    if isinstance(batch, (str, bytes)) or not hasattr(batch, "__iter__"):
        raise TypeError(
            f"a batch_sampler must yield lists of keys, not {batch!r:.80}; for single keys, "
            "use sampler="
        )
    return list(batch)  # a copy, since a sampler may refill one list


def checksum_of(batches: list[list[Any]], value: int) -> int:
    for keys in batches:
        try:
            value = zlib.crc32(array("q", keys), value)
        except (TypeError, OverflowError):  # other keys may print their address, so leave them out
            value = zlib.crc32(ascii([str(k) for k in keys if isinstance(k, str)]).encode(), value)
    return value
