"""The manual's list of differences from Paddle's loader, with Paddle's side where that is safe."""

import functools
import json
import os
import signal

import numpy as np
import paddle
import pytest
from paddle import io

from feedline.paddle import DataLoader
from tests.paddle.test_differential import Labelled, Stream
from tests.support import Calls, eventually, first_time, lists, output_of


def dies_once(flag, index):
    if index == 5 and first_time(flag):
        os.kill(os.getpid(), signal.SIGKILL)
    return index


@pytest.mark.posix
def test_a_killed_worker_is_replaced_and_the_order_kept(tmp_path):
    dataset = Calls(8, functools.partial(dies_once, tmp_path / "died"))
    with pytest.warns(RuntimeWarning, match="was replaced"):
        batches = lists(DataLoader(dataset, batch_size=2, num_workers=2))
    assert batches == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_samples_own_exception_is_raised_and_names_the_sample(workers):
    with pytest.raises(ZeroDivisionError, match="sample 2"):
        list(DataLoader(Calls(4, lambda index: 1 // (index - 2)), num_workers=workers))


def test_a_timeout_is_raised_if_there_are_workers(tmp_path):
    stuck = Calls(4, lambda _: eventually((tmp_path / "never").exists))
    with pytest.raises(TimeoutError, match="timed out"):
        list(DataLoader(stuck, num_workers=1, timeout=0.05))


def test_a_timeout_is_ignored_without_workers():
    slow = Calls(1, lambda _: eventually(bool, seconds=0.2))
    assert lists(DataLoader(slow, timeout=0.001)) == [[False]]


@pytest.fixture
def old_ir():
    with paddle.pir_utils.OldIrGuard():
        paddle.enable_static()
        try:
            with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
                yield
        finally:
            paddle.disable_static()


@pytest.mark.parametrize("loader_class", [io.DataLoader, DataLoader], ids=["Paddle", "feedline"])
def test_with_the_old_ir_both_loaders_check_only_the_number_of_arrays(old_ir, loader_class):
    inputs = [paddle.static.data("x", [None, 7]), paddle.static.data("y", [None, 1], "int64")]
    total, options = paddle.mean(inputs[0]), {"return_list": False, "batch_size": 20}
    (step,) = loader_class(Labelled(), inputs, **options)
    assert step[0]["x"].shape() == [20, 3]
    with pytest.raises(ValueError, match="shape"):
        paddle.static.Executor().run(feed=step, fetch_list=[total])
    with pytest.raises(ValueError, match=r"2 arrays, but feed_list names|sample number"):
        list(loader_class(Labelled(), inputs[:1], **options))


def test_a_dynamic_graph_gets_every_batch_however_many_places_it_has():
    rows, places = np.arange(4), paddle.static.cpu_places(2)
    assert lists(io.DataLoader(rows, places=places)) == [[0], [2]]
    assert lists(DataLoader(rows, places=places)) == [[0], [1], [2], [3]]


def test_a_batch_of_nothing_but_text_is_yielded():
    rows = ["ab", "cd"]
    assert list(io.DataLoader(rows, batch_size=None)) == list(io.DataLoader(rows)) == []
    assert list(DataLoader(rows, batch_size=None)) == rows
    assert list(DataLoader(rows)) == [["ab"], ["cd"]]


def test_the_first_persistent_worker_starts_each_epoch_of_a_stream():
    with DataLoader(Stream(4), num_workers=3, persistent_workers=True) as loader:
        for _ in range(3):
            assert [worker[0].item() for _, _, worker, _ in loader] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("options", "prefetch"),
    [
        ({}, None),
        ({"reader_buffer_size": 5}, 7),
        ({"prefetch_factor": 3}, 5),
        ({"reader_buffer_size": 5, "use_buffer_reader": False}, 2),
        ({"reader_buffer_size": 5, "num_workers": 1}, 2),
    ],
    ids=str,
)
def test_the_readers_buffer_adds_to_the_prefetch_and_the_default_is_tuned(options, prefetch):
    loader = DataLoader(range(20), **options)
    list(loader)
    report = loader.report()
    assert report._run.choices.prefetch_factor == prefetch  # None leaves it to the tuner.
    assert prefetch in (None, report.to_dict()["decisions"][-1]["prefetched_tasks"])


def test_device_and_places_cannot_be_combined():
    with pytest.raises(ValueError, match="device or places, not both"):
        DataLoader(range(4), places=paddle.CPUPlace(), device="cpu")


def test_importing_paddle_prints_the_tuners_decisions_until_they_are_silenced():
    printed = output_of("""
        import logging, sys
        sys.stderr = sys.stdout
        from feedline.paddle import DataLoader
        list(DataLoader(range(4), num_workers="auto"))
        logging.getLogger("feedline").setLevel(logging.WARNING)
        print("silenced")
        list(DataLoader(range(4), num_workers="auto"))
    """)
    before, after = printed.split("silenced")
    assert "worker" in before
    assert "worker" not in after


def test_the_profilers_trace_has_no_dataloader_events(tmp_path):
    def has_events(loader_class):
        with paddle.profiler.Profiler(
            targets=[paddle.profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: None
        ) as profiler:
            for _ in loader_class(Labelled(), batch_size=10):
                profiler.step()
        profiler.export(str(path := tmp_path / "trace.json"))
        events = json.loads(path.read_text())["traceEvents"]
        return any(event.get("cat") == "Dataloader" for event in events)

    assert (has_events(io.DataLoader), has_events(DataLoader)) == (True, False)
