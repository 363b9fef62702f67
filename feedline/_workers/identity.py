"""Makes torch's and Paddle's `get_worker_info` describe one of our workers or lanes."""

from __future__ import annotations

from feedline._random.context import WorkerInfo
from feedline._system.libraries import paddle, torch


class FrameworkIdentity:
    """A context in which the imported frameworks report `info`, to every thread of the process."""

    def __init__(self, info: WorkerInfo) -> None:
        infos = {library: library.worker_info(**vars(info)) for library in (torch, paddle)}
        self._infos = {library: own for library, own in infos.items() if own is not None}

    def __enter__(self) -> None:
        self.show()

    def __exit__(self, *_: object) -> None:
        for library, before in self._before:
            library.swap_worker_info(before)

    def show(self) -> None:
        """Have the frameworks report `info` from now on."""
        self._before = [(each, each.swap_worker_info(info)) for each, info in self._infos.items()]
