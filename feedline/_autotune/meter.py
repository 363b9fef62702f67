"""Sums the loader's timings into windows that are long and clean enough to decide on."""

from __future__ import annotations

import math
from collections import deque

from feedline._autotune.measures import LoopTiming, TaskTiming
from feedline._autotune.window import Window

_WINDOW = 0.1  # seconds
# If a device has yet to run some of the steps, a short window makes the loop seem too quick.
_WINDOW_IF_AHEAD = 0.5
_SHORT_EPOCH = 1.0
# If three long steps come within this many batches, they are not pauses.
_RECURRING, _RECURRING_IF_AHEAD = 32, 256


class Meter:
    """Leaves out warm-up, pauses, and the time in which a change is taking effect.

    A short epoch is mostly start and finish, and a stream's workers can't change in mid-epoch. So
    both are judged `by_epoch`: on whole epochs, with nothing left out but pauses.
    """

    def __init__(self) -> None:
        self.by_epoch = False
        self._window = Window()
        self._skip_tasks = self._skip_deliveries = 0  # The window opens after these.
        self._windows_taken = 0  # in this epoch
        self._first_deliveries = 0  # An epoch starts with these, and no pool size speeds them up.

        self._epoch = Window()
        self._first_tasks = Window()  # Workers' first tasks count only if there are no others.
        self._epochs = Window()  # Whole epochs add up here until there are enough to judge.
        self._overrun = math.inf  # After this many seconds, the epoch is not short after all.
        self._changed = False  # Whether this epoch bears the one-off cost of a change.

        self._usual_step, self._batches, self._has_run_ahead = 0.0, 0, False
        self._long_steps: deque[float] = deque([-math.inf] * 2, maxlen=2)  # values of `_batches`

    def add(self, timings: list[TaskTiming | LoopTiming]) -> None:
        """Count these timings, which are in the order of their arrival."""
        in_epoch: list[TaskTiming | LoopTiming] = []
        in_window: list[TaskTiming | LoopTiming] = []
        for timing in timings:
            if isinstance(timing, LoopTiming):
                if loop := self._without_pause(timing):
                    in_epoch.append(loop)
                    if not self._first_deliveries:
                        in_window.append(loop)
                self._first_deliveries = max(0, self._first_deliveries - 1)
                if self._skip_deliveries:
                    self._skip_deliveries -= 1
                    self._window, in_window = Window(), []
            elif timing.batches:
                if timing.first:
                    self._first_tasks.add([timing])
                else:
                    in_epoch.append(timing)
                    in_window.append(timing)
                if self._skip_tasks:
                    self._skip_tasks -= 1
                    self._window, in_window = Window(), []
        self._epoch.add(in_epoch)
        self._window.add(in_window)

    def restart(self, skip_tasks: int | None = None) -> None:
        """Forget the window so far. With `skip_tasks`, open the next after that many tasks."""
        self._window = Window()
        self._skip_tasks = self._skip_tasks if skip_tasks is None else skip_tasks

    def changed(self, tasks: int, deliveries: int = 0) -> None:
        """The settings have changed, but this many tasks and deliveries will show the old ones."""
        self.restart(tasks)
        self._skip_deliveries = max(self._skip_deliveries, deliveries)
        self._epochs, self._changed = Window(), True

    def take(self, workers: int) -> Window | None:
        """Return the window and start another, or return None if it holds too little."""
        if self._epoch.seconds > self._overrun:
            self.by_epoch = False
        window = self._window
        if self._skip_tasks or window.tasks < min(max(2, workers), 8) or window.delivered < 2:
            return None
        if window.seconds < (_WINDOW if window.tasks < 100 else _WINDOW / 5):
            return None
        if self._has_run_ahead and window.seconds < _WINDOW_IF_AHEAD:
            return None
        self._window, self._windows_taken = Window(), self._windows_taken + 1
        return window

    def end_epoch(self, stream: bool) -> Window | None:
        """Return the sum of some whole epochs, if it is time to judge by them."""
        epoch = self._epoch if self._epoch.tasks else self._epoch + self._first_tasks
        short = epoch.seconds < _SHORT_EPOCH
        if self.by_epoch and not (short and self._changed):
            self._epochs += epoch
        # Workers that are started for each epoch may still be starting when it ends.
        self.by_epoch = stream or (epoch.delivered > 0 and (short or not self._windows_taken))
        self._overrun = math.inf if stream else max(2 * epoch.seconds, _SHORT_EPOCH)
        self._changed = False
        epochs = self._epochs
        if not (self.by_epoch and epochs.tasks and epochs.delivered and epochs.seconds > _WINDOW):
            return None
        self._epochs, epochs.whole_epochs = Window(), True
        return epochs

    def begin_epoch(self, workers: int) -> None:
        self._epoch, self._first_tasks = Window(), Window()
        self._windows_taken, self._first_deliveries, self._skip_deliveries = 0, max(1, workers), 0

    def _without_pause(self, loop: LoopTiming) -> LoopTiming | None:
        """Take a pause, such as a checkpoint, out of the timing. None if nothing else is left.

        A step far longer than usual is a pause, unless such steps keep coming. Then the step has
        become slower, or comes in bursts as with gradient accumulation, and it counts. A loop that
        runs ahead of its device pays for many steps at once whenever it waits for a result, so its
        long steps may be further apart.
        """
        self._batches += loop.batches
        self._has_run_ahead |= loop.overlapped > 0
        if loop.longest_step > 5 * self._usual_step + 0.02:
            span = _RECURRING_IF_AHEAD if self._has_run_ahead else _RECURRING
            recurring = self._batches - self._long_steps[0] <= span + loop.batches
            self._long_steps.append(self._batches)
            if not recurring:
                if loop.batches <= 1 or self._has_run_ahead:
                    return None
                usual = max(0.0, loop.step - loop.longest_step) / (loop.batches - 1)
                loop = loop._replace(step=usual * loop.batches, longest_step=usual)
        if loop.batches:
            self._usual_step += (loop.step / loop.batches - self._usual_step) / 8
        return loop
