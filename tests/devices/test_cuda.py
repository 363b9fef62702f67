"""Against a real GPU."""

import numpy as np
import paddle
import pytest
import torch

from feedline import DataLoader

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
needs_paddle = pytest.mark.skipif(
    not (paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()),
    reason="Paddle sees no GPU",
)
BATCHES = 40
EXPECTED = [[4 * n, 4 * n + 3] for n in range(BATCHES)]


class Rows:
    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        return {"x": np.full(1 << 20, index, np.float32), "label": index, "name": str(index)}


class Contexts:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.cuda.is_initialized()


@needs_torch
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


@needs_torch
def test_kept_batches_outlive_the_loader():
    with DataLoader(Rows(), 4, num_workers=2, framework="torch", device="cuda") as loader:
        kept = [batch["x"] for batch in loader]
    assert [[x.min().item(), x.max().item()] for x in kept] == EXPECTED


@needs_torch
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


@needs_torch
def test_pinned_batches_survive_the_users_own_late_copy():
    seen = []
    for batch in DataLoader(Rows(), 4, num_workers=2, framework="torch", pin_memory=True):
        assert batch["x"].is_pinned()
        torch.cuda._sleep(20_000_000)
        seen.append(torch.stack(torch.aminmax(batch["x"].cuda(non_blocking=True))))
    assert torch.stack(seen).tolist() == EXPECTED


@needs_torch
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_have_no_gpu_context(method, monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", method)
    torch.ones(1, device="cuda")
    loader = DataLoader(Contexts(), 2, num_workers=2, framework="torch", device="cuda")
    assert torch.cat(list(loader)).tolist() == [False] * 8


@needs_paddle
@pytest.mark.parametrize("workers", [0, 2])
def test_paddle_reads_the_right_bytes(workers):
    seen, busy = [], paddle.ones([4096, 4096]).cuda()
    for batch in DataLoader(Rows(), 4, num_workers=workers, framework="paddle", device="gpu:0"):
        assert batch["x"].place.is_gpu_place()
        busy @ busy
        seen.append(paddle.stack([batch["x"].min(), batch["x"].max()]))
    assert paddle.stack(seen).tolist() == EXPECTED


@needs_paddle
def test_paddle_pins():
    batch = next(iter(DataLoader(Rows(), 4, framework="paddle", pin_memory=True)))
    assert batch["x"].place.is_cuda_pinned_place()
