"""Timings summed over part of the run, and the per-batch figures that follow from them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from feedline._autotune.measures import LoopTiming, TaskTiming

_INSTANT = 1e-7  # This keeps ratios finite where a clock is too coarse to see the work.


@dataclass(slots=True)
class Window:
    """The fields are counts, and sums of seconds. Most properties are per batch."""

    tasks: int = 0
    loaded: int = 0  # batches
    nbytes: int = 0
    wall: float = 0.0
    on_cpu: float = 0.0
    runnable: float = 0.0
    squares: float = 0.0  # of each task's cost per batch, weighted by its batches
    longest_task: float = 0.0
    longest_trip: float = 0.0

    delivered: int = 0  # batches
    deliveries: int = 0
    stepping: float = 0.0
    step_squares: float = 0.0
    waiting: float = 0.0
    blocked: float = 0.0
    handover: float = 0.0
    longest_step: float = 0.0

    whole_epochs: bool = False
    inline: bool = False  # The loop loaded these batches itself.

    def add(self, timings: list[TaskTiming | LoopTiming]) -> None:
        for timing in timings:
            if isinstance(timing, TaskTiming):
                self.tasks += 1
                self.loaded += timing.batches
                self.nbytes += timing.nbytes
                self.wall += timing.wall
                self.on_cpu += timing.cpu
                self.runnable += timing.runnable
                cost = timing.wall - timing.runnable
                self.squares += cost**2 / timing.batches
                self.longest_task = max(self.longest_task, cost)
                self.longest_trip = max(self.longest_trip, timing.round_trip)
            else:
                self.delivered += timing.batches
                self.deliveries += 1
                self.stepping += timing.step
                self.step_squares += timing.step**2 / (timing.batches or 1)
                self.waiting += timing.wait
                self.blocked += timing.blocked
                self.handover += timing.handover + timing.device
                self.longest_step = max(self.longest_step, timing.longest_step)

    def __add__(self, other: Window) -> Window:
        total = Window()
        for name in self.__dataclass_fields__:
            a, b = getattr(self, name), getattr(other, name)
            is_sum = not (name.startswith("longest") or isinstance(a, bool))
            setattr(total, name, a + b if is_sum else max(a, b))
        return total

    @property
    def seconds(self) -> float:
        return self.stepping + self.waiting

    @property
    def cpu(self) -> float:
        return max(_INSTANT, self.on_cpu / self.loaded)

    @property
    def cost(self) -> float:
        """A worker's time if it had a core to itself: computing, and waiting for storage."""
        return max(self.cpu, (self.wall - self.runnable) / self.loaded)

    @property
    def spread(self) -> float:
        """The standard deviation of the cost, as a share of its mean."""
        return math.sqrt(max(0.0, self.squares / self.loaded / self.cost**2 - 1))

    @property
    def error(self) -> float:
        """The standard error of the cost, as a share of it."""
        return self.spread / math.sqrt(self.tasks)

    @property
    def step_error(self) -> float:
        """The standard error of the step, as a share of the period."""
        variance = self.step_squares / self.delivered - (self.stepping / self.delivered) ** 2
        return math.sqrt(max(0.0, variance) / max(1, self.deliveries - 1)) / self.period

    @property
    def batch_bytes(self) -> float:
        return self.nbytes / self.loaded

    @property
    def period(self) -> float:
        """The time from one batch to the next."""
        return max(_INSTANT, self.seconds / self.delivered)

    @property
    def blocked_share(self) -> float:
        return self.blocked / self.delivered / self.period

    def pace(self, inline: bool = False) -> float:
        """The period that the loop would have if its batches were always ready."""
        inline = inline or self.inline
        busy = self.stepping + self.handover if inline else self.seconds - self.blocked
        return max(_INSTANT, busy / self.delivered)
