"""JSON Lines files as an indexable dataset."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline._random.permutation import Indices
from feedline.datasets._gather import in_range, position
from feedline.datasets._json_lines.reader import Reader
from feedline.datasets._json_lines.table import LineTable
from feedline.datasets._storage import Paths, find
from feedline.datasets._storage.ranges import remote_run
from feedline.datasets._traits import Builtin, Traits, running
from feedline.samplers._blocks import BlockSampler

_NAMES = (".jsonl", ".ndjson")
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
# Corpora such as C4 come as .json.gz, whereas a plain .json beside them is usually metadata.
SUFFIXES = (*_NAMES, *(name + ending for name in (*_NAMES, ".json") for ending in _COMPRESSED))

# A shuffle of compressed files mixes no more than this. Checkpoints depend on these values.
_WINDOW_LINES, _WINDOW_BYTES, _WINDOW_FILES = 10_000, 1 << 25, 16


class JsonLinesDataset(Builtin):
    """Files with one JSON value on each line. A sample is that value, as `json.loads` gives it.

    The first use finds where the lines start, and caches that index. So the dataset has a length,
    and can be shuffled, divided among ranks and resumed like any other indexed dataset. The files
    may be compressed with gzip, zstd, bzip2 or xz, and are then shuffled a few at a time.

    Blank lines are skipped. Reading a line that is not JSON raises a ValueError, which names the
    file and the line.

    Args:
        paths: A file, folder, glob, brace range or URL, or a list of those. In a folder, the .jsonl
            and .ndjson files are read, and so are compressed .json files.
        transform: A function that takes a line's value, and returns the sample to give. Use it to
            pick fields, because the default collate function needs the same keys in every sample.

    Examples:
        >>> JsonLinesDataset("corpus/")[7]
        {'text': 'This is document 7.'}
        >>> JsonLinesDataset("corpus/", transform=lambda sample: sample["text"])[7]
        'This is document 7.'
    """

    def __init__(self, paths: Paths, *, transform: Callable[[Any], Any] | None = None) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function, got {transform!r}")
        self.transform = transform
        self._files = find(paths, SUFFIXES)
        self._table = LineTable(self._files)
        if not self._table.samples:
            others = " or the other files" * (len(self._files) > 1)
            warnings.warn(f"There are no samples in {self._files[0].name}{others}.", stacklevel=2)
        self._window = _window(self._table) if any(self._table.compression) else None
        self._reader: Reader | None = Reader(self._files, self._table, self._window)

    def __len__(self) -> int:
        return self._table.samples

    def __getitem__(self, index: Any) -> Any:
        return self._read(np.array([position(index, self._table.samples)]))[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if type(self).__getitem__ is not JsonLinesDataset.__getitem__:  # A subclass overrides it.
            return [self[index] for index in indices]
        return self._read(in_range(indices, self._table.samples))

    def __repr__(self) -> str:
        return f"<JsonLinesDataset of {len(self)} samples in {len(self._files)} files>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def _read(self, numbers: Indices) -> list[Any]:
        reader = self._reader
        if reader is None or reader.pid != os.getpid():
            reader = self._reader = Reader(self._files, self._table, self._window)
        samples = reader.read(numbers)
        return samples if self.transform is None else [self.transform(s) for s in samples]

    def _order(self, batch_size: int, world: int) -> BlockSampler | None:
        table, run = self._table, 1
        if len(self) != table.samples:  # A subclass numbers its samples in another way.
            return None
        if self._window is None and any(file.remote for file in self._files):
            run = remote_run(table.samples, table.size, batch_size)
        if self._window is None and run == 1:
            return None
        return BlockSampler(table.lengths, self._window, run, batch_size, world)

    def _traits(self) -> Traits:
        return running([self.transform])._replace(
            order=self._order, fingerprint=lambda: {"lines": f"crc32 {self._table.checksum:08x}"}
        )


def _window(table: LineTable) -> int:
    """How many neighbouring lines a shuffle of compressed files mixes.

    Each worker keeps those lines unpacked, in a temporary file for each file that they come from.
    """
    by_bytes = _WINDOW_BYTES * table.samples // max(table.size, 1)
    by_files = _WINDOW_FILES * table.samples // max(int(np.count_nonzero(table.lengths)), 1)
    return max(1, min(_WINDOW_LINES, by_bytes, by_files))
