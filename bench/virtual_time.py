"""A clock that jumps from one event to the next, and resources that are shared under it."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

Call = Callable[[], object]
Wait = float | Callable[[Call], object]  # a delay, or a function that is given the wake-up call


class _Stopped(BaseException):
    """Unwinds a thread when its clock is closed."""


class Clock:
    """Runs generators, which yield a `Wait`, and ordinary code, which calls `wait`.

    Ordinary code gets a thread. Only one thread runs at a time, so a run can be repeated exactly.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Call]] = []
        self._order = itertools.count()
        self._threads: dict[threading.Thread, Any] = {}  # each with the lock that it sleeps on
        self._running = _held_lock()
        self._caller = self._running
        self._error: BaseException | None = None
        self._is_closed = False

    def after(self, delay: float, call: Call) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._order), call))

    def start(self, generator: Iterator[Wait]) -> None:
        def resume() -> None:
            if (wait := next(generator, None)) is not None:
                self._call_after(wait, resume)

        self.after(0, resume)

    def start_thread(self, endless: Call) -> None:
        def main() -> None:
            lock.acquire()
            try:
                if not self._is_closed:
                    endless()
            except _Stopped:
                pass
            except BaseException as error:
                self._error, self._running = error, self._caller
                self._caller.release()

        lock, thread = _held_lock(), threading.Thread(target=main, daemon=True)
        self._threads[thread] = lock
        thread.start()
        self.after(0, lambda: setattr(self, "_running", lock))

    def wait(self, wait: Wait) -> None:
        """Let time pass. If an event wakes another thread first, that thread takes over."""
        if self._is_closed:
            return
        own, self._running = self._running, None
        self._call_after(wait, lambda: setattr(self, "_running", own))
        while self._running is None:
            self.now, _, call = heapq.heappop(self._events)
            call()
        if self._running is not own:
            self._running.release()
            own.acquire()
        if self._is_closed:
            raise _Stopped
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._is_closed = True
        while self._threads:
            thread, lock = self._threads.popitem()
            lock.release()
            thread.join()

    def _call_after(self, wait: Wait, call: Call) -> None:
        if callable(wait):
            wait(call)
        else:
            self.after(wait, call)


def _held_lock() -> Any:
    lock = threading.Lock()
    lock.acquire()
    return lock


class Shared:
    """A resource whose users all slow down alike once they want more than there is.

    Args:
        places: How many users it can serve at once. The others wait for their turn.
        speed: The work that it does in a second, given the number that it is serving.
        quota: The seconds of service that it gives in a second. As in a cgroup, everyone stops
            once a tenth of that is used up, until the tenth of a second is over.
    """

    def __init__(
        self,
        clock: Clock,
        places: float,
        speed: Callable[[float], float] = float,
        quota: float = math.inf,
    ) -> None:
        self.places = places
        self._clock, self._speed, self._quota = clock, speed, quota
        self._jobs: list[tuple[float, int, float, Call]] = []  # ordered by `_done` at their end
        self._demand = self._done = self._served = self._updated = 0.0
        self._allowance, self._version = math.inf, 0
        if quota < math.inf:
            self._begin_period()

    def use(self, seconds: float, units: float = 1) -> Wait:
        """Wait for work that would take this long if nobody else were using the resource."""

        def join(resume: Call) -> None:
            self._update()
            self._demand += units
            heapq.heappush(self._jobs, (self._done + seconds, self._version, units, resume))
            self._plan()

        return join if units and seconds and self.places < math.inf else seconds

    def served(self) -> float:
        """The CPU clock of a user who has been here all along. It stops while the user waits."""
        self._update()
        return self._served

    def _serving(self) -> float:
        return min(self._demand, self.places) if self._allowance > 1e-9 else 0

    def _update(self) -> None:
        seconds, self._updated = self._clock.now - self._updated, self._clock.now
        if seconds and (serving := self._serving()):
            self._done += seconds * self._speed(serving) / self._demand
            self._served += seconds * serving / self._demand
            self._allowance -= seconds * serving

    def _plan(self) -> None:
        self._version = version = self._version + 1
        if serving := self._serving():
            finish = max(0, self._jobs[0][0] - self._done) * self._demand / self._speed(serving)
            stop = self._allowance / serving
            event = self._finish if finish <= stop else self._update
            self._clock.after(min(finish, stop), lambda: version == self._version and event())

    def _finish(self) -> None:
        self._update()
        *_, units, resume = heapq.heappop(self._jobs)
        self._demand -= units
        self._plan()
        resume()

    def _begin_period(self) -> None:
        self._update()
        self._allowance = self._quota / 10
        self._plan()
        self._clock.after(0.1, self._begin_period)
