"""The CUDA path on a stand-in for `torch.cuda`. tests/report runs the JAX path for real."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import feedline
from feedline._devices import activity
from tests.support import Calls


class Stream:
    """Runs each launch after the last one, on the wall clock."""

    def __init__(self):
        self.done_at, self.queries = 0.0, 0

    def launch(self, seconds):
        self.done_at = max(self.done_at, time.perf_counter()) + seconds

    def synchronize(self):
        time.sleep(max(0, self.done_at - time.perf_counter()))

    def query(self):
        self.queries += 1
        return time.perf_counter() >= self.done_at

    def record_event(self):
        done_at = self.done_at
        return SimpleNamespace(query=lambda: time.perf_counter() >= done_at)


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    device = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        is_current_stream_capturing=lambda: False,
        memory_reserved=lambda index: index,
        current_stream=lambda index: {1: stream}[index],  # Device 0 is unused, and is left alone.
    )
    monkeypatch.setitem(sys.modules, "torch.xpu", device)
    return stream


def train(stream, latency, step, batches, **options):
    dataset = Calls(batches, lambda index: time.sleep(latency) or index)
    with feedline.DataLoader(dataset, worker_mode="thread", **options) as loader:
        for number, _ in enumerate(loader):
            stream.launch(step)
            if number % 25 == 24:
                stream.synchronize()
        return loader.report()


def test_a_wait_counts_only_from_when_the_device_has_finished(stream):
    facts = train(stream, 0.06, 0.03, 10, num_workers=1).to_dict()
    assert facts["bottleneck"] == "storage"
    assert facts["loop"]["overlapped"] > 0.1
    assert facts["loop"]["blocked"] > 0.1


def fail(*_):
    raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")


@pytest.mark.parametrize("call", ["memory_reserved", "current_stream", "event"])
def test_a_device_that_raises_is_reported_as_unknown_and_the_loop_goes_on(stream, call):
    stream.record_event = lambda: SimpleNamespace(query=fail)
    setattr(sys.modules["torch.xpu"], call, fail)
    report = train(stream, 0.01, 1, 3, num_workers=0)
    assert (report.bottleneck, report.to_dict()["batches"]) == ("unknown", 3)
    assert "whether the device sat idle" in report.advice


def test_no_stream_is_queried_while_a_graph_may_be_being_captured(stream):
    with ThreadPoolExecutor() as background:
        report = background.submit(train, stream, 0.01, 0, 3, num_workers=0).result()
    assert report.bottleneck == "unknown"
    sys.modules["torch.xpu"].is_current_stream_capturing = lambda: True
    train(stream, 0, 0, 3, num_workers=0)
    assert not stream.queries


def test_a_device_that_is_slow_to_ask_is_asked_seldom(stream, monkeypatch):
    monkeypatch.setattr(activity, "thread_time", lambda: stream.queries)  # Each takes a second.
    train(stream, 0, 0, 200, num_workers=0)
    assert stream.queries == 2  # once for a delivery, and once for a wait


def test_the_tuner_adds_no_worker_while_the_device_is_busy(stream):
    facts = train(stream, 0.005, 0.02, 50).to_dict()
    assert max(each["num_workers"] for each in facts["decisions"]) <= 2


def test_the_tuner_adds_workers_for_a_starved_device(stream):
    # Ten are needed. The run may end while the tuner still has a passing surplus of as many again.
    assert 8 <= train(stream, 0.1, 0.01, 300).num_workers <= 32
