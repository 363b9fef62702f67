import dataclasses
import faulthandler

import numpy as np
import paddle
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from feedline import DataLoader
from feedline._devices.backends import TorchBackend

ROWS = [{"x": np.full(3, i, np.float32), "name": str(i)} for i in range(4)]


@dataclasses.dataclass
class Pair:
    tensor: torch.Tensor
    other: object


class Graph:
    where = "host"

    def to(self, device):
        self.where = device.type
        return self

    def pin_memory(self):
        self.where = "pinned"
        return self


def first(**options):
    return next(iter(DataLoader(ROWS, 2, num_workers=0, **options)))


@pytest.mark.parametrize(
    ("framework", "device"),
    [
        ("numpy", "cuda"),
        ("torch", "cuda:99"),
        ("torch", "gpu"),
        ("torch", "xla"),
        ("torch", 1.5),
        ("paddle", "gpu:99"),
        ("paddle", "tpu"),
        ("paddle", 1.5),
    ],
)
def test_a_bad_device_fails_in_the_constructor(framework, device):
    with pytest.raises(ValueError, match="device"):
        DataLoader(ROWS, framework=framework, device=device)


def test_numpy_cannot_be_pinned():
    with pytest.raises(ValueError, match="pin_memory needs framework"):
        DataLoader(ROWS, pin_memory=True)


@pytest.mark.parametrize(
    ("module", "device"),
    [(torch, "cpu"), (torch, torch.device("cpu")), (paddle, "cpu"), (paddle, paddle.CPUPlace())],
)
def test_the_cpu_is_a_device(module, device):
    batch = first(framework=module.__name__, device=device)
    assert isinstance(batch["x"], module.Tensor)
    assert batch["x"].tolist() == [[0] * 3, [1] * 3]


def test_a_paddle_tensors_own_place_is_a_device():
    assert first(framework="paddle", device=paddle.ones([1]).cpu().place)["x"].place.is_cpu_place()


def test_tensors_reach_any_device_and_strings_stay():
    batch = first(framework="torch", device="meta")
    assert (batch["x"].device.type, list(batch["name"])) == ("meta", ["0", "1"])


def test_objects_move_by_their_own_rules():
    packed, pair = TorchBackend("meta").move(
        [pack_sequence([torch.ones(2)]), Pair(torch.ones(1), Graph())]
    )
    assert (packed.data.device.type, packed.batch_sizes.device.type) == ("meta", "cpu")
    assert (pair.tensor.device.type, pair.other.where) == ("meta", "meta")


def test_pinning_without_an_accelerator_does_as_the_framework_does(monkeypatch, recwarn):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: False)
    assert first(framework="paddle", pin_memory=True)["x"].place.is_cpu_place()
    assert not [warning for warning in recwarn if "pin_memory" in str(warning.message)]
    with pytest.warns(UserWarning, match="no accelerator"):
        assert not first(framework="torch", pin_memory=True)["x"].is_pinned()


def test_pinning_copies_each_tensor_and_asks_each_object(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: ("pinned", tensor.tolist()))
    batch = first(
        framework="torch", pin_memory=True, collate_fn=lambda _: [np.arange(2), Graph(), "text"]
    )
    assert (batch[0], batch[1].where, batch[2]) == (("pinned", [0, 1]), "pinned", "text")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_expanded_tensor_can_be_pinned(monkeypatch, workers):
    def pin_memory(tensor):  # torch's own keeps the strides too.
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    def collate(rows):
        expanded = torch.arange(3).expand(len(rows), 3)
        with_attribute = expanded.detach()
        with_attribute.meaning = "positions"
        return expanded, with_attribute

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    options = {"collate_fn": collate, "framework": "torch", "pin_memory": True}
    batch = next(iter(DataLoader(ROWS, 2, num_workers=workers, **options)))
    assert [field.tolist() for field in batch] == [[[0, 1, 2]] * 2] * 2


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16", ">f4"]
)
def test_paddle_gets_every_type_and_layout(dtype):
    whole = np.arange(12).reshape(3, 4).astype(dtype)
    arrays = [whole, whole.T, whole[::-1, ::2], whole[:0], np.array(whole[0, 1])]
    for array, tensor in zip(
        arrays, first(framework="paddle", collate_fn=lambda _: arrays), strict=True
    ):
        np.testing.assert_array_equal(tensor.numpy(), array.astype(whole.dtype.name), strict=True)
        assert tensor.stop_gradient


def test_a_paddle_batch_can_go_through_dlpack_and_be_dropped():
    faulthandler.dump_traceback_later(60, exit=True)  # The deadlock would hold the GIL.
    try:
        batch = first(framework="paddle")
        again = paddle.from_dlpack(batch["x"])
        del batch
        assert again.tolist() == [[0] * 3, [1] * 3]
        del again
    finally:
        faulthandler.cancel_dump_traceback_later()
