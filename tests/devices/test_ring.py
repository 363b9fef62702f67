import itertools
import os
import re
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline._devices import ring
from feedline._devices.base import FrameworkConverter
from feedline._loader.engine import Engine
from feedline._loader.epoch import BatchIterator
from feedline._loader.options import Options
from feedline._loader.rules import Rules
from tests.devices.late import Gpu

pytestmark = pytest.mark.linux

BATCHES, WIDTH = 30, 8192
BATCH_BYTES = 4 * WIDTH * 8
EXPECTED = [(4 * n, 4 * n + 3) for n in range(BATCHES)]


class Rows:
    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        return {"x": np.full(WIDTH, float(index)), "name": f"row {index}"}


def engine_on(gpu, framework="torch", cap=None, **options):
    converter = ring.RingConverter(FrameworkConverter(framework), gpu.backend(framework), cap)
    rules = Rules()
    rules.round_robin = bool(options.get("num_workers"))  # Then each task is a single batch.
    return Engine(Rows(), Options(batch_size=4, **{"num_workers": 0, **options}), converter, rules)


def batches_of(engine):
    return BatchIterator(engine.start(), engine.__len__)


def train(gpu, engine):
    seen = []
    for batch in batches_of(engine):
        gpu.read(batch["x"], seen)
    gpu.main.synchronize()
    return seen


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_mode": "thread"}], ids=str
)
def test_late_copies_deliver_the_right_bytes_from_a_few_buffers(framework, options):
    gpu = Gpu()
    engine = engine_on(gpu, framework, **options)
    assert train(gpu, engine) == train(gpu, engine) == EXPECTED
    assert gpu.blocks <= 6
    assert gpu.registered
    assert not gpu.staged
    assert not gpu.blocking_copies
    engine.close()
    assert not gpu.registered


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(), st.sets(st.integers(0, BATCHES - 1)), st.integers(0, 6))
def test_any_timing_and_cap_leave_kept_batches_intact(seed, keep, batches_under_cap):
    gpu, seen, kept = Gpu(seed), [], {}
    engine = engine_on(gpu, cap=batches_under_cap * BATCH_BYTES)
    for number, batch in enumerate(batches_of(engine)):
        gpu.read(batch["x"], seen)
        assert batch["name"][0] == f"row {4 * number}"
        if number in keep:
            kept[number] = batch["x"]
    for tensor in kept.values():
        gpu.read(tensor, seen)
    gpu.main.synchronize()
    assert seen == EXPECTED + [EXPECTED[number] for number in kept]
    assert gpu.peak_pinned <= batches_under_cap * BATCH_BYTES


def test_the_fake_notices_a_loop_that_does_not_wait_for_its_copy():
    gpu = Gpu()
    gpu.main.wait_event = lambda event: None
    assert train(gpu, engine_on(gpu)) != EXPECTED


def test_the_fake_notices_a_copy_that_does_not_wait_for_the_loop(monkeypatch):
    monkeypatch.setattr(ring, "_MOST_PENDING", 1)
    gpu = Gpu()
    assert train(gpu, engine_on(gpu)) == EXPECTED
    gpu.side.wait_stream = lambda stream: None
    assert train(gpu, engine_on(gpu)) != EXPECTED


def test_the_fake_notices_a_slot_recycled_under_its_copy(monkeypatch):
    class WithoutTensors(deque):
        def append(self, pending):
            done, _, staged = pending
            super().append((done, [], staged))

    monkeypatch.setattr(ring, "deque", WithoutTensors)
    gpu = Gpu()
    assert train(gpu, engine_on(gpu)) != EXPECTED


def test_a_slot_is_pinned_once_however_often_it_is_used():
    gpu = Gpu()
    train(gpu, engine_on(gpu))
    assert gpu.registrations <= 6


def test_tensors_from_a_collate_fn_are_copied_from_their_slot_or_else_staged():
    import torch

    def collate(samples):
        return {"x": torch.from_numpy(np.stack([sample["x"] for sample in samples]))}

    for workers in (0, 1):
        gpu = Gpu()
        engine = engine_on(gpu, collate_fn=collate, num_workers=workers)
        assert train(gpu, engine) == EXPECTED
        assert (bool(gpu.registrations), bool(gpu.staged)) == (bool(workers), not workers)
        assert not gpu.blocking_copies
        engine.close()


def test_a_driver_that_refuses_to_pin_slots_is_asked_only_once():
    gpu = Gpu()
    gpu.refuses = True
    assert train(gpu, engine_on(gpu)) == EXPECTED
    assert gpu.registrations == 1


def test_iterators_share_the_ring_and_may_be_abandoned():
    gpu, seen = Gpu(), []
    engine = engine_on(gpu, num_workers=1)
    assert len(list(itertools.islice(batches_of(engine), 3))) == 3
    for pair in zip(batches_of(engine), batches_of(engine), strict=True):
        for batch in pair:
            gpu.read(batch["x"], seen)
    engine.close()
    gpu.main.synchronize()
    assert seen[::2] == seen[1::2] == EXPECTED
    assert not gpu.registered


def test_a_fork_waits_for_copies_before_it_swaps_their_pages():
    gpu, seen = Gpu(), []
    engine = engine_on(gpu, num_workers=1)
    for number, batch in enumerate(batches_of(engine)):
        gpu.read(batch["x"], seen)
        if number % 10 == 5:
            os.waitpid(os.fork() or os._exit(0), 0)
    gpu.main.synchronize()
    assert seen == EXPECTED
    engine.close()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "worker_mode": "thread"}], ids=str)
def test_private_memory_is_never_pinned_across_a_fork(options):
    gpu, tensors = Gpu(), []
    engine = engine_on(gpu, **options)
    host = engine.converter._host
    host.finish = lambda batch: tensors.append(batch["x"]) or batch
    assert train(gpu, engine) == EXPECTED
    assert gpu.registered
    assert set(gpu.registered) <= set(pages_left_out_of_forks(gpu.registered))

    if (child := os.fork()) == 0:
        os._exit(int(tensors[-1].numpy().max() != EXPECTED[-1][1]))
    assert os.waitpid(child, 0)[1] == 0
    assert not gpu.registered
    assert train(gpu, engine) == EXPECTED
    addresses = list(gpu.registered)
    engine.close()
    assert addresses
    assert not list(pages_left_out_of_forks(addresses))


def pages_left_out_of_forks(addresses):
    smaps = Path("/proc/self/smaps").read_text()
    for start, end, flags in re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S):
        if "dc" in flags.split():
            yield from (each for each in addresses if int(start, 16) <= each < int(end, 16))


def test_paddle_blocks_rather_than_change_the_place_of_every_thread():
    gpu = Gpu()
    engine = engine_on(gpu, "paddle")
    engine.converter._backend._paddle.get_device = lambda: "gpu:1"
    assert train(gpu, engine) == EXPECTED
    assert gpu.blocking_copies == BATCHES
