"""What a cache tells the report about itself."""

from __future__ import annotations

from typing import NamedTuple


class CacheStatus(NamedTuple):
    """The counts cover every reader in this run. The sizes include what other runs have kept."""

    path: str | None
    length: int
    samples: int
    nbytes: int
    max_bytes: int
    hits: int
    misses: int
    damaged: int
    not_kept: list[tuple[int, str]]  # a number of reads, and why their samples weren't kept
