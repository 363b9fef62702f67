"""Cuts the stream of timings into windows that are fit to decide on."""

from __future__ import annotations

import math
from collections import deque

from feedline._autotune.measures import LoopTiming, TaskTiming
from feedline._autotune.window import Window

_WINDOW = 0.1  # seconds
_SHORT_EPOCH = 1.0


class Meter:
    """Leaves out warm-up, pauses, and the stretch in which a change is taking effect.

    Short epochs are mostly start and finish, and a stream's workers can't change in mid-epoch, so
    both are judged `by_epoch`: on whole epochs, with nothing left out but pauses.
    """

    def __init__(self) -> None:
        self.by_epoch = False
        self._pauses = _Pauses()
        self._window = Window()
        self._stale = 0  # tasks to pass over before the window opens
        self._backlog = 0  # and deliveries
        self._taken = 0  # windows in this epoch
        self._filling = 0  # deliveries left in an epoch's first wave, which no count speeds up

        self._epoch = Window()
        self._firsts = Window()  # workers' first tasks, used only if there are no others
        self._epochs = Window()  # whole ones, until there are enough to judge
        self._overrun = math.inf  # seconds after which this epoch is not a short one after all
        self._paying = False  # whether this epoch bears the one-off cost of a change

    def task_done(self, task: TaskTiming) -> None:
        if not task.batches:
            return
        (self._firsts if task.first else self._epoch).add_task(task)
        if self._stale:
            self.skip(self._stale - 1)
        elif not task.first:
            self._window.add_task(task)

    def delivered(self, timing: LoopTiming) -> None:
        if loop := self._pauses.without(timing):
            self._epoch.add_loop(loop)
            if not self._filling:
                self._window.add_loop(loop)
        self._filling = max(0, self._filling - 1)
        if self._backlog:
            self._backlog -= 1
            self.restart()

    def skip(self, tasks: int) -> None:
        """Starts the window afresh, after this many more tasks."""
        self._window, self._stale = Window(), tasks

    def restart(self) -> None:
        """Forgets the window so far."""
        self._window = Window()

    def changed(self, tasks: int, backlog: int = 0) -> None:
        """The settings changed, and this many tasks will still show the old ones.

        The loop will go on waiting, whatever the new ones, until `backlog` tasks are delivered.
        """
        self.skip(tasks)
        self._backlog = max(self._backlog, backlog)
        self._epochs, self._paying = Window(), True

    def take(self, workers: int) -> Window | None:
        """The window, if it has seen enough."""
        if self._epoch.seconds > self._overrun:
            self.by_epoch = False
        window = self._window
        if self._stale or window.tasks < min(max(2, workers), 8) or window.delivered < 2:
            return None
        if window.seconds < (_WINDOW if window.tasks < 100 else _WINDOW / 5):
            return None
        self._window, self._taken = Window(), self._taken + 1
        return window

    def next_epoch(self, stream: bool) -> Window | None:
        """Closes the last epoch. Returns whole epochs, if it is time to judge by them."""
        epoch = self._epoch if self._epoch.tasks else self._epoch + self._firsts
        short = epoch.seconds < _SHORT_EPOCH
        if self.by_epoch and not (short and self._paying):
            self._epochs += epoch
        # Workers that are remade each epoch may still be starting when it ends.
        self.by_epoch = stream or (epoch.delivered > 0 and (short or not self._taken))
        self._overrun = math.inf if stream else max(2 * epoch.seconds, _SHORT_EPOCH)
        self._paying = False
        epochs = self._epochs
        if not (self.by_epoch and epochs.tasks and epochs.delivered and epochs.seconds > _WINDOW):
            return None
        self._epochs, epochs.whole_epochs = Window(), True
        return epochs

    def begin(self, workers: int) -> None:
        self._epoch, self._firsts, self._taken, self._filling = Window(), Window(), 0, workers
        self._backlog = 0


class _Pauses:
    """Takes compilation, checkpoints and evaluation out of the loop's step time.

    A step far longer than usual is a pause, unless such steps keep coming: then the step has
    become slower, or comes in bursts as with gradient accumulation, and it counts.
    """

    def __init__(self) -> None:
        self._usual = 0.0
        self._batches = 0
        self._long_at: deque[float] = deque([-math.inf] * 2, maxlen=2)

    def without(self, loop: LoopTiming) -> LoopTiming | None:
        """The same timing less any pause, or None if nothing else is left of it."""
        self._batches += loop.batches
        if loop.longest_step > 5 * self._usual + 0.02:
            recurring = self._batches - self._long_at[0] <= 32 + loop.batches
            self._long_at.append(self._batches)
            if not recurring:
                if loop.batches <= 1:
                    return None
                usual = max(0.0, loop.step - loop.longest_step) / (loop.batches - 1)
                loop = loop._replace(step=usual * loop.batches, longest_step=usual)
        if loop.batches:
            self._usual += (loop.step / loop.batches - self._usual) / 8
        return loop
