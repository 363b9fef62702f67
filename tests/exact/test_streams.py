"""Each pass of each lane has a copy of the stream to itself."""

import collections
import functools
import gc
import multiprocessing
import os
import queue
import random
import signal
import threading
import warnings

import numpy as np
import pytest

from feedline import DataLoader, get_worker_info
from tests.support import StatefulStream, Stream, lists


def flat(loader):
    return [value for batch in lists(loader) for value in batch]


class Made:
    """Yields from `function(self, lane)`."""

    def __init__(self, function, **attributes):
        vars(self).update(attributes, function=function)

    def __iter__(self):
        return iter(self.function(self, get_worker_info()))


def through_a_buffer(self, lane):
    for start in range(3 * lane.id, 12, 3 * lane.num_workers):
        self.write(np.arange(start, start + 3))
        yield from map(int, self.view[:3])


def as_array(size):
    buffer = np.zeros(size, np.int64)
    dataset = Made(through_a_buffer, buffer=buffer, view=buffer[1:])
    dataset.write = lambda values: dataset.buffer.put([1, 2, 3], values)
    return dataset


def as_bytes(size):
    raw = bytearray(8 * size)
    dataset = Made(through_a_buffer, raw=raw, into=memoryview(raw), view=np.frombuffer(raw, "i8"))
    dataset.write = lambda values: dataset.into.__setitem__(slice(24), values.tobytes())
    return dataset


def as_tensor(size):
    import torch

    view = np.zeros(size, np.int64)
    dataset = Made(through_a_buffer, view=view, tensor=torch.from_numpy(view)[:3])
    dataset.write = lambda values: dataset.tensor.copy_(torch.from_numpy(values))
    return dataset


@pytest.mark.parametrize("size", [10, 200_000])
@pytest.mark.parametrize("make", [as_array, as_bytes, as_tensor])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.linux)])
def test_lanes_have_their_own_buffers_and_views_of_them(make, size, workers):
    dataset = make(size)
    assert sorted(flat(DataLoader(dataset, 1, lanes=2, num_workers=workers))) == list(range(12))
    assert not dataset.view.any()


@pytest.mark.linux
@pytest.mark.parametrize("start", ["inline", "fork", "spawn"])
def test_large_arrays_that_lanes_only_read_are_held_once(start, monkeypatch):
    def read(self, lane):
        assert self.tokens.all()
        address = self.tokens.ctypes.data
        with open("/proc/self/smaps") as smaps:
            entries = smaps.read().split("VmFlags:")
        for entry in entries:
            span, _, offset, _, inode = next(x for x in entry.split("\n") if "-" in x).split()[:5]
            low, high = (int(end, 16) for end in span.split("-"))
            if low <= address < high:
                yield inode, offset, int(entry.split("Anonymous:")[1].split()[0])
                return

    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn" if start == "spawn" else "fork")
    dataset, workers = Made(read, tokens=np.ones(4_000_000, "u2")), 0 if start == "inline" else 2
    ((inode, _, own_kilobytes),) = set(DataLoader(dataset, None, lanes=4, num_workers=workers))
    assert inode != "0"
    assert own_kilobytes == 0


def test_a_stream_that_holds_a_lock_is_copied_round_it():
    def shuffled(self, lane):
        with self.lock:
            random.shuffle(self.files)
        return self.files

    def run(workers):
        dataset = Made(shuffled, lock=threading.Lock(), files=list(range(9)))
        loader = DataLoader(dataset, 9, seed=0, num_workers=workers)
        return lists(loader), lists(loader), dataset.files

    assert run(0) == run(1 if hasattr(os, "fork") else 0)
    assert run(0)[2] == list(range(9))


def test_what_exists_to_be_shared_stays_live_during_a_pass():
    class Replay(collections.UserList):
        def __deepcopy__(self, memo):
            return self

    def read(self, lane):
        for _ in range(2):
            yield self.inbox.get(timeout=5), self.level.value, self.raw.value, self.replay[-1]

    held = {"level": multiprocessing.Value("i"), "raw": multiprocessing.RawValue("i")}
    dataset = Made(read, inbox=queue.Queue(), replay=Replay(), **held)
    batches = iter(DataLoader(dataset, None, num_workers=0))
    for step in (1, 2):
        dataset.level.value = dataset.raw.value = step
        dataset.inbox.put(step), dataset.replay.append(step)
        assert next(batches) == (step,) * 4


def test_a_global_generators_method_still_follows_the_seed():
    dataset = Made(lambda self, _: [self.python(), self.numpy()], python=random.random)
    dataset.numpy = np.random.rand
    first, second = (flat(DataLoader(dataset, seed=0, num_workers=n)) for n in (0, 1))
    assert first == second


@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
@pytest.mark.parametrize("before", [0, 2, 99])
def test_a_text_file_keeps_its_newline_in_copies(tmp_path, newline, before):
    def lines(self, lane):
        self.file.seek(0)
        return list(self.file)[lane.id :: 2]

    (tmp_path / "text").write_bytes(b"a\rb\nc\r\nd\n")
    with open(tmp_path / "text", newline=newline) as file:
        file.read(before)
        got = list(DataLoader(Made(lines, file=file), None, lanes=2, num_workers=0))
        file.seek(0)
        assert got == list(file)


