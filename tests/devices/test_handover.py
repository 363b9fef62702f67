import dataclasses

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
