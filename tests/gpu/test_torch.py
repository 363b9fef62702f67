import os
import time

import pytest
import torch

import feedline.torch
from feedline import DataLoader
from tests.gpu.rows import BATCHES, EXPECTED, Rows

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
]


class Contexts:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.cuda.is_initialized()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_gpu_reads_the_right_bytes(workers, own_stream):
    loader = DataLoader(Rows(), 4, num_workers=workers, framework="torch", device="cuda")
    with loader, torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _ in range(2):
            seen = []
            for batch in loader:
                assert batch["x"].is_cuda
                assert batch["label"].is_cuda
                assert isinstance(batch["name"][0], str)
                torch.cuda._sleep(20_000_000)
                seen.append(torch.stack(torch.aminmax(batch["x"])))
            assert torch.stack(seen).tolist() == EXPECTED


def test_kept_batches_outlive_the_loader():
    with DataLoader(Rows(), 4, num_workers=2, framework="torch", device="cuda") as loader:
        kept = [batch["x"] for batch in loader]
    assert [[x.min().item(), x.max().item()] for x in kept] == EXPECTED


def test_slots_are_pinned_in_place_and_the_ring_stays_small(monkeypatch):
    pin = torch.Tensor.pin_memory
    staged = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: staged.append(x.nbytes) or pin(x))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with DataLoader(Rows(), 4, num_workers=2, framework="torch", device="cuda") as loader:
        assert sum(1 for _ in loader) == BATCHES
    assert max(staged, default=0) < 1 << 20
    assert torch.cuda.max_memory_allocated() - before < 7 * (16 << 20)


def test_pinned_batches_survive_the_users_own_late_copy():
    seen = []
    for batch in DataLoader(Rows(), 4, num_workers=2, framework="torch", pin_memory=True):
        assert batch["x"].is_pinned()
        torch.cuda._sleep(20_000_000)
        seen.append(torch.stack(torch.aminmax(batch["x"].cuda(non_blocking=True))))
    assert torch.stack(seen).tolist() == EXPECTED


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_have_no_gpu_context(method, monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", method)
    torch.ones(1, device="cuda")
    loader = DataLoader(Contexts(), 2, num_workers=2, framework="torch", device="cuda")
    assert torch.cat(list(loader)).tolist() == [False] * 8


def test_batches_stay_right_while_a_forked_child_lives():
    with DataLoader(Rows(), 4, num_workers=0, framework="torch", device="cuda") as loader:
        assert extremes(batch["x"] for batch in loader) == EXPECTED
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.close(writer)
            os._exit(len(os.read(reader, 1)))
        try:
            assert extremes(batch["x"] for batch in loader) == EXPECTED
        finally:
            os.close(writer)
            os.close(reader)
            os.waitpid(child, 0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_an_expanded_tensor_arrives(workers, options):
    def collate(rows):
        return torch.arange(5).expand(len(rows), 5)

    loader = DataLoader(
        range(8), 4, collate_fn=collate, num_workers=workers, framework="torch", **options
    )
    assert [batch.tolist() for batch in loader] == [[[0, 1, 2, 3, 4]] * 4] * 2


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_the_drop_in_delivers_to_the_gpu(workers, options):
    def on_gpu(x):
        assert x.is_cuda if "device" in options else x.is_pinned()
        return x.cuda(non_blocking=True)

    loader = feedline.torch.DataLoader(Rows(), 4, num_workers=workers, **options)
    assert extremes(on_gpu(batch["x"]) for batch in loader) == EXPECTED


def extremes(tensors):
    return torch.stack([torch.stack(torch.aminmax(x)) for x in tensors]).tolist()


class SlowStorage:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


@pytest.mark.parametrize(("seconds", "bottleneck"), [(0.003, "step"), (0.06, "storage")])
def test_waiting_counts_only_while_the_gpu_is_idle(seconds, bottleneck):
    with DataLoader(
        SlowStorage(seconds), num_workers=1, framework="torch", device="cuda"
    ) as loader:
        for number, _ in enumerate(loader):
            torch.cuda._sleep(20_000_000)  # about 10 ms
            if number % 20 == 19:
                torch.cuda.synchronize()
        assert loader.report().bottleneck == bottleneck
