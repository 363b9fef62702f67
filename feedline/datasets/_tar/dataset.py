"""Tar shards as an indexable dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._system.checks import choice, optional_integer
from feedline.datasets._gather import position
from feedline.datasets._storage import File, Paths, find
from feedline.datasets._storage.ranges import remote_run
from feedline.datasets._tar import catalogue, dali
from feedline.datasets._tar.decoders import Decoding
from feedline.datasets._tar.fields import parse_fields
from feedline.datasets._tar.names import KeyFunction
from feedline.datasets._tar.reader import Reader, Sample
from feedline.datasets._traits import Builtin, Traits, running
from feedline.samplers._blocks import BlockSampler

_WINDOW, _WINDOW_BYTES = 1000, 1 << 30


class TarDataset(Builtin):
    """WebDataset tar shards. A sample is a dict of its members by extension, plus `__key__`.

    Args:
        paths: a file, folder, glob, brace range or URL, or a list of those.
        fields: the members to read, such as `["jpg;png", "cls"]`, where `;` separates
            alternatives and the first one names the field. None reads them all.
        index: DALI index files, in any form that `paths` takes. Without them, the shards'
            headers are scanned once and the result is cached.
        missing: for a sample that lacks a field: "error", "skip" or "empty".
        decode: True decodes images, npy, npz, json, text and class labels, and leaves the rest as
            bytes. A dict adds or replaces decoders by extension. False gives read-only views.
        dtypes: NumPy types by extension, for members that hold raw numbers.
        transform: is called with each sample, and returns what the dataset gives instead.
        key: replaces the split of a member's name at its first dot. It is called with each name,
            and returns the sample's key, a pair (key, extension), or None to leave the member out.
        shuffle_window: makes a loader shuffle the shards, and then this many samples at a time.
        shuffle_run: how many neighbouring samples a shuffle keeps together, to be read at once.
            The default is 1 on a disk, and up to a quarter of a batch in object storage.
        storage_options: for the fsspec file system that serves the URLs.
    """

    def __init__(
        self,
        paths: Paths,
        fields: str | Sequence[str] | None = None,
        index: Paths | None = None,
        missing: str = "error",
        decode: bool | Mapping[str, str | Callable[[bytes], Any]] = True,
        dtypes: Mapping[str, Any] | Sequence[Any] | None = None,
        transform: Callable[[Sample], Any] | None = None,
        *,
        key: KeyFunction | None = None,
        shuffle_window: int | None = None,
        shuffle_run: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        wanted = parse_fields(fields)
        choice("missing", missing, ("error", "skip", "empty"))
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function, got {transform!r}")
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function of a member's name, got {key!r}")
        if key is not None and index is not None:
            raise ValueError(
                "key= can't be used with index=, because index files hold the samples that the "
                "split at the first dot makes. Leave out index=."
            )
        self.transform = transform
        self._window = optional_integer("shuffle_window", shuffle_window, 1)
        self._run = optional_integer("shuffle_run", shuffle_run, 1)
        self._decoding = Decoding(decode, dtypes, list(wanted or ()))
        self._files = find(paths, catalogue.SUFFIXES, storage_options)
        self._indexes = None
        if index is not None:
            found = find(index, dali.SUFFIXES, storage_options, "index")
            self._indexes = dali.pair(self._files, found)
        # Version 0.1.0 read the hidden samples, so its checkpoints don't fit if there are any.
        self._table, self._hidden_samples = catalogue.build(
            self._files, self._indexes, key, wanted, missing, self._decoding
        )
        if self._window is None and any(self._table.compression):
            self._window = _default_window(self._files, self._table.ends[-1])
        self._reader: Reader | None = self._new_reader()

    def __len__(self) -> int:
        return self._table.ends[-1]

    def __getitem__(self, index: Any) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if type(self).__getitem__ is not TarDataset.__getitem__:  # a subclass has its own ideas
            return [self[index] for index in indices]
        return self._read(indices)

    def __repr__(self) -> str:
        return f"<TarDataset of {len(self)} samples in {len(self._files)} shards>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def _read(self, indices: Sequence[Any]) -> list[Any]:
        reader, length = self._reader, self._table.ends[-1]
        if reader is None or reader.pid != os.getpid():
            reader = self._reader = self._new_reader()
        samples = reader.read(
            [i if type(i) is int and 0 <= i < length else position(i, length) for i in indices]
        )
        return samples if self.transform is None else [self.transform(s) for s in samples]

    def _new_reader(self) -> Reader:
        return Reader(self._files, self._indexes, self._table, self._decoding, self._window or 0)

    def _order(self, batch_size: int, world: int) -> BlockSampler | None:
        table, window, run = self._table, self._window, self._run
        if len(self) != table.ends[-1]:  # a subclass numbers its samples in another way
            return None
        if run is None and not any(table.compression) and any(f.remote for f in self._files):
            run = remote_run(len(self), int(table.sizes.sum(dtype=np.int64)), batch_size)
        if window is None and (run or 1) == 1:
            return None
        return BlockSampler(table.lengths, window, run or 1, batch_size, world)

    def _traits(self) -> Traits:
        known = running([self.transform, *self._decoding.users_functions()])
        mapped = not any(self._table.compression) and not any(f.remote for f in self._files)
        return known._replace(
            views=mapped and not (known.draws or self._decoding.enabled),
            order=self._order,
            fingerprint=lambda: {"sample_keys": f"crc32 {self._table.checksum:08x}"},
            hidden_samples=self._hidden_samples,
        )


def _default_window(files: Sequence[File], samples: int) -> int:
    """Each worker unpacks a window's samples to its disk, so large samples get a short window."""
    fitting = _WINDOW_BYTES * samples // max(sum(file.size for file in files), 1)
    return max(1, min(_WINDOW, fitting))
