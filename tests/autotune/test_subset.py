"""The search, on loaders that run on a made-up clock. tests/test_tune.py uses real ones."""

import json
import math
import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from feedline._tune import candidates, measure

MIB = 1 << 20


class Machine:
    """Workers that each spend `cpu` and `sleep` seconds on a batch, and deliver in bursts."""

    def __init__(self, cores, cpu, sleep=0.0, *, handover=1e-5, noise=0.0, **more):
        self.n_cores, self.cpu, self.sleep, self.handover = cores, cpu, sleep, handover
        self.noise = noise
        self.free, self.startup = more.get("free", 1e12), more.get("startup", 0.01)
        self.now = self.busy = self.trainer = 0.0
        self.tried = []
        self.random = random.Random(0)

    def rate(self, workers):
        """True batches per second."""
        if not workers:
            return 1 / (self.cpu + self.sleep)
        return min(workers / (self.cpu + self.sleep), self.n_cores / self.cpu, 1 / self.handover)

    @contextmanager
    def trial(self, workers, seconds):
        self.tried.append(workers)
        self.workers, self.samples, self.deadline = workers, 0, self.now + seconds
        self.pace = self.random.uniform(1, 1 + self.noise)
        self.now += self.startup * bool(workers)
        yield self

    def pids(self):
        return tuple(range(self.workers))

    def __iter__(self):
        return self

    def __next__(self):
        taken, burst = self.samples // 32, max(1, self.workers)
        if taken % burst == 0:
            self.now += self.pace * burst / self.rate(self.workers)
            self.busy += burst * self.cpu
            if self.workers and self.now > self.deadline:
                self.now = self.deadline
                raise StopIteration
        self.trainer += self.handover
        self.samples += 32
        return np.zeros(8)

    def tune(self, steps=500, seconds=20.0, **options):
        clock = SimpleNamespace(perf_counter=lambda: self.now, thread_time=lambda: self.trainer)
        host = SimpleNamespace(cores=lambda: self.n_cores, spare_memory=lambda: self.free)
        with (
            patch.multiple(candidates, time=clock, Host=lambda: host),
            patch.multiple(measure, time=clock, private_memory=lambda pid: 100 * MIB),
            patch.object(measure, "_cpu_seconds", lambda _: self.busy),
        ):
            return candidates.time_candidates(self.trial, steps=steps, seconds=seconds, **options)


@pytest.mark.parametrize("cores", [1, 2, 6, 12, 48])
def test_computing_gets_a_worker_per_core(cores):
    assert Machine(cores, cpu=0.05).tune().num_workers == cores


def test_the_table_holds_true_rates_despite_bursts_and_start_up():
    machine = Machine(2, cpu=0.001, sleep=0.32, startup=0.3)
    tuning = machine.tune()
    assert len(tuning.table) > 4
    for row in tuning.table:
        assert row.samples_per_second == pytest.approx(32 * machine.rate(row.num_workers))
        assert row.memory == row.num_workers * 100 * MIB


def test_slow_start_up_is_not_held_against_a_count_that_has_few_batches_to_show():
    machine = Machine(2, cpu=1e-4, sleep=0.02, startup=2.0)
    for row in machine.tune(steps=24, max_workers=8).table:
        assert row.samples_per_second == pytest.approx(32 * machine.rate(row.num_workers))


@pytest.mark.parametrize("seconds", [3, 20])
def test_waiting_gets_far_more_workers_than_cores_within_the_budget(seconds):
    tuning = Machine(2, cpu=0.001, sleep=0.32).tune(seconds=seconds, current=2)
    assert tuning.num_workers >= 64
    assert tuning.seconds <= seconds


def test_a_step_gets_about_the_fewest_workers_that_feed_it():
    tuning = Machine(2, cpu=0.001, sleep=0.1).tune(step_time=0.01)
    assert 10 <= tuning.num_workers <= 12
    assert "step of 10 ms" in tuning.reason
    assert tuning.table[0].wait_fraction == pytest.approx(1 - 0.01 / 0.101)


def test_a_slow_step_costs_no_budget_and_needs_one_worker():
    tuning = Machine(8, cpu=0.2).tune(step_time=60.0)
    assert (tuning.num_workers, len(tuning.table)) == (1, 1)
    assert tuning.seconds < 2


def test_no_workers_are_chosen_only_when_allowed_and_clearly_better():
    def choice(cores, cpu, **options):
        return Machine(cores, cpu, handover=1e-4).tune(**options).num_workers

    assert choice(4, 2e-5, allow_inline=True) == 0
    assert choice(4, 2e-5) == 1
    assert choice(1, 0.01, allow_inline=True) == 1  # a tie, until there is a step to overlap
    assert choice(4, 0.001, allow_inline=True, step_time=0.5) == 0


@pytest.mark.parametrize("batch", [1.0, 2.5, 30.0])
def test_the_current_count_stands_when_there_is_no_time_to_know_better(batch):
    tuning = Machine(16, cpu=batch).tune(seconds=3, current=16)
    assert tuning.num_workers == 16
    assert tuning.seconds <= 3


def test_too_many_workers_are_brought_down_and_none_brought_up():
    assert Machine(4, cpu=0.005).tune(seconds=3, current=32).num_workers == 4
    assert Machine(4, cpu=0.005).tune(seconds=3, current=0).num_workers == 4


@pytest.mark.parametrize(
    ("machine", "options", "most"),
    [
        ({}, {"max_workers": 5}, 5),
        ({}, {"max_workers": 5, "current": 9}, 5),
        ({}, {"memory_limit": 1000 * MIB}, 10),
        ({"free": 1000 * MIB}, {}, 10),
        ({}, {"length": 6}, 6),
        ({}, {"steps": 12}, 12),
    ],
)
def test_no_count_beyond_a_limit_is_even_tried(machine, options, most):
    machine = Machine(2, cpu=1e-4, sleep=0.05, **machine)
    machine.tune(**options)
    assert most / 3 < max(machine.tried) <= most


def test_the_result_prints_as_a_table_and_converts_to_json():
    tuning = Machine(2, cpu=0.04).tune()
    assert str(tuning).splitlines()[:4] == [
        "workers   samples/s   cores    memory   batches",
        "      1         800     1.0   100 MiB        34",
        "      2       1,600     2.0   200 MiB       136  <- chosen",
        "      4       1,600     2.0   400 MiB       136",
    ]
    facts = json.loads(json.dumps(tuning.to_dict(), allow_nan=False))
    assert facts["num_workers"] == 2
    assert [row["num_workers"] for row in facts["table"]] == [1, 2, 4]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    cores=st.integers(1, 64),
    cpu=st.floats(2e-4, 0.1),
    sleep=st.just(0.0) | st.floats(0, 0.2),
    step=st.just(0.0) | st.floats(1e-3, 0.1),
)
@example(cores=3, cpu=0.03125, sleep=0.0625, step=0.0)
def test_the_choice_is_near_the_best_with_few_workers_to_spare(cores, cpu, sleep, step):
    machine = Machine(cores, cpu, sleep, noise=0.03)
    tuning = machine.tune(step_time=step, max_workers=128)

    def pace(workers):
        return min(machine.rate(workers), 1 / step if step else math.inf)

    fewest = next(n for n in range(1, 129) if pace(n) >= 0.999 * pace(128))
    assert pace(tuning.num_workers) >= 0.9 * pace(128)
    assert tuning.num_workers <= max(fewest + 1, 1.4 * fewest)
    assert tuning.seconds <= 20
