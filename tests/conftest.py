import gc
import re
import sys
import threading

import psutil
import pytest
from hypothesis.internal.conjecture import providers

from feedline._transport import arena

# Hypothesis draws on the constants of loaded modules, which would make examples vary between runs.
providers._get_local_constants = lambda: providers._local_constants


def pytest_addoption(parser):
    help = "load as on macOS and Windows: fresh interpreters, and batches through sockets"
    parser.addoption("--portable", action="store_true", help=help)


def pytest_collection_modifyitems(config, items):
    """--portable leaves out tests of forks and slots, and those that always try that way too."""
    # A process that has imported a framework is slow to fork, so those tests come last.
    items.sort(key=lambda item: bool(re.search("torch|paddle|hugging|bfloat|tensor", item.name)))
    if sys.platform != "linux":
        items[:] = [item for item in items if not item.get_closest_marker("linux")]
    if sys.platform == "win32":
        items[:] = [item for item in items if not item.get_closest_marker("posix")]
    if config.getoption("--portable"):
        items[:] = [
            item
            for item in items
            if not item.get_closest_marker("linux")
            and {"workers", "processes"}.isdisjoint(item.fixturenames)
        ]


def start_workers_by(method, monkeypatch):
    if method in ("spawn", "portable"):
        monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    if method == "portable":
        monkeypatch.setattr(arena, "_why_no_memory_files", lambda: "a test has switched it off")


@pytest.fixture(autouse=True)
def _portable_if_asked(request, monkeypatch):
    if request.config.getoption("--portable"):
        start_workers_by("portable", monkeypatch)


@pytest.fixture(params=["fork", "spawn", "portable"])
def processes(request, monkeypatch):
    """Options for worker processes, started in each way that there is."""
    start_workers_by(request.param, monkeypatch)
    return {"num_workers": 2, "worker_mode": "process"}


@pytest.fixture(params=["inline", "thread", "fork", "portable"])
def workers(request, monkeypatch):
    """Options for each kind of worker."""
    start_workers_by(request.param, monkeypatch)
    if request.param == "inline":
        return {"num_workers": 0}
    return {"num_workers": 2, "worker_mode": "thread" if request.param == "thread" else "process"}


@pytest.fixture
def leftovers():
    """A function that lists the processes, threads and descriptors added since the test began."""

    def census():
        me = psutil.Process()
        threads = [t for t in threading.enumerate() if t.name.startswith("feedline")]
        descriptors = me.num_fds() if psutil.POSIX else 0  # Windows's handles come and go.
        return {*me.children(recursive=True), *threads}, descriptors

    gc.collect()
    things, descriptors = census()

    def added():
        now, count = census()
        return [*(now - things), *["descriptor"] * (count - descriptors)]

    return added
