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
    """Samples from WebDataset shards, which are tar files.

    The files in a shard are its members. Members that share a name, such as `0007.jpg` and
    `0007.cls`, make one sample. That is a dict with an entry for each extension, and with the
    shared name under `"__key__"`.

    The dataset is read by index. So it can be shuffled, divided among ranks and resumed like any
    other indexed dataset, even if there are more ranks than shards.

    Args:
        paths: A file, folder, glob, brace range or URL, or a list of those.
        fields: The extensions to read, such as `["jpg;png", "cls"]`. Other members are not read.
            A `;` separates alternatives: `"jpg;png"` takes the first of those that a sample has,
            and always calls it `jpg`. With None, all members are read.
        index: Index files from `feedline index` or DALI, in any form that `paths` takes. Without
            them, each shard is scanned at its first use, and the result is cached.
        missing: What to do with a sample that lacks one of the `fields`. "error" raises an error,
            "skip" leaves the sample out, and "empty" gives it an empty value or None there.
        decode: True decodes images, npy, npz, JSON, text and class labels, and leaves other members
            as bytes. A dict does the same, but sets the decoder for some extensions, as in
            `{"png": "pixels"}`. A decoder is a function of bytes, or the name of one of feedline's.
            False gives a read-only `memoryview` of each member.
        dtypes: A NumPy type for each extension whose members hold raw numbers, as in
            `{"tok": "<u2"}`. It may also be a list with a type or None for each of the `fields`. A
            member whose size isn't a whole number of that type is an error.
        transform: A function that takes the dict, and returns the sample to give.
        key: A function that says which sample a member belongs to, for names that shouldn't be
            split at their first dot. It takes a member's name. It returns the sample's key, a pair
            (key, extension), or None to leave the member out. It can't be used with `index`.
        shuffle_window: If this is given, a loader puts the shards in random order, and shuffles
            only this many neighbouring samples at a time. By default the order is fully random,
            except for compressed shards, whose window is at most 1,000.
        shuffle_run: How many neighbouring samples a shuffle keeps together, so that they can be
            read at once. The default is 1 on a disk, and up to a quarter of a batch for URLs.
        storage_options: Options for the fsspec file system that serves the URLs, such as
            credentials or an endpoint.

    Examples:
        >>> shards = TarDataset("shards/train-{000..001}.tar", fields=["jpg;png", "cls"])
        >>> sample = shards[9]
        >>> sample["__key__"], sample["jpg"].shape, sample["cls"]
        ('0009', (240, 320, 3), 1)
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
        if type(self).__getitem__ is not TarDataset.__getitem__:  # A subclass overrides it.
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
