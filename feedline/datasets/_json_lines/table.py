"""All files' indexes as a few flat arrays, which workers share rather than copy."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from feedline._random.permutation import Indices
from feedline.datasets._json_lines import cache
from feedline.datasets._json_lines.scan import FileIndex, array_error
from feedline.datasets._storage import File, descriptors
from feedline.datasets._storage.index_cache import index_each

_THREADS = 8


class LineTable:
    """Numbers the lines, and the bytes, as if the files were unpacked and laid end to end."""

    def __init__(self, files: Sequence[File]) -> None:
        threads = min(_THREADS, descriptors.share(descriptors.FILES_BEING_READ))
        with ThreadPoolExecutor(threads) as pool:
            indexes = index_each(lambda number: cache.index_of(files[number]), len(files), pool)
        _refuse_arrays(files, indexes)

        self.compression = [index.compression for index in indexes]
        self.lengths = np.array([index.samples for index in indexes], np.int64)
        self.samples = int(self.lengths.sum())
        self._first_lines = np.cumsum([0, *(len(index.sizes) for index in indexes)], dtype=np.int64)
        self._offsets = np.concatenate([[0], *(index.sizes for index in indexes)], dtype=np.int64)
        self._offsets.cumsum(out=self._offsets)
        self.size = int(self._offsets[-1])

        firsts = zip(self._first_lines, indexes, strict=False)
        blanks = np.concatenate([first + index.blanks for first, index in firsts])
        self._samples_before_blanks = blanks - np.arange(len(blanks))
        self.checksum = 0
        for index in indexes:
            self.checksum = index.checksum(self.checksum)

    def locate(self, samples: Indices) -> tuple[Indices, Indices, Indices, Indices]:
        """Each sample's file, and there its line number from 1, its offset and its size."""
        lines = self._lines(samples)
        files = self._first_lines.searchsorted(lines, "right") - 1
        first_lines, starts = self._first_lines[files], self._offsets[lines]
        offsets, sizes = starts - self._offsets[first_lines], self._offsets[lines + 1] - starts
        return files, lines - first_lines + 1, offsets, sizes

    def span(self, count: int) -> int:
        """A bound on the bytes over which any `count` consecutive samples are spread."""
        starts = self._offsets[self._lines(np.arange(0, self.samples, count))]
        # They lie within two neighbouring stretches of that many.
        marks = np.append(starts, [self.size, self.size])
        return int((marks[2:] - marks[:-2]).max(initial=0))

    def _lines(self, samples: Indices) -> Indices:
        blanks_before: Indices = self._samples_before_blanks.searchsorted(samples, "right")
        return samples + blanks_before


def _refuse_arrays(files: Sequence[File], indexes: Sequence[FileIndex]) -> None:
    """A file whose only line is an array is ordinary JSON, unless others have lines of arrays."""
    of_arrays = [n for n, index in enumerate(indexes) if index.opening.startswith(b"[")]
    if of_arrays and all(indexes[n].samples == 1 for n in of_arrays):
        raise array_error(files[of_arrays[0]].name)
