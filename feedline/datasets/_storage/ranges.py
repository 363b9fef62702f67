"""Reads ranges of a dataset's files in one process, from a disk, a mapping, a spool or a store."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from feedline.datasets._storage.file import File, fetch
from feedline.datasets._storage.local import LocalFile
from feedline.datasets._storage.mapped import Mapped, PageFaults, map_file
from feedline.datasets._storage.spools import Spools

Request = tuple[int, int, int]  # the file's number, offset, length
Data = bytes | memoryview

_BYTES_WORTH_A_REQUEST = 1 << 21
_FEWEST_RUNS_IN_A_BATCH = 4


def remote_run(samples: int, size: int, batch_size: int) -> int:
    """How many neighbours a shuffle keeps together, if the samples take `size` bytes in a store."""
    worth_a_request = _BYTES_WORTH_A_REQUEST * samples // max(size, 1)
    return max(1, min(worth_a_request, batch_size // _FEWEST_RUNS_IN_A_BATCH))


class RangeReader:
    """`compression` names the module that unpacks each file. `mapped` maps the plain local ones."""

    def __init__(
        self, files: Sequence[File], compression: Sequence[str | None], spools: Spools, mapped: bool
    ) -> None:
        self._files, self._compression, self._spools, self._map = files, compression, spools, mapped
        self._mapped: dict[int, Mapped | None] = {}
        self._page_faults = PageFaults()
        self._prefetched: dict[Request, Data] = {}

    def read(self, requests: Sequence[Request], ahead: Iterable[Request] = ()) -> list[Data]:
        """Each request's bytes. If a store has to be asked, it is asked for `ahead` too."""
        by_file: dict[int, list[int]] = {}
        for number, request in enumerate(requests):
            by_file.setdefault(request[0], []).append(number)
        results: list[Data] = [b""] * len(requests)
        remote, in_memory = [], self._map and self._page_faults.have_stopped()
        for which, numbers in by_file.items():  # one at a time, so few are open at once
            if module := self._compression[which]:
                found = self._spools.read(which, module, [requests[n][1:] for n in numbers])
                for number, data in zip(numbers, found, strict=True):
                    results[number] = data
            elif (reader := self._reader(which)) is None:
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
        found = fetch([(self._files[which], offset, length) for which, offset, length in wanted])
        fetched = dict(zip(wanted, found, strict=True))
        self._prefetched = {request: fetched[request] for request in later}
        return prefetched | fetched

    def _reader(self, which: int) -> File | Mapped | None:
        file = self._files[which]
        if not isinstance(file, LocalFile):
            return None
        if not self._map:
            return file
        if which in self._mapped:
            file.check_unchanged()
        else:
            self._mapped[which] = map_file(file)
        return self._mapped[which] or file
