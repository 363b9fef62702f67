"""The few device calls that a converter needs, for torch and for Paddle."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

from feedline._batches.tensors import is_plain_tensor
from feedline._batches.tree import map_leaves
from feedline._system.libraries.paddle import cuda_runtime, general_place, place_named
from feedline._system.units import count

_PORTABLE = 1  # cudaHostRegisterPortable pins for every device, not just the current one.


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Backend(ABC):
    """One device. Making one checks that it exists, and creates no CUDA context."""

    kind: str  # "cpu", "cuda", or the name of a device that is copied to without a side stream
    ahead = 2  # How many batches to copy before the loop asks for them.

    @abstractmethod
    def can_pin(self) -> bool: ...

    @abstractmethod
    def pin(self, batch: Any) -> Any:
        """A copy of a batch, or of one tensor, in the framework's own pinned memory."""

    @abstractmethod
    def move(self, batch: Any) -> Any:
        """A batch, or any part of one, on the device. The source is free once this returns."""

    @abstractmethod
    def span(self, value: Any) -> tuple[int, int] | None:
        """The address and size of a plain host tensor. None for anything else."""

    @abstractmethod
    def empty_like(self, tensor: Any) -> Any:
        """A device buffer, which work already queued on the loop's stream may still be using."""

    @abstractmethod
    def copy_aside(self, copies: list[tuple[Any, Any]]) -> Event:
        """Queue (target, source) copies behind the loop's work so far, and return at once."""

    @abstractmethod
    def wait(self, event: Event, targets: list[Any]) -> None:
        """Hold back the loop's stream, but not the host, until the event."""

    @abstractmethod
    def _runtime(self) -> Any: ...

    def register(self, address: int, size: int) -> bool:
        """Pin memory in place. False if that can't be done."""
        runtime = self._runtime()
        return runtime is not None and not int(runtime.cudaHostRegister(address, size, _PORTABLE))

    def unregister(self, address: int) -> None:
        self._runtime().cudaHostUnregister(address)


