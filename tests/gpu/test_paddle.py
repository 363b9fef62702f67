import pytest

from feedline import DataLoader
from tests.gpu.rows import EXPECTED, Rows

paddle = pytest.importorskip("paddle")
has_gpu = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu, reason="Paddle sees no GPU")]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_gpu_reads_the_right_bytes(workers):
    seen, busy = [], paddle.ones([4096, 4096]).cuda()
    for batch in DataLoader(Rows(), 4, num_workers=workers, framework="paddle", device="gpu:0"):
        assert batch["x"].place.is_gpu_place()
        busy @ busy
        seen.append(paddle.stack([batch["x"].min(), batch["x"].max()]))
    assert paddle.stack(seen).tolist() == EXPECTED


def test_pin_memory_gives_pinned_tensors():
    batch = next(iter(DataLoader(Rows(), 4, framework="paddle", pin_memory=True)))
    assert batch["x"].place.is_cuda_pinned_place()
