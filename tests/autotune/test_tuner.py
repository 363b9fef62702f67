"""The tuner's contract with the scheduler."""

import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.simulator import MB, Machine, Work
from feedline._autotune import host
from feedline._autotune.budget import Budget
from feedline._autotune.measures import Choices, LoopTiming, PoolState, Settings, TaskTiming
from feedline._autotune.prefetch import Prefetch
from feedline._autotune.tuner import Tuner
from feedline._autotune.window import Window

ANY_KIND = ("inline", "thread", "process")


class Host:
    def cores(self):
        return 8

    def has_other_ranks(self):
        return False

    def spare_memory(self):
        return 4096 * MB

    def memory_share(self):
        return 8192 * MB

    def open_files(self):
        return 1024

    def worker_bytes(self, pids, urgent):
        return 50 * MB if pids else None


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        (Choices(("process",)), ("process", 2, 4, 1)),
        (Choices(ANY_KIND), ("inline", 0, 1, 1)),
        (Choices(("inline",), workers=4), ("inline", 0, 1, 1)),
        (Choices(("process",), workers=0), ("inline", 0, 1, 1)),
        (Choices(ANY_KIND, workers=3, prefetch_factor=5), ("process", 3, 15, 1)),
        (Choices(("thread",), max_workers=1), ("thread", 1, 2, 1)),
        (Choices(ANY_KIND, lanes=1), ("process", 1, 2, 1)),
    ],
)
def test_the_first_settings_follow_the_choices_and_are_announced(choices, expected):
    told = []
    tuner = Tuner(choices, lambda settings, reason: told.append(settings), Host())
    assert told == [tuner.settings] == [Settings(*expected)]


@pytest.mark.parametrize(
    ("choices", "pool"),
    [
        (Choices(("inline",)), ("inline", 0)),
        (Choices(("process",), workers=3), ("process", 3)),
        (Choices(("process",), max_workers=5), ("process", 5)),
    ],
)
def test_restricted_choices_hold_from_then_on(choices, pool):
    machine = Machine(Work(io=0.1, step=0.005))
    machine.run(2)
    machine.rank.monitor.restrict("because", **vars(choices))
    assert machine.rank.reasons[-1][2] == "because"
    assert machine.rank.pools[-1] == pool
    assert machine.run(5).workers == [pool[1]]


def test_local_ranks_split_the_cores_and_the_memory(monkeypatch):
    monkeypatch.setattr(host.machine, "affinity", lambda: 12)
    monkeypatch.setattr(host.machine, "cpu_quota", lambda: 96)
    monkeypatch.setattr(host.machine, "memory_limit", lambda: 10_000 * MB)
    monkeypatch.setattr(host.machine, "available_memory", lambda: 9000 * MB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert (host.Host().cores(), host.Host().spare_memory()) == (1.5, 1000 * MB)


seconds = st.sampled_from([0.0, 1e-9, 1e-5, 1e-3, 0.05, 0.4, 3600.0])
timings = st.tuples(
    st.sampled_from([0, 1, 1, 7]),  # batches
    st.sampled_from([0, 100, 8192 * MB]),
    st.lists(seconds, min_size=6, max_size=6),
    st.integers(1, 40),  # repeats
    st.booleans(),  # whether an epoch begins
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.builds(
        Choices,
        kinds=st.sampled_from([ANY_KIND, ("process",), ("thread",), ("inline", "process")]),
        prefetch_factor=st.none() | st.integers(1, 4),
        max_workers=st.none() | st.integers(1, 9),
        memory_limit=st.sampled_from([None, 1, 300 * MB]),
        max_group=st.none() | st.integers(1, 4),
        lanes=st.none() | st.integers(1, 9),
    ),
    st.lists(timings, min_size=4, max_size=20),
    st.sampled_from([None, 0, 1, 1000]),
)
def test_no_timings_however_odd_lead_outside_the_choices(choices, script, steps):
    tuner, now = Tuner(choices, lambda settings, reason: None, Host()), 0.0
    tuner.begin_epoch(now, steps)
    for batches, nbytes, (wall, cpu, runnable, step, own, blocked), repeats, new_epoch in script:
        if new_epoch:
            tuner.begin_epoch(now, steps)
        for _ in range(repeats):
            pool, now = tuner.settings[:2], now + step + own + blocked
            tuner.task_done(
                TaskTiming(batches, batches, nbytes, wall, cpu, runnable, 0, 0, 0, None, False)
            )
            tuner.delivered(LoopTiming(batches, batches, step, step, own + blocked, blocked, 0, 0))
            tuner.review(now, PoolState(pool[1], 0, tuple(range(pool[1])), nbytes))

            kind, workers, depth, group = tuner.settings
            assert tuner.due > now
            assert kind in choices.kinds
            assert (workers == 0) == (kind == "inline")
            assert workers <= min(choices.max_workers or 256, choices.lanes or 256)
            assert depth >= max(1, workers)
            assert 1 <= group <= (choices.max_group or 256)
            assert not choices.lanes or (kind, workers) == pool


def test_windows_are_never_queued_as_deeply_as_the_small_tasks_before_them():
    def window(batches, inline):
        seconds, timings = 1e-3 * batches, Window(inline=inline)
        task = TaskTiming(batches, 1, batches << 17, 0.4, 0.4, 0, 0.4, 0, 0, None, False)
        timings.add([task, LoopTiming(batches, 1, seconds, 1e-3, seconds, seconds, 0, 0)])
        return timings

    prefetch = Prefetch(Budget(Choices(ANY_KIND, own_groups=True), cores=8))
    settings = Settings("inline", 0, 1, 8)
    for _ in range(100):
        prefetch.observe(window(8, inline=True))
    for _ in range(3):
        settings, _ = prefetch.fit("process", 2, settings)
        assert settings.depth == 3
        prefetch.observe(window(500, inline=False))


def test_the_loop_does_not_wait_again_for_memory_that_was_slow_to_measure(monkeypatch):
    may_finish, threads = threading.Event(), []

    def private_memory(pid):
        threads.append(threading.current_thread())
        return 100 if len(threads) == 1 else 200 * may_finish.wait(30)

    monkeypatch.setattr(host.machine, "private_memory", private_memory)
    monkeypatch.setattr(host, "_SLOW", -1)
    measured = host.Host()
    assert [measured.worker_bytes((1,), urgent=True) for _ in range(2)] == [100, 100]
    may_finish.set()
    while len(threads) < 2:
        time.sleep(0.001)
    threads[1].join()
    assert measured.worker_bytes(()) == 200


def test_a_pool_grows_by_a_few_workers_at_a_time_and_reaches_its_size():
    machine, sizes = Machine(Work(io=0.1), cores=8, max_workers=64), set()
    for _ in range(100):
        machine.run(0.01)
        sizes.add(machine.rank.pool.size)
    assert machine.rank.pools == [("process", 2), ("process", 64)]
    assert {2, 64} < sizes