class TorchBackend(Backend):
    def __init__(self, device: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        try:
            self._asked = device = torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device={device!r} is not a torch device: {error}") from None
        self.kind = device.type
        if self.kind not in ("cpu", "meta"):
            module: Any = getattr(torch, self.kind, None)
            if hasattr(module, "device_count"):
                _check_index(device, device.index or 0, module.device_count())
            else:
                try:
                    torch.empty(0, device=device)
                except Exception as error:
                    raise ValueError(f"device={str(device)!r} is not available") from error

    @cached_property
    def _device(self) -> Any:
        """Plain "cuda" means the device that is current at the first batch."""
        if self.kind == "cuda" and self._asked.index is None:
            return self._torch.device("cuda", self._torch.cuda.current_device())
        return self._asked

    @cached_property
    def _side(self) -> Any:
        return self._torch.cuda.Stream(self._device)

    def can_pin(self) -> bool:
        torch = self._torch
        accelerators = getattr(torch, "accelerator", torch.cuda)
        return bool(accelerators.is_available() and not torch.backends.mps.is_available())

    def pin(self, batch: Any) -> Any:
        return map_leaves(lambda part: _call(self._dense(part), "pin_memory"), batch, _pins_itself)

    def move(self, batch: Any) -> Any:
        return map_leaves(lambda part: _call(part, "to", self._device), batch, moves_itself)

    def span(self, value: Any) -> tuple[int, int] | None:
        return (value.data_ptr(), value.nbytes) if is_plain_tensor(value) else None

    def empty_like(self, tensor: Any) -> Any:
        return self._torch.empty_like(tensor, device=self._device)

    def copy_aside(self, copies: list[tuple[Any, Any]]) -> Any:
        cuda, side = self._torch.cuda, self._side
        side.wait_stream(cuda.current_stream(self._device))
        with cuda.stream(side):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return side.record_event()

    def wait(self, event: Event, targets: list[Any]) -> None:
        stream = self._torch.cuda.current_stream(self._device)
        stream.wait_event(event)
        for target in targets:  # The loop may have changed streams since they were made.
            target.record_stream(stream)

    def register(self, address: int, size: int) -> bool:
        with self._torch.cuda.device(self._device):  # Otherwise each rank would open GPU 0.
            if super().register(address, size):
                return True
            # CUDA reports the failure again at the next kernel launch, so launch one here.
            with suppress(RuntimeError):
                self._torch.ones(1, device=self._device)
            return False

    def unregister(self, address: int) -> None:
        with self._torch.cuda.device(self._device):
            super().unregister(address)

    def _runtime(self) -> Any:
        return self._torch.cuda.cudart()

    def _dense(self, part: Any) -> Any:
        """`pin_memory` keeps a tensor's strides, and then can't fill one that `expand` made."""
        torch = self._torch
        is_strided = isinstance(part, torch.Tensor) and part.layout == torch.strided
        is_expanded = is_strided and not part.is_nested and 0 in part.stride()
        return part.contiguous() if is_expanded else part


class PaddleBackend(Backend):
    """Paddle has one current stream and one current place for the whole process.

    Changing either would redirect the work of other threads, such as one that runs a dataset. So
    copies go on the current stream, and block if they are to another GPU than the current one.
    """

    ahead = 0  # On the loop's own stream, an early copy would overlap nothing.

    def __init__(self, device: Any) -> None:
        self._paddle = paddle = sys.modules["paddle"]
        device = "cpu" if device is None else device
        name = device.lower().replace("cuda", "gpu") if isinstance(device, str) else ""
        if (number := name.removeprefix("gpu:")).isdecimal() or name == "gpu":
            # Paddle ends the process when asked for a place that doesn't exist.
            _check_index(device, 0 if name == "gpu" else int(number), self._gpus())
        try:
            place = place_named(name) if name else device
        except ValueError as error:
            raise ValueError(f"device={device!r} is not a Paddle device: {error}") from None
        if (general := general_place(place)) is None:
            raise ValueError(f'device must be a Paddle place or a name like "gpu:0", not {place!r}')
        if general.is_gpu_place():
            self.kind, self._place = "cuda", paddle.CUDAPlace(general.gpu_device_id())
            self._name = f"gpu:{general.gpu_device_id()}"
        else:
            self.kind = self._name = "cpu" if general.is_cpu_place() else "other"
            self._place = place

    def can_pin(self) -> bool:
        return self._gpus() > 0

    def pin(self, batch: Any) -> Any:
        return self._map_tensors(lambda tensor: tensor.pin_memory(), batch)

    def move(self, batch: Any) -> Any:
        return self._map_tensors(lambda tensor: tensor.to(self._place, blocking=True), batch)

    def span(self, value: Any) -> tuple[int, int] | None:
        if not (isinstance(value, self._paddle.Tensor) and value.is_dense() and value.size):
            return None
        if not (value.place.is_cpu_place() and value.is_contiguous() and value.stop_gradient):
            return None
        if self._paddle.get_device() != self._name:
            return None
        return value.data_ptr(), int(value.size) * value.element_size()

    def empty_like(self, tensor: Any) -> Any:
        return self._paddle.empty(tensor.shape, tensor.dtype)

    def copy_aside(self, copies: list[tuple[Any, Any]]) -> Any:
        for target, source in copies:
            target.copy_(source, False)
        return self._paddle.device.current_stream(self._place).record_event()

    def wait(self, event: Event, targets: list[Any]) -> None:
        self._paddle.device.current_stream(self._place).wait_event(event)

    def _runtime(self) -> Any:
        return cuda_runtime()

    def _gpus(self) -> int:
        paddle = self._paddle
        return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0

    def _map_tensors(self, function: Callable[[Any], Any], batch: Any) -> Any:
        tensor = self._paddle.Tensor
        return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, tensor) else leaf, batch)


def moves_itself(container: Any) -> bool:
    """Whether a container has its own `to` method, as torch's PackedSequence does.

    A mapping is always moved item by item.
    """
    return not isinstance(container, Mapping) and callable(getattr(container, "to", None))


def _pins_itself(container: Any) -> bool:
    return callable(getattr(container, "pin_memory", None))


def _call(part: Any, method: str, *arguments: Any) -> Any:
    bound = getattr(part, method, None)
    return bound(*arguments) if callable(bound) else part


def _check_index(device: Any, index: int, available: int) -> None:
    if index >= available:
        raise ValueError(
            f"device={str(device)!r} is not available, because this process sees "
            f"{count(available, 'such device')}."
        )
