"""What the trainer and a worker process say to each other.

Requests and replies travel as plain tuples. Pickle imports every class that it meets, and when a
step has left the caches cold that is most of what a message costs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from feedline._autotune.measures import TaskTiming
from feedline._workers.tasks import Result, Task

Plain = tuple[Any, ...]


class Hello(NamedTuple):
    pid: int
    ready: bool


class Request(NamedTuple):
    task: Task
    workers: int
    slot: int
    capacity: int

    def to_plain(self) -> Plain:
        keys, serials, shape = self.task.keys, self.task.serials, None
        if isinstance(keys, np.ndarray) and keys.dtype == np.int64:
            keys, shape = keys.tobytes(), keys.shape
        task = self.task._replace(keys=keys, serials=None)  # type: ignore[arg-type]
        bounds = serials.start, serials.stop, serials.step
        return tuple(task), shape, bounds, self.workers, self.slot, self.capacity

    @classmethod
    def from_plain(cls, plain: Plain) -> Request:
        fields, shape, bounds, workers, slot, capacity = plain
        task = Task(*fields)
        keys: Any = task.keys
        if shape is not None:
            keys = np.ndarray(shape, np.int64, keys)
        return cls(task._replace(keys=keys, serials=range(*bounds)), workers, slot, capacity)


class Reply(NamedTuple):
    result: Result
    used: int
    capacity: int
    data: bytearray | None  # In place of a slot.

    def to_plain(self) -> Plain:
        items, timing, finished, findings = self.result
        figures = None if timing is None else tuple(timing)
        return items, figures, finished, findings, self.used, self.capacity, self.data

    @classmethod
    def from_plain(cls, plain: Plain) -> Reply:
        items, figures, finished, findings, used, capacity, data = plain
        timing = None if figures is None else TaskTiming(*figures)
        return cls(Result(items, timing, finished, findings), used, capacity, data)
