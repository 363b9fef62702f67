"""One pass over the data, and the iterator through which the training loop gets its batches."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from feedline._devices.converters import Converter
from feedline._loader.monitor import Monitor
from feedline._loader.scheduler import Closed, Scheduler
from feedline._loader.skips import SkipBudget
from feedline._sources.base import TaskQueue
from feedline._system.errors import located
from feedline._system.finalizers import finalizer
from feedline._workers.pool import PendingTask

# What `Converter.begin` returned, an error to raise instead, samples, padding and the queue's mark.
_Staged = tuple[Any, BaseException | None, int, int, Any]

_BRIEF = 0.003  # Inline, the loop's timings are reported no more often than this.
_PATIENCE = 5.0  # Seconds that close() waits for another thread's next(), which then does the job.


@dataclass
class Tally:
    """How far a pass has got. The engine can keep this without keeping the pass's workers."""

    batches: int = 0
    is_complete: bool = False
    is_read_ahead: bool = False  # A trainer takes each batch before its loop needs it.


class Epoch:
    """Takes batches from the queue, converts them for the framework, and times the loop.

    A batch is "staged" from when it has been decoded until the loop gets it.
    """

    def __init__(
        self,
        queue: TaskQueue,
        scheduler: Scheduler,
        monitor: Monitor,
        converter: Converter,
        on_end: Callable[[Epoch, bool], None],
    ) -> None:
        self.queue, self.scheduler = queue, scheduler
        self.progress: Any = None
        self.padding = self.samples = 0
        self.tally = Tally()
        self._monitor, self._converter, self._on_end = monitor, converter, on_end
        self._device = monitor.device
        monitor.recorder.context.copies_to = converter.copies_to
        self._skips = SkipBudget(monitor.recorder)
        self._staged: deque[_Staged] = deque()
        self._ended: type[BaseException] | None = None  # What next() raises from now on.
        self._failed = False  # The last item staged is an error that nothing may follow.
        self._lock, self._in_next = threading.RLock(), False
        self._pid = os.getpid()
        self._left: float | None = None  # when the loop last got a batch
        self._batches = self._reported_samples = 0
        self._step = self._longest_step = self._wait = self._unpacking = self._converting = 0.0

    def next(self) -> Any:
        batch, error = self._guarded(self._deliver)
        if error is None:
            return batch
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.

    def show_progress(self, total: int | None, rank: int) -> None:
        from tqdm.auto import tqdm

        done = 0 if total is None or self.queue.steps is None else total - self.queue.steps
        name = f"epoch {self.queue.key.epoch}"
        self.progress = tqdm(desc=name, total=total, initial=done, unit="batch", disable=rank > 0)

    def is_spent(self) -> bool:
        """Whether no batch is left. It may have to wait for the next one to find out."""
        return self._ended is not None or not self._guarded(self._stage_ahead)

    def take_own_copy(self) -> None:
        """Go on with a copy of the dataset, because another pass is about to change it."""
        with self._lock:
            if self._ended is None and not self._in_next:
                self.scheduler.take_own_copy()

    def close(self) -> None:
        """End the epoch. This is safe in any thread, and in a signal handler."""
        if self._ended is not None or os.getpid() != self._pid:
            return
        self.scheduler.closing = True
        if self._lock.acquire(timeout=_PATIENCE):
            try:
                if not self._in_next:
                    self._end(complete=False)
            finally:
                self._lock.release()

    def _guarded(self, action: Callable[[float], Any]) -> Any:
        with self._lock:
            if self._ended is not None:
                raise self._ended
            try:
                self._in_next = True
                outcome = action(perf_counter())
                if self._ended is None and self.scheduler.closing:
                    self._end(complete=False, trusted=False)
                return outcome
            except BaseException:
                # A timeout or an interrupt may have struck anywhere, even with a batch in hand.
                self._end(complete=False, trusted=False)
                raise
            finally:
                self._in_next = False

    def _end(self, complete: bool, trusted: bool = True) -> None:
        """Unless the workers' state is `trusted`, they aren't kept for the next epoch."""
        if self._ended is not None:
            return
        try:
            self._ended = StopIteration if complete else Closed
            self.tally.is_complete = complete
            self._report_loop(perf_counter())
            self._staged.clear()
            if self.progress is not None:
                self.progress.close()
            if not trusted:
                self.scheduler.close()
            self.scheduler.end(complete)
        except BaseException:
            self.scheduler.close()
            raise
        finally:
            self._on_end(self, complete)

    def _deliver(self, entered: float) -> tuple[Any, BaseException | None]:
        """The next batch, or what to raise in its place."""
        if self._left is not None:
            step = entered - self._left
            self._step += step
            if step > self._longest_step:
                self._longest_step = step
        device = self._device
        is_running = device.queued_work(entered, "delivery") if device.is_watched else None
        stocked = len(self._staged) > self._converter.ahead
        if stocked and self._batches >= self._monitor.batches_per_timing:
            self._report_loop(entered)
        if not (stocked or self._stage_ahead(entered)):
            self._wait += perf_counter() - entered
            self._end(complete=True)
            return None, StopIteration()
        begun, error, samples, self.padding, mark = self._staged.popleft()
        if error is not None:
            self._left = None
            if self._failed and not self._staged:
                self._end(complete=False)
            return None, error
        before = perf_counter()
        batch = self._converter.finish(begun)
        if is_running is not None:
            device.was_busy_at_delivery = is_running()
        if self.progress is not None:
            self.progress.update()
        self._batches += 1
        self.tally.batches += 1
        self.samples += samples
        self._left = now = perf_counter()
        self._converting += now - before
        self._wait += now - entered
        # This comes last, so that a checkpoint after an interrupt has the batch still to come.
        self.queue.commit(mark)
        return batch, None

    def _stage_ahead(self, now: float) -> bool:
        """Wait for one item, and stage as many more as the converter wants. False at the end."""
        queue, staged = self.queue, self._staged
        while not staged:
            pending = queue.ready()
            if pending is None or not pending.taken:  # Within a task there is nothing to schedule.
                if self._step + self._wait > _BRIEF or self._monitor.tuner.settings.workers:
                    self._report_loop(now)
                if (pending := self.scheduler.wait_for_task()) is None:
                    self._skips.finish()
                    return False
            self._stage(pending)
            if self._monitor.burst > 1 and not self._converter.ahead:
                self._stage_burst()
        while len(staged) <= self._converter.ahead and not self._failed:
            if (pending := queue.ready()) is None or not pending.taken:
                self._report_loop(now)
                pending = self.scheduler.poll()
            if pending is None:
                break
            self._stage(pending)
        return True

    def _stage_burst(self) -> None:
        """Decode more batches now: after a step, the cold caches would make it far slower."""
        for _ in range(self._monitor.burst - 1):
            if self._failed or (pending := self.queue.ready()) is None:
                return
            if not (pending.taken or self._monitor.burst_spans_tasks):
                return
            self._stage(pending)

    def _stage(self, pending: PendingTask) -> None:
        (packed, samples, metadata), padding, mark = self.queue.take(pending)
        if pending.taken == 1:
            self.scheduler.refill()
        self._skips.loaded += samples
        if metadata is not None:
            self._skips.loaded += metadata.loaded
            if metadata.skipped:
                self._skips.add(metadata.skipped)
            if metadata.error is not None or not samples:
                if (error := metadata.error) is not None:
                    metadata.error = None  # This avoids a cycle through the error's traceback.
                    self._failed = metadata.last
                    self._staged.append((None, error, 0, 0, None))
                return
        start = opened = perf_counter()
        try:
            batch, opened = pending.encoded.open(packed), perf_counter()
            begun = self._converter.begin(batch)
        except Exception as error:
            where = f"while handing over batch {pending.task.start + pending.taken - 1}"
            self._staged.append((None, located(error, where), 0, 0, None))
        else:
            self._staged.append((begun, None, samples, padding, mark))
        self._unpacking += opened - start
        self._converting += perf_counter() - opened

    def _report_loop(self, now: float) -> None:
        if not self._batches:
            return
        scheduler, overlapped = self.scheduler, self.scheduler.overlapped
        copying = self._converting if self._converter.copies_to else 0.0
        handover = self._unpacking + self._converting - copying
        if self._device.was_busy_at_delivery:  # Then it was also busy during our own work.
            handover = copying = 0.0
            overlapped = max(0.0, self._wait - scheduler.blocked - scheduler.loading)
        timing = (  # These are the fields of a `LoopTiming`.
            self._batches,
            self.samples - self._reported_samples,
            self._step + overlapped,
            self._longest_step,
            max(0.0, self._wait - overlapped),
            scheduler.blocked,
            handover,
            copying,
            overlapped,
        )
        self._batches, self._reported_samples = 0, self.samples
        self._step = self._longest_step = self._wait = self._unpacking = self._converting = 0.0
        scheduler.blocked = scheduler.loading = scheduler.overlapped = 0.0
        self._monitor.timings.append((now, None, timing))


class BatchIterator(Iterator[Any]):
    """What `iter(loader)` returns. It closes its epoch when the loop drops it, as `break` does."""

    def __init__(self, epoch: Epoch, length: Callable[[], int]) -> None:
        self._epoch, self._length = epoch, length
        self._next = epoch.next  # A loader may wrap this.
        self._finalizer = finalizer(epoch.close)

    def __next__(self) -> Any:
        step = self._next
        del self  # Otherwise an exception's traceback would keep the workers alive.
        return step()

    def __len__(self) -> int:
        """The number of batches in a whole epoch, as the frameworks' iterators give it."""
        return self._length()

    def __bool__(self) -> bool:
        return True
