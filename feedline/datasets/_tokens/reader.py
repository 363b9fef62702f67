"""Reads windows of tokens out of files that are laid end to end."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._random.permutation import Indices
from feedline.datasets._storage import File, fetch
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._storage.mapped import map_file
from feedline.datasets._tokens.formats import Layout

Tokens = NDArray[Any]

_SEVERAL_FILES = -1

# Linux keeps a page table of 4 kB for every 2 MB of a mapping that has been touched, which comes to
# 4 GB in each process for a trillion tokens. So a large dataset drops its mappings now and then.
_LARGE_BYTES, _WINDOWS_BETWEEN_DROPS = 1 << 35, 1 << 14


class WindowReader:
    """A window is `width` tokens, and may run on from one file into the next."""

    def __init__(self, files: Sequence[File], layouts: Sequence[Layout], width: int) -> None:
        self._files, self._layouts, self._width = files, layouts, width
        self._firsts = [0, *accumulate(layout.tokens for layout in layouts)]
        self._bounds = np.array(self._firsts, np.int64)
        dtypes = {layout.dtype for layout in layouts}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.int64)
        self._mapped: dict[int, Tokens | None] = {}
        self._is_large = sum(file.size for file in files) > _LARGE_BYTES
        self._windows_read = 0
        self.tokens = self._firsts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": {}}

    def read(self, starts: Indices) -> Tokens:
        """A row for the window at each of these positions, in a type that holds its tokens."""
        self._windows_read += len(starts)
        if self._is_large and self._windows_read > _WINDOWS_BETWEEN_DROPS:
            self._mapped, self._windows_read = {}, 0
        if len(self._files) == 1 and (windows := self._windows(0)) is not None:
            return windows[starts]
        rows = np.empty((len(starts), self._width), self._dtype)
        numbers = self._bounds.searchsorted(starts, "right") - 1
        within = starts - self._bounds[numbers]
        numbers[starts + self._width > self._bounds[numbers + 1]] = _SEVERAL_FILES
        by_file: defaultdict[int, list[int]] = defaultdict(list)
        for row, number in enumerate(numbers.tolist()):
            by_file[number].append(row)
        unmapped = by_file.pop(_SEVERAL_FILES, [])
        for number, chosen in by_file.items():
            if (windows := self._windows(number)) is None:
                unmapped += chosen
            elif len(chosen) == 1:  # This is usual with many files, and a plain copy is faster.
                rows[chosen[0]] = windows[within[chosen[0]]]
            else:
                rows[chosen] = windows[within[chosen]]
        if unmapped:
            rows[unmapped] = self._fetch(starts[unmapped].tolist())
        return rows

    def _windows(self, number: int) -> Tokens | None:
        """A view whose row n is the window at the file's token n. None if it can't be mapped."""
        file = self._files[number]
        if not isinstance(file, LocalFile):
            return None
        known = self._mapped
        if number in known:
            file.check_unchanged()  # Reading a mapping past the file's end would kill the process.
        elif (mapped := map_file(file)) is None:
            known[number] = None
        else:
            offset, tokens, dtype, _ = self._layouts[number]
            shape, strides = (tokens - self._width + 1, self._width), (dtype.itemsize,) * 2
            known[number] = np.ndarray(shape, dtype, mapped.view, offset, strides)
        return known[number]

    def _fetch(self, starts: list[int]) -> Tokens:
        """Reads the windows without a mapping. A store is asked for all of them at once."""
        wanted, dtypes = [], []
        for start in starts:
            for number, first, count in self._pieces(start):
                offset, _, dtype, _ = self._layouts[number]
                size = dtype.itemsize
                wanted.append((self._files[number], offset + first * size, count * size))
                dtypes.append(dtype)
        pieces = [np.frombuffer(*piece) for piece in zip(fetch(wanted), dtypes, strict=True)]
        return np.concatenate(pieces, dtype=np.int64).reshape(len(starts), self._width)

    def _pieces(self, start: int) -> Iterator[tuple[int, int, int]]:
        """Each file that holds part of the window, with that part's first token and length."""
        end = start + self._width
        while start < end:
            number = bisect_right(self._firsts, start) - 1
            count = min(end, self._firsts[number + 1]) - start
            yield number, start - self._firsts[number], count
            start += count
