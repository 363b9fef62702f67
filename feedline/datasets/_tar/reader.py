"""Reads and decodes samples by their numbers, in one process."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from feedline._system.errors import summary
from feedline.datasets._storage import File
from feedline.datasets._storage.descriptors import is_shortage
from feedline.datasets._storage.ranges import Data, RangeReader, Request
from feedline.datasets._storage.spools import Spools
from feedline.datasets._tar import dali
from feedline.datasets._tar.decoders import Decoding
from feedline.datasets._tar.fields import ABSENT
from feedline.datasets._tar.headers import BLOCK, Member
from feedline.datasets._tar.names import raw
from feedline.datasets._tar.table import Table

Sample = dict[str, Any]
Located = tuple[int, str, range]  # shard, key, members

_READ_PER_SAMPLE_AHEAD = 8  # A streak may end at any time, and this bounds the waste.
_MOST_BYTES_AHEAD = 1 << 24
_MOST_SAMPLES_AHEAD = 4096
_REMEDY = (
    "Use plain tars, or give the TarDataset itself to feedline.DataLoader with shuffle=True, which "
    "takes a few shards at a time."
)


class Reader:
    """Holds mappings, spools and fetched bytes, so it is neither pickled nor used after a fork."""

    def __init__(
        self,
        files: Sequence[File],
        indexes: Sequence[File] | None,
        table: Table,
        decoding: Decoding,
        window: int,
    ) -> None:
        self.pid = os.getpid()
        self._files, self._indexes, self._table, self._decoding = files, indexes, table, decoding
        self._fields = [(kind.field, decoding.decoder(kind)) for kind in table.kinds]
        spools = Spools(files, table.lengths, window, _REMEDY)
        self._shards = RangeReader(files, table.compression, spools, mapped=not decoding.enabled)
        self._lead = BLOCK if indexes else 0  # With index=, each member's header is checked too.
        self._reads_ahead = any(file.remote for file in files) and not any(table.compression)
        self._streak = range(0)  # the samples last read one after another

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        located, requests = self._locate(numbers)
        ahead = self._likely_next(numbers) if self._reads_ahead else ()
        try:
            contents = iter(self._shards.read(requests, ahead))
        except OSError as error:
            # The loader retries a failed batch one sample at a time, and the error then names the
            # sample. A shortage of descriptors is not caused by any sample.
            if len(located) != 1 or not requests or is_shortage(error):
                raise
            where = f"reading sample {located[0][1]!r} at offset {requests[0][1] + self._lead}"
            raise type(error)(f"{error} ({where})") from None

        table, fields, samples = self._table, self._fields, []
        codes, blocks = table.codes.data, table.blocks.data
        for shard, key, members in located:
            sample: Sample = {"__key__": key}
            for member in members:
                field, decoder = fields[codes[member]]
                if blocks[member] == ABSENT:
                    sample[field] = self._decoding.absent(table.kinds[codes[member]])
                    continue
                data = next(contents)
                if self._lead:
                    data = self._checked(shard, key, member, data)
                try:
                    sample[field] = memoryview(data) if decoder is None else decoder(bytes(data))
                except Exception as error:
                    if is_shortage(error):
                        raise
                    raise ValueError(
                        f"can't decode {self._name(key, member)!r} in {self._files[shard].name} "
                        f"(at offset {blocks[member] * BLOCK}): {summary(error)}"
                    ) from error
            samples.append(sample)
        return samples

    def _locate(self, numbers: Iterable[int]) -> tuple[list[Located], list[Request]]:
        table, lead = self._table, self._lead
        # A memoryview gives up its numbers several times faster than an array does.
        keys, key_at = table.keys.data, table.first_key_byte.data
        member_at, blocks, sizes = table.first_member.data, table.blocks.data, table.sizes.data
        located, requests = [], []
        for number in numbers:
            shard = bisect_right(table.ends, number)
            key = table.prefixes[shard] + keys[key_at[number] : key_at[number + 1]]
            members = range(member_at[number], member_at[number + 1])
            located.append((shard, key.decode("utf-8", "surrogateescape"), members))
            for member in members:
                if (block := blocks[member]) != ABSENT:
                    requests.append((shard, block * BLOCK - lead, sizes[member] + lead))
        return located, requests

    def _likely_next(self, numbers: Sequence[int]) -> Iterable[Request]:
        """If samples have been read in order, return a lazy iterable of the members that follow."""
        streak = self._streak
        for number in numbers:
            streak = range(streak.start if number == streak.stop else number, number + 1)
        self._streak = streak
        count = min(len(streak) // _READ_PER_SAMPLE_AHEAD, _MOST_SAMPLES_AHEAD)
        # A batch in order says nothing about the next one, which another worker may get.
        if count < len(numbers):
            return ()
        return self._requests(range(streak.stop, min(streak.stop + count, self._table.ends[-1])))

    def _requests(self, numbers: range) -> Iterable[Request]:
        room = _MOST_BYTES_AHEAD
        for request in self._locate(numbers)[1]:
            if (room := room - request[2]) < 0:
                return
            yield request

    def _name(self, key: str, member: int) -> str:
        return f"{key}.{self._table.kinds[self._table.codes.item(member)].extension}"

    def _checked(self, shard: int, key: str, member: int, data: Data) -> memoryview:
        assert self._indexes is not None
        offset = self._table.blocks.item(member) * BLOCK
        expected = Member(raw(self._name(key, member)), offset, len(data) - BLOCK)
        dali.check(self._indexes[shard], self._files[shard], expected, bytes(data[:BLOCK]))
        return memoryview(data)[BLOCK:]
