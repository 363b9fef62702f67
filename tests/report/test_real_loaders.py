"""The report on real workers, whose faults are far larger than any noise in timing."""

import time

import pyarrow
import pytest

import feedline
from bench.loops import ON_A_DEVICE, ON_THE_HOST
from feedline._devices.backends import TorchBackend
from feedline.datasets import TableDataset
from tests.support import output_of


class Storage:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.5 if index == 17 else 0.02)
        return index


def report_on(dataset, **options):
    with feedline.DataLoader(dataset, 4, **options) as loader:
        list(loader)
        return loader.report()


@pytest.mark.parametrize(("workers", "mode"), [(0, "auto"), (1, "process"), (1, "thread")])
def test_slow_storage_and_its_slowest_sample_are_found(workers, mode):
    facts = report_on(Storage(), num_workers=workers, worker_mode=mode).to_dict()
    assert (facts["samples"], facts["batches"], facts["num_workers"]) == (40, 10, workers)
    assert facts["slowest"][0]["index"] == 17
    assert facts["loading"]["waiting"] > facts["loading"]["cpu"]


@pytest.mark.parametrize("loop", ON_THE_HOST.values(), ids=ON_THE_HOST)
def test_a_loop_with_a_known_bottleneck_has_it_named(loop):
    check(loop)


def test_a_loop_that_runs_ahead_of_its_device_is_judged_by_the_device():
    source = f"""
        from {__name__} import ON_A_DEVICE, check
        for loop in ON_A_DEVICE.values():
            check(loop)
            print("passed")
    """
    assert output_of(source) == "passed\n" * len(ON_A_DEVICE)


def check(loop):
    report = loop.run()
    assert report.bottleneck == loop.bottleneck, report
    assert loop.advice in report.advice, report
    if loop.most_workers:
        assert report.num_workers <= loop.most_workers, report


def test_workers_are_not_advised_for_an_iterator():
    advice = report_on((time.sleep(0.005) or 0 for _ in range(8)), num_workers=0).advice
    assert "only faster storage" in advice


def test_a_table_whose_epochs_overlap_already_is_not_told_to_overlap_them():
    table = TableDataset(pyarrow.table({"x": range(8)}))
    for dataset, is_advised in [(table, False), (range(8), True)]:
        report = report_on(dataset, num_workers=1, persistent_workers=True)
        assert report._run.context.could_overlap_epochs == is_advised


def test_pinning_is_not_taken_for_unpacking(monkeypatch):
    monkeypatch.setattr(TorchBackend, "can_pin", lambda self: True)
    monkeypatch.setattr(TorchBackend, "pin", lambda self, batch: time.sleep(0.03) or batch)
    report = report_on(range(20), num_workers=0, framework="torch", pin_memory=True)
    assert report.bottleneck == "device"
    assert "copies to pinned memory" in report.advice


class Hoarding(Storage):
    def __init__(self):
        self.kept = []

    def __getitem__(self, index):
        time.sleep(0.01)
        self.kept.append(b"x" * (1 << 18))
        return index


def test_memory_that_grows_in_a_worker_is_pointed_at():
    # In a fresh process, since the workers of a large one are weighed less often.
    source = f"""
        import feedline, {__name__} as tests
        with feedline.DataLoader(tests.Hoarding(), 4, num_workers=1, steps_per_epoch=999) as loader:
            print(any("SharedList" in str(loader.report()) for _ in loader))
    """
    assert output_of(source) == "True\n"


@pytest.mark.parametrize(("workers", "lines"), [(0, 0), ("auto", 1)])
def test_a_count_that_the_user_fixed_is_no_news(workers, lines, caplog):
    with caplog.at_level("INFO", "feedline"):
        list(feedline.DataLoader(range(3), num_workers=workers))
    assert len(caplog.messages) == lines


@pytest.mark.linux
def test_a_busy_core_is_not_taken_for_slow_storage_without_workers():
    source = """
        import os, subprocess, sys, feedline
        from tests.support import Calls
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
        try:
            loader = feedline.DataLoader(Calls(80, lambda i: sum(range(99_999))), 8, num_workers=0)
            list(loader)
        finally:
            for rival in rivals:
                rival.kill()
        print(loader.report().bottleneck)
    """
    assert output_of(source) == "cpu\n"
