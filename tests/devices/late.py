"""A stand-in for CUDA that does its work as late as the rules allow, or at random moments.

It sits under the real backends, in place of the frameworks' stream, event and memory calls.
"""

import contextlib
import random
import weakref
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np

from feedline._devices.backends import PaddleBackend, TorchBackend


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.done = gpu, deque(), 0

    def run_to(self, count):
        while self.done < count:
            self.queue.popleft()()
            self.done += 1

    def synchronize(self):
        self.record_event().synchronize()

    def record_event(self):
        return Event(self, self.done + len(self.queue))

    def wait_event(self, event):
        self.queue.append(event.synchronize)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def query(self):
        self.stream.gpu.make_progress()
        return self.stream.done >= self.count

    def synchronize(self):
        self.stream.run_to(self.count)


class DeviceTensor:
    """Its block is reused as soon as it dies, as a caching allocator's is."""

    def __init__(self, gpu, shape):
        self.gpu, free = gpu, gpu.free[tuple(shape)]
        gpu.blocks += not free
        self.block = free.pop() if free else np.full(shape, -1.0)
        weakref.finalize(self, free.append, self.block)

    def copy_(self, source, blocking=None, non_blocking=False):
        assert non_blocking or blocking is False
        gpu, block, address = self.gpu, self.block, source.data_ptr()
        # A raw pointer, which keeps nothing alive.
        layout = {"data": (address, True), "shape": block.shape, "typestr": "<f8", "version": 3}
        pointer = SimpleNamespace(__array_interface__=layout)

        def copy():
            assert gpu.is_pinned(address), "a copy from memory that isn't pinned any more"
            block[...] = np.asarray(pointer)

        gpu.current.queue.append(copy)

    def record_stream(self, stream):
        assert stream is self.gpu.main


class Gpu:
    def __init__(self, seed=None):
        self.main, self.side = Stream(self), Stream(self)
        self.current = self.main
        self.free, self.blocks = defaultdict(list), 0
        self.registered, self.staged = {}, {}
        self.registrations = self.peak_pinned = self.blocking_copies = 0
        self.refuses = False
        self._random = None if seed is None else random.Random(seed)

    def make_progress(self):
        if self._random:
            stream = self._random.choice([self.main, self.side])
            stream.run_to(stream.done + self._random.randint(0, len(stream.queue)))

    def read(self, tensor, into):
        """Queue a kernel of the loop's that notes which values the tensor holds."""
        block = tensor.block
        self.main.queue.append(lambda: into.append((block.min(), block.max())))
        self.make_progress()

    def is_pinned(self, address):
        spans = {**self.registered, **self.staged}
        return any(start <= address < start + size for start, size in spans.items())

    def cudaHostRegister(self, address, size, flags):
        assert not self.is_pinned(address)
        self.registrations += 1
        if not self.refuses:
            self.registered[address] = size
            self._note_peak()
        return int(self.refuses)

    def cudaHostUnregister(self, address):
        del self.registered[address]

    def stage(self, tensor):
        copy = tensor.clone()
        self.staged[copy.data_ptr()] = copy.numpy().nbytes
        weakref.finalize(copy, self.staged.pop, copy.data_ptr(), None)
        self._note_peak()
        return copy

    def move(self, part):
        if not hasattr(part, "data_ptr"):
            return part
        self.blocking_copies += 1
        self.main.synchronize()
        target = DeviceTensor(self, part.shape)
        target.block[...] = part.numpy()
        return target

    @contextlib.contextmanager
    def on(self, stream):
        self.current = stream
        yield
        self.current = self.main

    def backend(self, framework):
        streams = {"Stream": lambda _: self.side, "current_stream": lambda _: self.current}
        if framework == "torch":
            backend = TorchBackend("cpu")
            backend._torch = _Overlay(
                backend._torch,
                empty_like=lambda tensor, device: DeviceTensor(self, tensor.shape),
                cuda=SimpleNamespace(
                    **streams, stream=self.on, cudart=lambda: self, device=contextlib.nullcontext
                ),
            )
        else:
            backend = PaddleBackend("cpu")
            backend._runtime = lambda: self
            backend._paddle = _Overlay(
                backend._paddle,
                empty=lambda shape, dtype: DeviceTensor(self, shape),
                device=SimpleNamespace(current_stream=streams["current_stream"]),
            )
        backend.pin, backend.move = self.stage, self.move
        return backend

    def _note_peak(self):
        pinned = sum(self.registered.values()) + sum(self.staged.values())
        self.peak_pinned = max(self.peak_pinned, pinned)


class _Overlay(SimpleNamespace):
    def __init__(self, module, **replaced):
        super().__init__(_module=module, **replaced)

    def __getattr__(self, name):
        return getattr(self._module, name)
