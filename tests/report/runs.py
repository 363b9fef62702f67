"""Recorders fed with made-up runs whose true figures are known."""

import time

from feedline._autotune.measures import Choices, LoopTiming, PoolState, Settings, TaskTiming
from feedline._report import Recorder

MIB = 1 << 20


def task(wall=0.01, **changes):
    timing = TaskTiming(1, 32, 1000, wall, wall, 0.0, wall * 0.9, wall * 0.1, 0.0, None, False)
    return timing._replace(**changes)


def loop(step=0.01, wait=0.0, **changes):
    return LoopTiming(1, 32, step, step, wait, wait, 0.0, 0.0)._replace(**changes)


class Script:
    """Plays batches into a recorder on a clock of its own."""

    def __init__(self, running=2, kind="process", **choices):
        self.recorder = Recorder(Choices(kinds=(kind,), **choices))
        self.running = running
        self.recorder.decided(Settings(kind, running, 2 * running, 1), "to start with")
        self.now = time.perf_counter()
        self.recorder.begin_epoch(self.now, 0)

    def play(self, batches, task, loop):
        for batch in range(batches):
            self.now += loop.step + loop.wait
            self.recorder.task_done(self.now, batch % max(self.running, 1), task)
            self.recorder.delivered(self.now, loop)
        return self

    def review(self, worker_bytes=None, limit=None, slot_bytes=0):
        pool = PoolState(self.running, 0, (), slot_bytes)
        self.recorder.reviewed(pool, worker_bytes, limit)
        return self

    def report(self):
        return self.recorder.report()
