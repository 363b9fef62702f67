"""Reads windows of tokens out of files that are laid end to end."""

from __future__ import annotations

from bisect import bisect_right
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
Piece = tuple[int, int, int]  # a file's number, and where the piece starts and ends, in its tokens

# Linux keeps a page table of 4 kB for every 2 MB of a mapping that has been touched, which comes to
# 4 GB in each process for a trillion tokens. So a large dataset drops its mappings now and then.
_LARGE_BYTES, _WINDOWS_BETWEEN_DROPS = 1 << 35, 1 << 14


class WindowReader:
    """A window is `width` tokens, and may run on from one file into the next."""

    def __init__(self, files: Sequence[File], layouts: Sequence[Layout], width: int) -> None:
        self._files, self._layouts, self._width = files, layouts, width
        self._firsts = [0, *accumulate(layout.tokens for layout in layouts)]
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
        if len(self._files) == 1 and (tokens := self._mapped_tokens(0)) is not None:
            # Row n of this view is the window that starts at token n.
            shape = len(tokens) - self._width + 1, self._width
            windows: Tokens = np.ndarray(shape, tokens.dtype, tokens, strides=tokens.strides * 2)
            return windows[starts]
        if not len(starts):
            return np.empty((0, self._width), self._dtype)
        pieces = self._pieces(starts)
        mapped = {number: self._mapped_tokens(number) for number in {piece[0] for piece in pieces}}
        fetched = self._fetch([piece for piece in pieces if mapped[piece[0]] is None])
        arrays = [
            next(fetched) if (tokens := mapped[number]) is None else tokens[first:end]
            for number, first, end in pieces
        ]
        return np.concatenate(arrays, dtype=self._dtype).reshape(len(starts), self._width)

    def _pieces(self, starts: Indices) -> list[Piece]:
        """The parts of files that make up these windows, in order."""
        pieces, firsts = [], self._firsts
        for start in starts.tolist():
            end = start + self._width
            while start < end:
                number = bisect_right(firsts, start) - 1
                first, stop = firsts[number], firsts[number + 1]
                pieces.append((number, start - first, (end if end < stop else stop) - first))
                start = stop
        return pieces

    def _mapped_tokens(self, number: int) -> Tokens | None:
        """All the tokens of the file with that number, or None if it can't be mapped."""
        file = self._files[number]
        if not isinstance(file, LocalFile):
            return None
        known = self._mapped  # Another thread may replace the attribute.
        if number in known:
            file.check_unchanged()  # Reading a mapping past the file's end would kill the process.
        elif (mapped := map_file(file)) is None:
            known[number] = None
        else:
            offset, tokens, dtype, _ = self._layouts[number]
            known[number] = np.frombuffer(mapped.view, dtype, tokens, offset)
        return known[number]

    def _fetch(self, pieces: list[Piece]) -> Iterator[Tokens]:
        """Reads the pieces without a mapping. A store is asked for all of them at once."""
        wanted, dtypes = [], []
        for number, first, end in pieces:
            offset, _, dtype, _ = self._layouts[number]
            size = dtype.itemsize
            wanted.append((self._files[number], offset + first * size, (end - first) * size))
            dtypes.append(dtype)
        for data, dtype in zip(fetch(wanted), dtypes, strict=True):
            yield np.frombuffer(data, dtype)
