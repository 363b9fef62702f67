"""Reads and parses samples by their numbers, in one process."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from feedline._random.permutation import Indices
from feedline.datasets._json_lines.table import LineTable
from feedline.datasets._storage import File
from feedline.datasets._storage.ranges import Data, RangeReader
from feedline.datasets._storage.spools import Spools

# A worker keeps at least this many unpacked bytes of each compressed file that it is reading. That
# is more than a window needs, because a `Subset` spreads its windows over more lines.
_LEAST_KEPT = 1 << 27
_REMEDY = (
    "A MixedDataset, a sampler, and the shuffles of torch and Paddle all read at random. Unpack "
    "the files, or use feedline's own shuffle, which takes a few files at a time. "
    "feedline.DataLoader always uses that shuffle, and a drop-in does when it is given seed=."
)


class Reader:
    """Holds spools, so it is neither pickled nor used after a fork."""

    def __init__(self, files: Sequence[File], table: LineTable, window: int | None) -> None:
        self.pid = os.getpid()
        self._files, self._table = files, table
        keep = max(_LEAST_KEPT, table.span(window) if window else 0)
        spools = Spools(files, table.lengths, window or 0, _REMEDY, keep)
        self._ranges = RangeReader(files, table.compression, spools, mapped=False)

    def read(self, numbers: Indices) -> list[Any]:
        rows = numbers.argsort()  # Compressed files can only be read forwards.
        files, lines, offsets, sizes = (each.tolist() for each in self._table.locate(numbers[rows]))
        contents = self._ranges.read(list(zip(files, offsets, sizes, strict=True)))
        samples: list[Any] = [None] * len(rows)
        for row, data, file, line in zip(rows.tolist(), contents, files, lines, strict=True):
            samples[row] = _parse(data, self._files[file], line)
        return samples


def _parse(data: Data, file: File, line: int) -> Any:
    try:
        # Files that were joined with `cat` can have a byte order mark before any line.
        return json.loads(str(data, "utf-8").removeprefix("\ufeff").rstrip("\r\n"))
    except UnicodeDecodeError as error:
        problem = f"is not UTF-8: {error.reason} at byte {error.start + 1}"
    except json.JSONDecodeError as error:
        problem = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except (ValueError, RecursionError) as error:  # Python limits digits, and depth.
        problem = f"can't be parsed: {error}"
    raise ValueError(f"{file.name}, line {line}, {problem}")
