"""Reads windows of tokens out of files that are laid end to end."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._random.permutation import Indices
from feedline.datasets._storage import File, fetch
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._storage.mapped import map_together
from feedline.datasets._tokens.formats import Layout

Tokens = NDArray[Any]

# Larger datasets are not mapped, since they are seldom in memory. Linux answers each page fault by
# reading up to megabytes around it, and a trillion tokens would take 4 GB of page tables a process.
_MOST_MAPPED_BYTES = 1 << 35


class _Mapping(NamedTuple):
    files: list[LocalFile]
    windows: Tokens  # a view of all the files, with a row for the window that starts at each token
    shifts: Indices  # for each file, what to add to a window's position to get its row


class WindowReader:
    """A window is `width` tokens, and may run on from one file into the next."""

    def __init__(self, files: Sequence[File], layouts: Sequence[Layout], width: int) -> None:
        self._files, self._layouts, self._width = files, layouts, width
        self._firsts = [0, *accumulate(layout.tokens for layout in layouts)]
        self._ends = np.array(self._firsts[1:], np.int64)
        self.tokens = self._firsts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapping"}

    def read(self, starts: Indices) -> Tokens:
        """A row for the window at each of these positions, in a type that holds its tokens."""
        if not hasattr(self, "_mapping"):  # It is made at the first read, and is never pickled.
            self._mapping = self._map()
        if self._mapping is None:
            return self._fetch(starts)
        files, windows, shifts = self._mapping
        numbers = self._ends.searchsorted(starts, "right")
        for number in set(numbers.tolist()):
            files[number].check_unchanged()  # Reading past a file's end would kill the process.
        in_one_file = starts + self._width <= self._ends[numbers]
        rows: Indices = starts + shifts[numbers]
        if in_one_file.all():
            return windows[rows]
        tokens = np.empty((len(starts), self._width), windows.dtype)
        tokens[in_one_file] = windows[rows[in_one_file]]
        tokens[~in_one_file] = self._fetch(starts[~in_one_file])
        return tokens

    def _map(self) -> _Mapping | None:
        """Maps all the files as one array, so that one gather can take windows from any of them."""
        files = [file for file in self._files if isinstance(file, LocalFile)]
        dtype = self._layouts[0].dtype
        size = dtype.itemsize
        if (
            len(files) < len(self._files)
            or sum(file.size for file in files) > _MOST_MAPPED_BYTES
            or any(layout.dtype != dtype or layout.offset % size for layout in self._layouts)
            or (mapped := map_together(files)) is None
        ):
            return None
        data, file_starts = mapped
        shape = len(data) // size - self._width + 1, self._width
        windows: Tokens = np.ndarray(shape, dtype, data, strides=(size, size))
        offsets = np.add(file_starts, [layout.offset for layout in self._layouts])
        return _Mapping(files, windows, offsets // size - self._firsts[:-1])

    def _fetch(self, starts: Indices) -> Tokens:
        """Reads the windows without a mapping. A store is asked for all of them at once."""
        if not len(starts):
            return np.empty((0, self._width), np.int64)
        wanted, dtypes = [], []
        for start in starts.tolist():
            for number, first, count in self._pieces(start):
                offset, _, dtype, _ = self._layouts[number]
                size = dtype.itemsize
                wanted.append((self._files[number], offset + first * size, count * size))
                dtypes.append(dtype)
        is_remote = any(file.remote for file, _, _ in wanted)
        contents = fetch(wanted) if is_remote else [file.read(at, n) for file, at, n in wanted]
        pieces = [np.frombuffer(data, dtype) for data, dtype in zip(contents, dtypes, strict=True)]
        common = dtypes[0] if len(set(dtypes)) == 1 else np.int64
        return np.concatenate(pieces, dtype=common).reshape(len(starts), self._width)

    def _pieces(self, start: int) -> Iterator[tuple[int, int, int]]:
        """Each file that holds part of the window, with that part's first token and length."""
        end = start + self._width
        while start < end:
            number = bisect_right(self._firsts, start) - 1
            count = min(end, self._firsts[number + 1]) - start
            yield number, start - self._firsts[number], count
            start += count
