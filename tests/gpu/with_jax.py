"""`make gpu` runs these in a process of their own, which can't fork once JAX has started."""

import pytest

from tests.gpu.rows import EXPECTED, Rows

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.gpu


class Platforms:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return jax.default_backend()


@pytest.fixture
def load():
    from feedline.jax import DataLoader

    if jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    return lambda *arguments, **options: DataLoader(*arguments, device=jax.devices()[0], **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_gpu_reads_the_right_bytes(load, workers):
    @jax.jit
    def step(busy, x):
        return busy @ busy / len(busy), jax.numpy.stack([x.min(), x.max()])

    busy, seen = jax.numpy.ones((4096, 4096)), []
    with load(Rows(), 4, num_workers=workers) as loader:
        for batch in loader:
            assert batch["x"].devices() == {jax.devices()[0]}
            busy, extremes = step(busy, batch["x"])
            seen.append(extremes)
    assert jax.numpy.stack(seen).tolist() == EXPECTED


def test_kept_batches_outlive_the_loader(load):
    with load(Rows(), 4, num_workers=2) as loader:
        kept = [batch["x"] for batch in loader]
    assert [[x.min().item(), x.max().item()] for x in kept] == EXPECTED


def test_workers_stay_off_the_gpu(load):
    with load(Platforms(), 4, num_workers=1) as loader:
        assert [list(batch) for batch in loader] == [["cpu"] * 4]
