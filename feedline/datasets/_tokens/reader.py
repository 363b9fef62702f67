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

# Larger datasets are not mapped, since they are seldom in memory. Linux answers each page fault by
# reading up to megabytes around it, and a trillion tokens would take 4 GB of page tables a process.
_MOST_MAPPED_BYTES = 1 << 35


class WindowReader:
    """A window is `width` tokens, and may run on from one file into the next."""

    def __init__(self, files: Sequence[File], layouts: Sequence[Layout], width: int) -> None:
        self._files, self._layouts, self._width = files, layouts, width
        self._firsts = [0, *accumulate(layout.tokens for layout in layouts)]
        dtypes = {layout.dtype for layout in layouts}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.int64)
        self._mapped: dict[int, Tokens | None] = {}
        self._may_map = sum(file.size for file in files) <= _MOST_MAPPED_BYTES
        self.tokens = self._firsts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": {}}

    def read(self, starts: Indices) -> Tokens:
        """A row for the window at each of these positions, in a type that holds its tokens."""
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
        """All the tokens of the file with that number, or None if it isn't mapped."""
        file = self._files[number]
        if not (self._may_map and isinstance(file, LocalFile)):
            return None
        if number in self._mapped:
            file.check_unchanged()  # Reading a mapping past the file's end would kill the process.
        elif (mapped := map_file(file)) is None:
            self._mapped[number] = None
        else:
            offset, tokens, dtype, _ = self._layouts[number]
            self._mapped[number] = np.frombuffer(mapped.view, dtype, tokens, offset)
        return self._mapped[number]

    def _fetch(self, pieces: list[Piece]) -> Iterator[Tokens]:
        """Reads the pieces without a mapping. A store is asked for all of them at once."""
        wanted, dtypes = [], []
        for number, first, end in pieces:
            offset, _, dtype, _ = self._layouts[number]
            size = dtype.itemsize
            wanted.append((self._files[number], offset + first * size, (end - first) * size))
            dtypes.append(dtype)
        is_remote = any(file.remote for file, _, _ in wanted)
        contents = fetch(wanted) if is_remote else [file.read(*span) for file, *span in wanted]
        for data, dtype in zip(contents, dtypes, strict=True):
            yield np.frombuffer(data, dtype)
