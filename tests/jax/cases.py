"""Run by test_jax.py in a process of their own, with four CPU devices."""

import dataclasses
import functools
import os

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import feedline
import feedline.jax


def rows(count, width=4):
    return [{"x": np.full(width, i, np.float32), "y": i, "name": str(i)} for i in range(count)]


def over(*spec, shape=(4,)):
    devices = np.array(jax.devices()).reshape(shape)
    return NamedSharding(Mesh(devices, ("data", "model")[: len(shape)]), P(*spec))


@pytest.fixture(params=["facade", "main"])
def make(request):
    def main(*arguments, sharding=None, **options):
        return feedline.DataLoader(*arguments, framework="jax", device=sharding, **options)

    loader = main if request.param == "main" else feedline.jax.DataLoader
    return functools.partial(loader, num_workers=0)


def test_workers_fork_only_until_jax_is_running(monkeypatch):  # First, while it isn't.
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    with feedline.jax.DataLoader(rows(8), 4, num_workers=1) as loader:
        for _ in range(2):
            assert [batch["y"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
            assert forks == [1]


def test_workers_may_use_jax_themselves():
    def collate(samples):
        return jax.numpy.array(samples) * 2

    options = {"collate_fn": collate, "num_workers": 1, "sharding": over("data")}
    (batch,) = feedline.jax.DataLoader([1, 2, 3, 4], 4, **options)
    assert (batch.tolist(), batch.sharding) == ([2, 4, 6, 8], over("data"))


def test_batches_are_jax_arrays_and_strings_stay(make):
    (batch,) = make(rows(2), 2)
    assert list(batch) == ["x", "y", "name"]
    assert isinstance(batch["x"], jax.Array)
    assert (batch["y"].dtype, batch["y"].tolist()) == (np.int32, [0, 1])
    assert list(batch["name"]) == ["0", "1"]


def test_a_device_by_object_or_name():
    for device in (jax.devices()[2], "cpu:2"):
        (batch,) = feedline.jax.DataLoader(rows(2), 2, device=device)
        assert batch["x"].devices() == {jax.devices()[2]}


def test_each_device_gets_its_rows(make):
    (batch,) = make(rows(8), 8, sharding=over("data"))
    pieces = {piece.device.id: piece.data.tolist() for piece in batch["y"].addressable_shards}
    assert pieces == {0: [0, 1], 1: [2, 3], 2: [4, 5], 3: [6, 7]}


def test_each_field_may_have_its_own_sharding(make):
    layout = {"x": over("data", "model", shape=(2, 2)), "y": over(), "name": None}
    (batch,) = make(rows(2), 2, sharding=layout)
    assert (batch["x"].sharding, batch["y"].sharding) == (layout["x"], layout["y"])
    with pytest.raises(ValueError, match=r"batch\['x'\].*axis 1 doesn't divide over 2"):
        list(make(rows(2, width=3), 2, sharding=layout))
    with pytest.raises(ValueError, match="aren't nested as the batch is"):
        list(make(rows(2), 2, sharding={"x": over()}))
    with pytest.raises(ValueError, match=r"batch\['y'\].*too few dimensions"):
        list(make(rows(2), 2, sharding=layout["x"]))


def test_a_last_batch_that_does_not_divide_says_what_to_do(make):
    batches = iter(make(rows(10), 4, sharding=over("data")))
    assert [next(batches)["y"].shape for _ in range(2)] == [(4,), (4,)]
    with pytest.raises(ValueError, match=r"batch\['x'\].*\(2, 4\).*4 devices.*drop_last=True"):
        next(batches)
    assert len(list(make(rows(10), 4, sharding=over("data"), drop_last=True))) == 2


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.uint64(2**32), 1e39])
@pytest.mark.parametrize("batch_size", [1, None])
def test_a_value_too_large_for_32_bits_is_refused_unless_64_are_on(make, value, batch_size):
    data = [{"id": np.array(value)}]
    with pytest.raises(OverflowError, match=r"batch\['id'\].*jax_enable_x64"):
        list(make(data, batch_size))
    with jax.enable_x64():
        assert next(iter(make(data, batch_size)))["id"].item() == value


def test_values_at_the_limits_pass(make):
    data = [(2**31 - 1, np.inf), (-(2**31), np.nan)]
    ((whole, real),) = make(data, 2)
    assert whole.tolist() == [2**31 - 1, -(2**31)]
    np.testing.assert_array_equal(real, [np.inf, np.nan])


def test_dataclasses_registered_classes_and_other_frameworks_tensors(make):
    import torch

    @dataclasses.dataclass
    class Plain:
        value: object

    class Node:
        def __init__(self, value):
            self.value = value

    jax.tree_util.register_pytree_node(Node, lambda n: ([n.value], None), lambda _, v: Node(*v))
    half = torch.ones(2, dtype=torch.bfloat16)
    (batch,) = make([0], collate_fn=lambda _: (Plain(half), Node(np.arange(2, dtype=">i8"))))
    assert all(isinstance(part.value, jax.Array) for part in batch)
    assert (batch[0].value.dtype, batch[1].value.tolist()) == (jax.numpy.bfloat16, [0, 1])


@pytest.mark.parametrize("workers", [0, 1])
def test_kept_and_donated_batches_are_never_overwritten(workers):
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    data = rows(96, width=1 << 14)
    loader = feedline.jax.DataLoader(data, 4, num_workers=workers, sharding=over("data"))
    kept = [double(b["x"]) if n % 2 else b["x"] for n, b in enumerate(loader)]
    assert [(x.min(), x.max()) for x in map(np.asarray, kept)] == [
        (4 * n * (1 + n % 2), (4 * n + 3) * (1 + n % 2)) for n in range(24)
    ]


@pytest.mark.parametrize("bad", ["gpu", "cpu:9", "", 0, P("data")])
def test_a_bad_device_fails_in_the_constructor(make, bad):
    with pytest.raises((ValueError, TypeError), match="device"):
        make(rows(2), sharding=bad)


def test_sharding_excludes_device():
    with pytest.raises(ValueError, match="sharding or device, not both"):
        feedline.jax.DataLoader(rows(2), sharding=over(), device="cpu")
