"""Datasets for the cache's tests. Fresh interpreters import this, so it is light."""

import collections
import dataclasses
import os
from pathlib import Path

import numpy as np

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


def picture(index):
    return np.full((20, 50), index, np.uint8), index


def of_every_kind(index):
    """The frozen cache holds these, so they must never change."""
    import PIL.Image

    return {
        "plain": [index, 2**70, -0.5, "é", None, True, 1j],
        "bytes": (b"\0" * index, bytearray(b"ab"), memoryview(b"cd")),
        "arrays": Pair(np.arange(6, dtype=">i2").reshape(2, 3) + index, np.float32(index)),
        "fields": np.array([(index, b"x")], [("a", "<u4"), ("b", "S2")]),
        index: Record(collections.OrderedDict(b=1, a=2)),
        "image": PIL.Image.new("RGB", (2, 1), (index, 2, 3)),
    }


class Counted:
    """Logs each read in a file, from whichever process."""

    def __init__(self, log, length=24, function=picture):
        self.log, self.length, self.function = Path(log), length, function
        self.log.touch()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.function(range(self.length)[index])
        descriptor = os.open(self.log, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, f"{index} ".encode())
        os.close(descriptor)
        return sample

    def reads(self):
        """The indices that have been read since the last call."""
        found = sorted(map(int, self.log.read_text().split()))
        self.log.write_text("")
        return found


def exactly(value):
    """A value that is equal only for samples with the same types and contents throughout."""
    kind = type(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, [exactly(item) for item in value.items()]
    if isinstance(value, (list, tuple)):
        return kind, [exactly(item) for item in value]
    if dataclasses.is_dataclass(value):
        return kind, exactly(vars(value))
    if kind.__module__.startswith("PIL"):
        return kind, value.mode, value.size, value.tobytes(), value.getpalette(None), value.info
    return kind, bytes(value) if kind is memoryview else repr(value)


def read_all(dataset):
    return [exactly(dataset[index]) for index in range(len(dataset))]
