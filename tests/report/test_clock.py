"""Brief inline tasks are timed together, and nothing is lost by it."""

import pytest

from feedline._workers import clock


@pytest.fixture
def timed(monkeypatch):
    """Runs tasks of the given seconds, half of each on the CPU, and returns what is reported."""
    now = [0.0]
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    monkeypatch.setattr(clock, "thread_time", lambda: now[0] / 2)

    def run(durations, merges=True):
        watch, reported = clock.TaskClock(merges), []
        for seconds in durations:
            watch.start(float)
            now[0] += seconds
            reported.append(watch.stop(float, 1, 8, 100))
            now[0] += 0.5  # the trainer's step
        return [figures for figures in reported if figures]

    return run


def test_brief_tasks_are_reported_together_and_add_up(timed):
    reported = timed([1e-4] * 384)
    assert len(reported) < 80
    totals = [sum(column) for column in zip(*reported, strict=True)]
    assert totals == pytest.approx([384, 384 * 8, 38_400, 0.0384, 0.0192, 0])


def test_a_slow_task_is_reported_at_once_and_those_after_it_singly(timed):
    *_, slow, following = timed([1e-4] * 70 + [0.3, 1e-4])
    assert slow[3] == pytest.approx(0.3006)
    assert following[0] == 1


def test_a_workers_tasks_are_never_merged(timed):
    assert len(timed([1e-4] * 200, merges=False)) == 200
