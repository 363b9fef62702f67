"""What the differential suites share: seeded cases, and a form in which batches can be compared."""

import collections
import dataclasses
import random
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from feedline._batches.tensors import as_array, framework_of
from tests.support import on_loopback

Point = collections.namedtuple("Point", "x y")

DTYPES = ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "u2"]
SHAPES = [(), (1,), (3,), (2, 3), (2, 1, 2)]


def structure(rng, to_tensor, shapes=SHAPES, depth=0):
    """A function from an index to a sample, of a shape drawn from `rng`."""
    if depth < 3 and rng.random() < (0.85 if depth == 0 else 0.35):
        parts = [structure(rng, to_tensor, shapes, depth + 1) for _ in range(rng.randint(2, 3))]
        wrap = rng.choice(
            [
                tuple,
                list,
                lambda items: dict(zip("abc", items, strict=False)),
                lambda items: collections.OrderedDict(zip("zyx", items, strict=False)),
                lambda items: collections.UserDict(enumerate(items)),
                lambda items: Point(*items[:2]),
            ]
        )
        return lambda i: wrap([part(i) for part in parts])
    dtype = rng.choice(DTYPES)
    shape = rng.choice(shapes)

    def array(i, dtype=dtype):
        return np.asarray(np.arange(np.prod(shape)).reshape(shape) + i).astype(dtype)

    return rng.choice(
        [
            array,
            array,
            lambda i: array(i).T,
            lambda i: to_tensor(array(i, "f4")),
            lambda i: to_tensor(array(i, "i8")),
            lambda i: np.array(i).astype(dtype if dtype != "u2" else "i4")[()],
            lambda i: int(i),
            lambda i: i / 3,
            lambda i: bool(i % 2),
            lambda i: i / 2 if i % 2 else int(i),
            lambda i: f"text {i}",
            lambda i: b"%d" % i,
        ]
    )


def plain(value):
    """Everything about a batch that a script could depend on, as values that == compares."""
    if framework_of(value) or isinstance(value, (np.ndarray, np.generic)):
        array = as_array(value)
        extras = [str(getattr(value, name, None)) for name in ("place", "stop_gradient")]
        return type(value).__name__, str(value.dtype), array.shape, array.tobytes(), extras
    if type(value).__name__ == "DenseTensor":
        return "DenseTensor", str(value._dtype()), plain(np.array(value))
    if isinstance(value, Mapping):
        return type(value).__name__, [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        return type(value).__name__, [plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return type(value).__name__, plain(vars(value))
    return type(value).__name__, value


def seed_python_and_numpy(seed):
    random.seed(seed)
    np.random.seed(seed)


def run_offline(*arguments):
    return on_loopback(sys.executable, *arguments, env={"OMP_NUM_THREADS": "1"})
