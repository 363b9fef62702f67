"""Tar shards as an indexable dataset."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import choice, optional_integer
from feedline._errors import summary
from feedline.datasets._gather import position
from feedline.datasets._storage import Paths, find
from feedline.datasets._tar import catalogue, dali
from feedline.datasets._tar.decoders import Decoding
from feedline.datasets._tar.fields import ABSENT, parse_fields
from feedline.datasets._tar.headers import BLOCK, Member
from feedline.datasets._tar.index import raw
from feedline.datasets._tar.shards import Data, Request, Shards
from feedline.datasets._traits import PLAIN, Builtin, Traits
from feedline.samplers._blocks import BlockSampler

Sample = dict[str, Any]

_COMPRESSED_WINDOW = 1000
_BYTES_WORTH_A_REQUEST = 1 << 21
_FEWEST_RUNS_IN_A_BATCH = 4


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
        shuffle_window: int | None = None,
        shuffle_run: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        wanted = parse_fields(fields)
        choice("missing", missing, ("error", "skip", "empty"))
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function, got {transform!r}")
        self.transform = transform
        self._window = optional_integer("shuffle_window", shuffle_window, 1)
        self._run = optional_integer("shuffle_run", shuffle_run, 1)
        self._decoding = Decoding(decode, dtypes, list(wanted or ()))
        self._files = find(paths, catalogue.SUFFIXES, storage_options)
        self._indexes = None
        if index is not None:
            found = find(index, dali.SUFFIXES, storage_options, "index")
            self._indexes = dali.pair(self._files, found)
        self._table = catalogue.build(self._files, self._indexes, wanted, missing, self._decoding)
        self._decoders = [self._decoding.decoder(kind) for kind in self._table.kinds]
        self._shards: Shards | None = None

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
        return {**vars(self), "_shards": None}

    def _read(self, indices: Sequence[Any]) -> list[Any]:
        table, length = self._table, self._table.ends[-1]
        # A memoryview gives up its numbers several times faster than an array does.
        keys, key_at, member_at = (
            table.keys.data,
            table.first_key_byte.data,
            table.first_member.data,
        )
        codes, blocks, sizes = table.codes.data, table.blocks.data, table.sizes.data
        lead = BLOCK if self._indexes else 0  # someone else's index is checked against the header
        located, requests = [], []
        for index in indices:
            at = index if type(index) is int and 0 <= index < length else position(index, length)
            shard = bisect_right(table.ends, at)
            key = table.prefixes[shard] + keys[key_at[at] : key_at[at + 1]]
            members = range(member_at[at], member_at[at + 1])
            located.append((shard, key.decode("utf-8", "surrogateescape"), members))
            for member in members:
                if blocks[member] != ABSENT:
                    requests.append((shard, blocks[member] * BLOCK - lead, sizes[member] + lead))

        contents = iter(self._fetch(requests, located))
        samples = []
        for shard, name, members in located:
            sample: Sample = {"__key__": name}
            for member in members:
                kind, decoder = table.kinds[codes[member]], self._decoders[codes[member]]
                if blocks[member] == ABSENT:
                    sample[kind.field] = self._decoding.absent(kind)
                    continue
                data = (
                    self._checked(shard, name, member, next(contents)) if lead else next(contents)
                )
                try:
                    value = memoryview(data) if decoder is None else decoder(bytes(data))
                except Exception as error:
                    raise ValueError(
                        f"can't decode {f'{name}.{kind.extension}'!r} in {self._files[shard].name} "
                        f"(at offset {blocks[member] * BLOCK}): {summary(error)}"
                    ) from error
                sample[kind.field] = value
            samples.append(sample if self.transform is None else self.transform(sample))
        return samples

    def _fetch(self, requests: list[Request], located: list[tuple[int, str, range]]) -> list[Data]:
        shards = self._shards
        if shards is None or shards.pid != os.getpid():
            mapping = not self._decoding.enabled
            shards = self._shards = Shards(self._files, self._table.compression, mapping)
        try:
            return shards.read(requests)
        except OSError as error:
            if len(located) != 1 or not requests:  # the loader asks again, one by one
                raise
            where = f"reading sample {located[0][1]!r} at offset {requests[0][1]}"
            raise type(error)(f"{error} ({where})") from None

    def _checked(self, shard: int, key: str, member: int, data: Data) -> memoryview:
        assert self._indexes is not None
        table = self._table
        name = raw(f"{key}.{table.kinds[table.codes.item(member)].extension}")
        expected = Member(name, table.blocks.item(member) * BLOCK, len(data) - BLOCK)
        dali.check(self._indexes[shard], self._files[shard], expected, bytes(data[:BLOCK]))
        return memoryview(data)[BLOCK:]

    def _block_sampler(self, batch_size: int, world: int) -> BlockSampler | None:
        table, window, run = self._table, self._window, self._run
        if len(self) != table.ends[-1]:  # a subclass numbers its samples in another way
            return None
        if any(table.compression):
            window = window or _COMPRESSED_WINDOW
        elif run is None and any(file.remote for file in self._files):
            worth = (
                _BYTES_WORTH_A_REQUEST * len(self) // max(int(table.sizes.sum(dtype=np.int64)), 1)
            )
            run = min(worth, batch_size // _FEWEST_RUNS_IN_A_BATCH)
        if window is None and (run or 1) == 1:
            return None
        return BlockSampler(table.lengths, window, run or 1, batch_size, world)

    def _fingerprint(self) -> dict[str, Any]:
        return {"sample_keys": f"crc32 {self._table.checksum:08x}"}

    def _traits(self) -> Traits:
        functions = [
            f for f in (self.transform, *self._decoding.users_functions()) if f is not None
        ]
        if not functions:
            return PLAIN
        thread_safe = all(getattr(f, "thread_safe", None) is True for f in functions)
        return Traits(thread_safe, inline_safe=True)
