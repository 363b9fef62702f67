"""Reads ranges of shards in one process, from a disk, a mapping, a spool or a store."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from feedline.datasets._storage import File, fetch
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._storage.mapped import Mapped, PageFaults, map_file
from feedline.datasets._tar.spools import Spools
from feedline.datasets._tar.table import Table

Request = tuple[int, int, int]  # shard, offset, length
Data = bytes | memoryview


class Shards:
    def __init__(self, files: Sequence[File], table: Table, window: int, mapped: bool) -> None:
        self._files, self._compression, self._map = files, table.compression, mapped
        self._mapped: dict[int, Mapped | None] = {}
        self._page_faults = PageFaults()
        self._spools = Spools(files, table, window)
        self._prefetched: dict[Request, Data] = {}

    def read(self, requests: Sequence[Request], ahead: Iterable[Request] = ()) -> list[Data]:
        """Each request's bytes. If a store has to be asked, it is asked for `ahead` too."""
        by_shard: dict[int, list[int]] = {}
        for number, request in enumerate(requests):
            by_shard.setdefault(request[0], []).append(number)
        results: list[Data] = [b""] * len(requests)
        remote, in_memory = [], self._map and self._page_faults.have_stopped()
        for shard, numbers in by_shard.items():  # one at a time, so few are open at once
            if module := self._compression[shard]:
                found = self._spools.read(shard, module, [requests[n][1:] for n in numbers])
                for number, data in zip(numbers, found, strict=True):
                    results[number] = data
            elif (reader := self._reader(shard)) is None:
                remote += numbers
            elif in_memory and isinstance(reader, Mapped):
                view = reader.view
                for number in numbers:
                    _, offset, length = requests[number]
                    results[number] = view[offset : offset + length]
            else:
                for number in numbers:
                    results[number] = reader.read(*requests[number][1:])
        if remote:
            fetched = self._fetch([requests[number] for number in remote], ahead)
            for number in remote:
                results[number] = fetched[requests[number]]
        return results

    def _fetch(self, requests: list[Request], ahead: Iterable[Request]) -> dict[Request, Data]:
        prefetched = self._prefetched
        if not (wanted := [request for request in requests if request not in prefetched]):
            return prefetched
        later = list(ahead)
        wanted += later
        found = fetch([(self._files[shard], offset, length) for shard, offset, length in wanted])
        fetched = dict(zip(wanted, found, strict=True))
        self._prefetched = {request: fetched[request] for request in later}
        return prefetched | fetched

    def _reader(self, shard: int) -> File | Mapped | None:
        file = self._files[shard]
        if not isinstance(file, LocalFile):
            return None
        if not self._map:
            return file
        if shard in self._mapped:
            file.check_unchanged()
        else:
            self._mapped[shard] = map_file(file)
        return self._mapped[shard] or file
