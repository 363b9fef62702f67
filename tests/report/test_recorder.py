import json
import logging
import pickle
import threading
import typing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline._autotune.measures import Choices, Settings
from feedline._report import Recorder, Report
from feedline._report.history import MAX_PERIODS
from tests.report.runs import MIB, Script, loop, task


def test_a_report_before_any_batch_says_so():
    report = Recorder(Choices(kinds=("process",), workers=3)).report()
    assert (report.bottleneck, report.num_workers, report.wait_fraction) == ("unknown", 3, 0)
    assert "No batch" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["samples"] == 0


def test_figures_are_the_sums_of_what_was_measured():
    work = task(0.04, cpu=0.01, runnable=0.005, read=0.03, collate=0.008, pack=0.002)
    script = Script().play(100, work, loop(0.03, 0.01, blocked=0.007, handover=0.002, device=0.001))
    report = script.review(50 * MIB, slot_bytes=8 * MIB).review(40 * MIB, slot_bytes=MIB).report()
    assert report.wait_fraction == pytest.approx(0.25)
    assert report.samples_per_second == pytest.approx(800)
    facts = report.to_dict()
    assert facts["loop"].pop("overlapped") == 0
    assert facts["loop"] == pytest.approx(
        {"step": 3, "wait": 1, "startup": 0.01, "blocked": 0.7, "handover": 0.2, "device": 0.1}
    )
    stages = {"total": 4, "read": 3, "collate": 0.8, "pack": 0.2}
    states = {"cpu": 1, "waiting": 2.5, "waiting_for_core": 0.5}
    assert facts["loading"] == pytest.approx(stages | states)
    assert facts["memory"] == {
        "per_worker": 40 * MIB,
        "per_worker_peak": 50 * MIB,
        "shared": MIB,
        "shared_peak": 8 * MIB,
        "per_batch": 1000,
    }
    for words in ("800 samples/s", "25% of the loop", "reading 30 ms", "device copy 1 ms"):
        assert words in str(report)


def has_type(value, kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind)
        return value.keys() == hints.keys() and all(has_type(value[k], hints[k]) for k in hints)
    if origin is list:
        return type(value) is list and all(has_type(each, arguments[0]) for each in value)
    if origin is typing.Literal:
        return value in arguments
    return any(has_type(value, each) for each in arguments) if origin else type(value) is kind


def test_the_values_have_the_types_that_editors_show():
    kind = typing.get_type_hints(Report.to_dict)["return"]
    assert has_type(Recorder(Choices(kinds=("process",))).report().to_dict(), kind)
    script = Script().play(3, task(slowest=(0.1, np.int64(4))), loop()).review(MIB)
    script.recorder.fault("a worker died")
    script.recorder.skipped("a.jpg", "OSError")
    assert has_type(script.report().to_dict(), kind)


def test_a_report_is_a_snapshot():
    script = Script().play(10, task(), loop())
    report = script.report()
    before = report.to_dict()
    script.play(10, task(), loop(wait=1.0)).recorder.fault("later")
    assert report.to_dict() == before


def test_time_between_epochs_is_not_the_loops():
    script = Script().play(10, task(), loop(0.01, 0.01))
    script.now += 600
    script.recorder.begin_epoch(script.now, 1)
    facts = script.play(10, task(), loop(0.01, 0.01)).report().to_dict()
    assert (facts["epochs"], facts["seconds"]) == (2, pytest.approx(0.4))


def test_the_slowest_samples_are_listed_once_each_slowest_first():
    script = Script()
    for _ in range(2):
        for index in np.random.default_rng(0).permutation(100):
            script.play(1, task(slowest=(index / 1000, index)), loop())
    slowest = json.loads(json.dumps(script.report().to_dict()))["slowest"]
    assert [each["index"] for each in slowest] == list(range(99, 89, -1))


def test_workers_warming_up_do_not_crowd_out_a_slow_sample():
    script = Script().play(1, task(slowest=(0.2, ["a", 1])), loop())
    for index in range(64):
        script.play(1, task(slowest=(1.0, index), first=True), loop())
    slowest = script.report().to_dict()["slowest"]
    assert slowest[-1] == {"index": "['a', 1]", "seconds": 0.2, "warming_up": False}


def test_decisions_are_logged_and_listed_with_their_reasons(caplog):
    script = Script()
    with caplog.at_level(logging.INFO, "feedline"):
        script.recorder.decided(Settings("thread", 8, 16, 2), "100% waiting")
    line = "8 worker threads, 32 batches ahead in tasks of 2: 100% waiting"
    assert caplog.messages == [line]
    report = script.report()
    assert line in str(report)
    assert report.num_workers == 8
    assert [each["num_workers"] for each in report.to_dict()["decisions"]] == [2, 8]


def test_a_change_of_prefetching_alone_is_logged_quietly(caplog):
    script = Script(running=2)
    with caplog.at_level(logging.DEBUG, "feedline"):
        script.recorder.decided(Settings("process", 2, 9, 4), "deeper")
    assert caplog.records[-1].levelno == logging.DEBUG


def test_skips_are_all_counted_and_each_sample_is_listed_once():
    script = Script()
    for _ in range(3):
        script.recorder.skipped(np.int64(7), "OSError: truncated")
    facts = script.report().to_dict()
    assert facts["skipped_count"] == 3
    assert facts["skipped"] == [{"index": 7, "error": "OSError: truncated"}]


def test_a_week_takes_no_more_memory_than_a_day():
    script = Script()

    def day(number):
        for epoch in range(number * 1200, (number + 1) * 1200):
            script.recorder.begin_epoch(script.now, epoch)
            script.play(4, task(slowest=(epoch / 1e6, epoch)), loop(17.0, 1.0)).review(MIB)
            script.recorder.decided(Settings("process", 2, 4, 1), "again")
            script.recorder.fault("x" * 10_000)
            script.recorder.skipped(epoch, "y" * 10_000)
        return len(pickle.dumps(script.report()))

    sizes = [day(number) for number in range(7)]
    assert sizes[-1] < 1.1 * sizes[0] < 3 * MIB
    report = script.report()
    assert report.to_dict()["fault_count"] == report.to_dict()["skipped_count"] == 8400
    lengths = [period.seconds for period in report._run.periods[:-1]]
    assert sum(lengths) > 6.9 * 86400
    assert max(lengths) < 3 * min(lengths)  # the first day is plotted as finely as the last


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 600), st.floats(0, 2), st.floats(0, 2)), max_size=5))
def test_merging_history_loses_nothing(phases):
    script = Script()
    for batches, step, wait in phases:
        script.play(batches, task(), loop(step, wait))
    report = script.report()
    facts = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert facts["batches"] == sum(batches for batches, _, _ in phases)
    assert facts["loop"]["wait"] == pytest.approx(sum(n * wait for n, _, wait in phases))
    assert 0 <= report.wait_fraction <= 1
    assert len(report._run.periods) <= MAX_PERIODS


def test_reports_from_another_thread_lose_nothing():
    script = Script()
    player = threading.Thread(target=script.play, args=(50_000, task(), loop(1e-5)))
    player.start()
    while player.is_alive():
        script.report()
    assert script.report().to_dict()["batches"] == 50_000