def test_a_wrapper_is_not_resumed_from_the_state_that_it_forwards():
    class Doubled:
        inner = None

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __iter__(self):
            return (value for sample in self.inner for value in (sample, sample))

    def build():
        dataset = Doubled()
        dataset.inner = StatefulStream(3)
        return DataLoader(dataset, 3, num_workers=0)

    loader, resumed = build(), build()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="replayed"):
        assert lists(resumed) == [[1, 2, 2]]


def test_skipping_never_loses_the_rest_of_an_inner_generator():
    class Chained:
        def __iter__(self):
            self.parts = [(1 // i for i in (1, 1)), self.broken()]
            return self

        def broken(self):
            yield from (1 // i for i in (0, 1, 1))

        def __next__(self):
            while self.parts:
                if (sample := next(self.parts[-1], None)) is not None:
                    return sample
                self.parts.pop()
            raise StopIteration

    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Chained(), num_workers=0, on_error="skip"))


def duplicate_warnings(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader), list(loader)
    return sum("duplicated" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (lambda lane: range(100), 1),
        (lambda lane: [{"x": np.full(3, i), "name": "n"} for i in range(4)], 1),
        (lambda lane: np.random.permutation(100), 1),
        (lambda lane: range(lane.id, 100, lane.num_workers), 0),
        (lambda lane: np.random.rand(100), 0),
        (lambda lane: [0, 1] * 50, 0),
        (lambda lane: [-2, -1, *range(lane.id, 100, lane.num_workers)], 0),
    ],
)
def test_only_a_duplicated_stream_gets_a_warning(samples, expected):
    dataset = Made(lambda _, lane: samples(lane))
    assert duplicate_warnings(DataLoader(dataset, 2, lanes=3, num_workers=0)) == expected


def test_torchs_workers_warn_of_a_duplicated_stream():
    import torch

    from feedline.torch import DataLoader

    for base, expected in ((Made(lambda *_: range(50)), 1), (Stream(50), 0)):
        base.__class__ = type("Stream", (type(base), torch.utils.data.IterableDataset), {})
        assert duplicate_warnings(DataLoader(base, 5, num_workers=2)) == expected


@pytest.mark.filterwarnings("ignore:Worker . was killed")
@pytest.mark.parametrize("left_early", [False, True])
def test_torchs_persistent_worker_is_replaced_without_losing_samples(left_early):
    import torch

    from feedline.torch import DataLoader

    class Shuffled(torch.utils.data.IterableDataset):
        mine = None

        def __iter__(self):
            self.mine = self.mine or list(range(get_worker_info().id, 200, 2))
            random.shuffle(self.mine)
            return ((i, os.getpid()) for i in self.mine)

    def collate(samples):
        return random.sample(samples, len(samples))

    with DataLoader(
        Shuffled(), 4, num_workers=2, persistent_workers=True, collate_fn=collate
    ) as it:
        next(iter(it)) if left_early else list(it)
        seen = []
        for step, batch in enumerate(it):
            seen += [index for index, _ in batch]
            if step == 20:
                os.kill(batch[0][1], getattr(signal, "SIGKILL", signal.SIGTERM))
        assert it.report().to_dict()["faults"]
    assert sorted(seen) == list(range(200))


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_copy_runs_neither_the_streams_del_nor_a_forwarded_deepcopy(lanes, tmp_path):
    class Scaled(Made):
        def __getattr__(self, name):
            return getattr(vars(self)["inner"], name)

        def __del__(self):
            (tmp_path / "deleted").touch()

    dataset = Scaled(lambda self, lane: 10 * self.inner[lane.id :: lanes], inner=np.arange(4))
    with DataLoader(dataset, lanes=lanes, num_workers=0) as loader:
        assert [flat(loader), flat(loader)] == [[0, 10, 20, 30]] * 2
    gc.collect()
    assert not (tmp_path / "deleted").exists()


def test_a_lone_lane_keeps_constants_and_its_own_callables():
    missing = object()

    class Table:
        def __init__(self):
            self.rows, self.table = [missing, 0], {}
            self.cached = functools.lru_cache(self.look_up)
            self.by_default = lambda key, table=self.table: table[key]

        def __getstate__(self):
            return {}

        def look_up(self, key):
            return self.table[key]

        def __iter__(self):
            self.table["key"] = 7
            yield from (self.rows[0] is missing, self.cached("key"), self.by_default("key"))

    assert flat(DataLoader(dataset := Table(), num_workers=0)) == [True, 7, 7]
    assert not dataset.table


@pytest.mark.linux
def test_a_tensor_over_a_mapped_file_is_not_copied(tmp_path):
    import torch

    tensor = torch.from_numpy(np.memmap(tmp_path / "file", "u1", "w+", shape=2 << 20))
    dataset = Made(lambda self, _: [self.tensor.data_ptr()], tensor=tensor)
    assert flat(DataLoader(dataset, num_workers=0)) == [tensor.data_ptr()]
