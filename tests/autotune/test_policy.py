"""The tuner on simulated machines. All times are simulated, so none of this depends on a clock."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import hosts
from bench.simulator import MB, Machine, Rank, Work

MACHINES = [(2, 1), (2, 2), (8, 2), (16, 1), (64, 8), (256, 1)]


def allowed(fewest):
    return max(fewest + 1, int(1.25 * fewest))


def fewest_that_feed(cost, step):
    return math.ceil(0.98 * cost / step)


def rate_with(workers, work, seconds=4, **machine):
    with Machine(work, num_workers=workers, **machine) as fixed:
        fixed.run(seconds / 4)
        return fixed.run(seconds).rate


def changes(stretch):
    return len(stretch.workers) - 1


@pytest.mark.parametrize(("cores", "ranks"), MACHINES)
def test_computing_gets_each_ranks_share_of_the_cores_and_no_more(cores, ranks):
    machine = Machine(Work(cpu=0.2, start=0.004), cores, ranks)
    share = math.ceil(cores / ranks)
    machine.run(max(3, 50 * 0.2 * ranks / cores))
    assert machine.run(3).rate > 0.9 * cores / ranks / 0.2
    for rank in machine.ranks:
        assert max(workers for _, workers in rank.pools) == rank.tuner.settings.workers == share
        assert rank.tuner.limit == "cores"


@pytest.mark.parametrize(("cores", "ranks"), MACHINES)
def test_waiting_gets_the_fewest_workers_that_feed_the_loop_whatever_the_cores(cores, ranks):
    machine = Machine(Work(cpu=0.001, io=0.4, step=0.02), cores, ranks, seed=cores + ranks)
    machine.run(6 if ranks == 1 else 14)  # Ranks grow by doubling.
    assert machine.run(3).blocked < 0.02
    for rank in machine.ranks:
        assert 18 <= rank.tuner.settings.workers <= allowed(20)
        assert rank.tuner.limit is None


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    need=st.floats(0.05, 30),
    step=st.floats(0.01, 0.1),
    waiting=st.sampled_from([0.0, 0.5, 0.99]),
    noise=st.floats(0.01, 0.15),
    seed=st.integers(0, 1000),
)
def test_any_loop_that_can_be_fed_is_fed_by_few_and_then_left_alone(
    need, step, waiting, noise, seed
):
    cost = need * step
    work = Work(cpu=cost * (1 - waiting), io=cost * waiting, step=step, noise=noise)
    machine = Machine(work, cores=64, seed=seed)
    machine.run(10 + 6 * cost)
    later = machine.run(20)
    assert later.blocked < 0.02
    assert later.workers[-1] <= allowed(fewest_that_feed(cost, step))
    assert changes(later) <= 3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("before", "after"), [(0.03, 0.3), (0.3, 0.03)])
def test_a_tenfold_change_in_latency_is_followed_within_ten_seconds(before, after, seed):
    machine = Machine(Work(cpu=0.0005, io=before, step=0.01), cores=2, seed=seed)
    machine.run(8 + seed / 3)
    machine.run(10, io=after)
    later = machine.run(5)
    assert later.blocked < 0.02
    assert max(later.workers) <= allowed(fewest_that_feed(after, 0.01))


@pytest.mark.parametrize(
    "case",
    [
        hosts.Case("plain", "fed", 96, 8),
        hosts.Case("hyperthreads", "computing", 32, 1),
        hosts.Case("memory-bound", "computing", 32, 1),
        hosts.Case("throttled", "storage", 32, 1),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def test_large_hosts_get_nearly_the_best_rate_from_few_workers_within_three_seconds(case):
    result = hosts.outcome(case)
    assert result.is_met, result


def test_ranks_that_wait_for_each_other_all_follow_a_slowdown():
    machine = Machine(Work(cpu=0.001, io=0.06, step=0.02), cores=32, ranks=4)
    fed = machine.run(6).rate
    machine.run(10, io=0.3)
    assert machine.run(3).rate > 0.95 * fed


def test_a_cache_that_warms_gives_back_the_workers_beyond_the_cores():
    machine = Machine(Work(cpu=0.02, io=0.3), cores=4)
    assert machine.run(5).workers[-1] > 60
    assert machine.run(8, io=0).workers[-1] == 4


@pytest.mark.parametrize("thread_safe", [False, True])
def test_a_slow_step_gets_one_worker(thread_safe):
    machine = Machine(Work(cpu=0.01, step=0.5), cores=64, thread_safe=thread_safe)
    machine.run(8)
    assert machine.run(30).workers == [1]
    assert machine.rank.tuner.settings.depth == 2


def test_cheap_arrays_stay_inline():
    machine = Machine(Work(cpu=8e-6, step=1e-4), thread_safe=True)
    assert machine.run(3).workers == [0]


def test_workers_are_let_go_when_loading_becomes_cheaper_than_handing_over():
    machine = Machine(Work(cpu=8e-6, io=0.01, step=0.002), thread_safe=True)
    assert machine.run(3).workers[-1] > 4
    assert machine.run(6, io=0).workers[-1] == 0


@pytest.mark.parametrize(
    ("work", "kind"),
    [
        (Work(cpu=0.02, step=0.005), "process"),
        (Work(cpu=0.0005, io=0.1, step=0.005), "thread"),
        (Work(cpu=0.01, io=0.02, step=0.003), "process"),  # waits, but the GIL would cap it
    ],
)
def test_a_thread_safe_dataset_gets_the_kind_that_suits_it(work, kind):
    machine = Machine(work, thread_safe=True)
    machine.run(4)
    assert machine.run(4).blocked < 0.02
    assert machine.rank.tuner.settings.kind == kind


def test_threads_that_only_queue_for_the_gil_are_not_taken_for_slow_storage():
    machine = Machine(Work(cpu=0.01), worker_mode="thread")
    machine.run(8)
    assert machine.rank.tuner.settings.workers <= 2


def test_saturated_storage_is_not_flooded():
    machine = Machine(Work(cpu=0.001, io=0.1, storage=12))
    machine.run(15)
    assert machine.run(10).rate > 0.95 * 120
    assert machine.rank.tuner.settings.workers <= 24
    assert changes(machine.run(60)) <= 6


@pytest.mark.parametrize("cores", [2, 4, 16])
def test_a_step_that_needs_the_cores_keeps_them(cores):
    work = Work(cpu=0.008 * cores, step=0.02, step_cores=cores, step_penalty=2 / cores)
    machine = Machine(work, cores)
    machine.run(8)
    best = max(rate_with(n, work, 10, cores=cores) for n in range(1, cores + 1))
    assert machine.run(20).rate > 0.95 * best


@pytest.mark.parametrize("seed", range(3))
def test_stragglers_are_hidden_by_depth_and_not_by_workers(seed):
    machine = Machine(Work(cpu=2e-4, stragglers=0.08, step=0.005), cores=2, seed=seed)
    machine.run(8)
    later = machine.run(10)
    assert later.rate > 0.95 / 0.005
    assert later.workers[-1] <= 12
    assert machine.rank.tuner.settings.depth >= 0.3 / 0.005


def test_with_a_fixed_prefetch_factor_stragglers_take_more_workers():
    work = Work(cpu=2e-4, stragglers=0.08, step=0.005)
    machine = Machine(work, cores=2, prefetch_factor=4)
    machine.run(5)
    assert machine.run(5).rate > 0.9 / 0.005
    assert all(s.depth == 4 * s.workers and s.group == 1 for _, s, _ in machine.rank.reasons)


def test_compilation_checkpoints_and_evaluation_change_nothing():
    pauses = {0: 30, 1: 10, 400: 5, 401: 20, 700: 2, 1000: 60}
    machine = Machine(Work(io=0.14, step=0.02, pauses=pauses))
    machine.run(45)
    later = machine.run(110)
    assert machine.rank.batches > 1100
    assert later.workers == [8]


def test_a_step_that_comes_in_bursts_is_not_taken_for_pauses():
    machine = Machine(Work(io=0.1, step=0.03, burst=8))
    machine.run(10)
    later = machine.run(10)
    assert later.blocked < 0.02
    assert later.workers[-1] <= allowed(4)


def test_a_step_that_becomes_slower_is_believed():
    machine = Machine(Work(io=0.1, step=0.01))
    assert machine.run(5).workers[-1] >= 10
    assert machine.run(10, step=0.2).workers[-1] == 1


@pytest.mark.parametrize("persistent", [True, False])
def test_what_was_learned_is_kept_across_epochs(persistent):
    machine = Machine(Work(io=0.14, step=0.02), steps=200, persistent_workers=persistent)
    machine.run(15)
    assert machine.run(30).workers == [8]


@pytest.mark.parametrize(("persistent", "cores"), [(True, 2), (True, 4), (False, 2), (False, 16)])
def test_very_short_epochs_are_learned_across(persistent, cores):
    work, setup = Work(cpu=0.0032), {"cores": cores, "steps": 20, "persistent_workers": persistent}
    machine = Machine(work, **setup)
    machine.run(3)
    best = max(rate_with(n, work, 2, **setup) for n in {1, 2, min(4, cores), cores})
    assert machine.run(2).rate > 0.95 * best


def test_workers_that_fill_the_cores_lose_little_of_them_to_scheduling():
    machine = Machine(Work(cpu=0.008, scheduling=5e-4), cores=2)
    machine.run(2)
    assert machine.rank.tuner.settings.group * 0.008 > 50 * 5e-4


def test_cheap_batches_are_grouped_within_a_bound_in_bytes():
    def group(**work):
        machine = Machine(Work(cpu=5e-5, **work), num_workers=2)
        assert machine.run(0.5).workers == [2]
        return machine.rank.tuner.settings.group

    assert group() >= 100
    assert group(batch_bytes=MB) == 4
    assert group(step=0.05) == 1


@pytest.mark.parametrize(
    ("cap", "most", "limit"),
    [
        ({"max_workers": 5}, 5, "max_workers"),
        ({"memory_limit": 1000 * MB}, 9, "memory_limit"),
        ({"lanes": 12, "steps": 40}, 12, "lanes"),
        ({"steps": 6}, 6, "batches in an epoch"),
    ],
)
def test_caps_are_reached_never_passed_and_named(cap, most, limit):
    machine = Machine(Work(io=0.1, worker_bytes=100 * MB), cores=2, **cap)
    assert most - 1 <= max(machine.run(15).workers) <= most
    assert machine.rank.tuner.limit == limit


def test_max_workers_of_zero_means_inline():
    assert Machine(Work(io=0.1), thread_safe=True, max_workers=0).run(5).workers == [0]


@pytest.mark.parametrize("ranks", [1, 8])
def test_ranks_together_stay_inside_memory_and_back_off_as_workers_swell(ranks):
    memory = 16_000 * MB
    machine = Machine(Work(io=0.2, worker_bytes=200 * MB), 64, ranks, memory)
    before = machine.run(6).workers[-1]
    assert before * ranks > 40
    for size in range(205, 600, 5):
        machine.run(0.25, worker_bytes=size * MB)
    assert machine.peak_memory < memory
    assert machine.rank.tuner.settings.workers < before / 2
    assert machine.rank.tuner.limit == "memory"


def test_prefetching_stays_inside_memory_limit_when_the_count_is_fixed():
    work = Work(stragglers=0.08, step=0.005, batch_bytes=10 * MB)
    machine = Machine(work, num_workers=8, memory_limit=500 * MB)
    assert machine.run(10).workers == [8]
    assert 400 * MB < machine.peak_memory <= 500 * MB


def test_a_streams_workers_change_only_between_epochs():
    machine = Machine(Work(io=0.05, step=0.02), lanes=8, steps=500)
    assert machine.run(9.9).workers == [8]
    assert machine.run(25).workers == [8, 4]  # 3 would host 3 lanes, 3 and 2


def test_every_decision_has_a_reason_and_the_last_is_in_force():
    machine = Machine(Work(cpu=0.001, io=0.1, step=0.01))
    machine.run(5)
    (_, _, first), (_, grown, why), *_ = machine.rank.reasons
    assert first == "starting with 2 workers"
    assert grown.workers > 2
    assert why.startswith("the loop waited")
    assert machine.rank.reasons[-1][1] == machine.rank.tuner.settings


def test_a_low_limit_on_open_files_leaves_most_of_them_to_the_user(monkeypatch):
    monkeypatch.setattr(Rank, "open_files", lambda rank: 64)
    machine = Machine(Work(io=0.1), thread_safe=True)
    assert max(machine.run(5).workers) == 16
    assert machine.rank.tuner.limit == "open files"


@pytest.mark.parametrize("round_trip", [0.002, 0.1])
def test_remote_workers_outnumber_local_cores_and_depth_hides_the_round_trip(round_trip):
    work = Work(cpu=0.08, step=0.01, start=3, round_trip=round_trip)
    machine = Machine(work, room=100, cores=2)
    machine.run(12)
    later = machine.run(10)
    assert later.blocked < 0.02
    assert max(later.workers) <= allowed(8) + 1


def test_remote_workers_follow_the_room_in_the_cluster():
    machine = Machine(Work(cpu=0.1, start=1), room=6, cores=2)
    assert max(machine.run(6).workers) == 6
    assert machine.rank.tuner.limit == "room in the cluster"
    machine.room = 3
    assert machine.run(2).workers[-1] == 3


def test_a_remote_stream_starts_no_more_workers_than_there_is_room_for():
    machine = Machine(Work(cpu=0.1), room=3, lanes=8, steps=100, cores=2)
    machine.run(0.01)
    assert len(machine.rank.pool.workers) == 3


def test_workers_that_were_slow_to_start_outlast_a_short_lull():
    machine = Machine(Work(cpu=0.08, step=0.01, start=3), room=100, cores=2)
    workers = machine.run(10).workers[-1]
    assert min(machine.run(6, cpu=0.008).workers) == workers >= 8
    assert machine.run(70).workers[-1] <= 2


def test_tasks_are_sized_though_some_workers_never_start():
    machine = Machine(Work(cpu=1e-4), num_workers=4, room=3, cores=2)
    machine.run(3)
    assert machine.rank.tuner.settings.group > 10


def test_page_faults_in_fresh_slots_are_not_taken_for_slow_storage():
    work = Work(cpu=0.006, step=5e-4, noise=0.4, batch_bytes=38 * MB, fresh_slot=0.18)
    machine = Machine(work, cores=2)
    assert machine.run(6).workers == [2]
    assert machine.peak_memory < 300 * MB


COLD = 1e-3  # what a task costs a trainer whose step leaves the caches cold


def test_stragglers_are_hidden_in_three_seconds_though_tasks_are_dear():
    def share_of_step(seed):
        work = Work(cpu=3e-4, stragglers=0.08, step=0.005, scheduling=COLD, start=0.005)
        machine = Machine(work, cores=2, seed=seed)
        machine.run(3)
        later = machine.run(4)
        return later.rate * work.step * (later.workers[-1] <= 12)

    shares = sorted(map(share_of_step, range(15)))
    assert shares[len(shares) // 2] > 0.95
    assert shares[1] > 0.85


def test_no_task_waits_behind_a_straggler_while_the_loop_runs_dry():
    work = Work(cpu=3e-4, stragglers=0.08, step=0.005, scheduling=5e-4, start=0.005)
    machines = [Machine(work, cores=2, seed=seed) for seed in range(8)]
    for machine in machines:
        machine.run(7)
    assert max(machine.run(10).blocked for machine in machines) < 0.002


@pytest.mark.parametrize("step", [0.01, 0.06])
@pytest.mark.parametrize("seed", range(3))
def test_long_tasks_dont_keep_a_slowdown_from_being_followed(step, seed):
    machine = Machine(Work(cpu=5e-4, io=1.1 * step, step=step, scheduling=COLD), 2, seed=seed)
    machine.run(8 + seed / 3)
    assert machine.rank.tuner.settings.group > 1
    machine.run(10, io=11 * step)
    later = machine.run(5)
    assert later.blocked < 0.02
    assert max(later.workers) <= allowed(11)
