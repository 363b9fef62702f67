"""Everything that the loader knows about a dataset. The loader asks `traits`, and nothing else.

Our own datasets describe themselves, in `Builtin._traits`. Arrays, and the datasets of torch,
Paddle, Hugging Face and webdataset, are recognised here. Any other dataset gets the defaults.
"""

from __future__ import annotations

import functools
import json
import sys
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline._batches.tensors import as_array, framework_of, is_plain_tensor
from feedline._system.attributes import own_attribute
from feedline.datasets import _gather, _known_streams
from feedline.datasets._base import Dataset, is_stream
from feedline.datasets._gather import Gather
from feedline.samplers._blocks import BlockSampler

Fingerprint = dict[str, Any]

PART_PREFIX = "datasets["  # starts each key that a wrapper's fingerprint takes from a part
_MOST_LISTED_PARTS = 16  # Any further parts share one checksum, which keeps checkpoints small.


def _nothing(*_: Any) -> None:
    return None


class Traits(NamedTuple):
    """The defaults are those of a dataset that we know nothing about."""

    kind: Literal["indexed", "stream", "table", "packed"] = "indexed"

    # Where the dataset may be read.
    thread_safe: bool = False
    inline_safe: bool = False  # Reading it leaves nothing behind that a later fork would share.
    fork_safe: bool = True
    draws: bool = True  # It runs the user's code, which may draw random numbers.
    views: bool = False  # Its samples are views of mapped files, which a process could only copy.

    caches: tuple[Any, ...] = ()  # the `CachedDataset`s in it, which the report describes

    # What a checkpoint needs.
    fingerprint: Callable[[], Fingerprint] = dict  # what decides its samples, apart from its length
    # Goes back to the version of the data that a fingerprint names. True if that changed anything.
    rewind: Callable[[Mapping[str, Any]], bool | None] = _nothing
    hidden_samples: int = 0  # tar samples in hidden folders, which version 0.1.0 didn't leave out
    mixtures: tuple[Any, ...] = ()  # the outermost `MixedDataset`s, which have to be told the epoch

    # For an indexed dataset.
    read_many: Callable[[Sequence[Any]], Any] | None = None  # its `__getitems__`
    gather: Callable[[], Gather | None] = _nothing  # copies whole batches out of its present arrays
    # The shuffle that keeps its reads close together, given the batch size and the world size.
    order: Callable[[int, int], BlockSampler | None] = _nothing

    # For a stream.
    one_shot: bool = False  # It is an iterator, and `iter()` doesn't take it back to its start.
    never_restarts: bool = False  # Reaching its end doesn't take it back either.
    stateful: bool = False  # Its `state_dict()` holds all that is needed to resume.
    seeds_itself: bool = False  # It asks torch for its lane, and looks after its own generators.
    max_lanes: Callable[[int], int] = lambda world: 1  # that it can divide itself over, on a rank
    splits_ranks: bool | None = False  # None means that only some of its parts do.

    # For a `MappedDataset` that isn't indexed, whose function is applied to whole batches.
    unmapped: Any = None
    map_samples: Callable[[list[Any]], list[Any]] | None = None


PLAIN = Traits(thread_safe=True, inline_safe=True, draws=False)


def traits(dataset: Any) -> Traits:
    """Work out what is known about the dataset as it is now."""
    known = _by_type(dataset)
    changes: dict[str, Any] = {}
    is_default = isinstance(getattr(type(dataset), "thread_safe", None), _DefaultThreadSafe)
    declared = (
        vars(dataset).get("thread_safe") if is_default else own_attribute(dataset, "thread_safe")
    )
    if isinstance(declared, bool):
        changes.update(thread_safe=declared, inline_safe=known.inline_safe or declared)
    if not is_stream(dataset):
        changes.update(read_many=batch_reader(dataset))
    elif known.kind not in ("table", "packed"):
        is_complete = is_stateful(dataset) and not _known_streams.has_shuffle_buffer(dataset)
        changes.update(kind="stream", stateful=is_complete)
    return known._replace(**changes)


class _DefaultThreadSafe:
    """Gives `thread_safe` a value which, unlike a property, a subclass or instance can replace."""

    def __get__(self, dataset: Any, owner: type) -> Any:
        return self if dataset is None else _by_type(dataset).thread_safe


class Builtin(Dataset[Any]):
    """The base of all our datasets."""

    thread_safe: Any = _DefaultThreadSafe()
    """Whether the loader may read the dataset in threads. Set it to override feedline's answer."""

    @abstractmethod
    def _traits(self) -> Traits:
        """Describe the dataset. `traits` adds `read_many` and `stateful`, and a stream's `kind`."""


def running(functions: Sequence[Any]) -> Traits:
    """The traits of a dataset of ours that calls these functions of the user's. None is ignored."""
    if not (given := [function for function in functions if function is not None]):
        return PLAIN
    is_thread_safe = all(own_attribute(function, "thread_safe") is True for function in given)
    return Traits(thread_safe=is_thread_safe, inline_safe=True)


def forwarded(datasets: Sequence[Any]) -> Traits:
    """The traits that a wrapper has from its parts, whichever of their samples it takes."""
    parts = [traits(dataset) for dataset in datasets]
    splits = {part.splits_ranks for part in parts}

    def fingerprint() -> Fingerprint:
        each = [part.fingerprint() for part in parts]
        for own, part, dataset in zip(each, parts, datasets, strict=True):
            if len(parts) > 1 and part.kind == "indexed":  # The lengths decide where each starts.
                own["length"] = length_of(dataset)
        listed, rest = each[:_MOST_LISTED_PARTS], each[_MOST_LISTED_PARTS:]
        if rest:
            listed.append({"and later": zlib.crc32(json.dumps(rest, sort_keys=True).encode())})
        return {f"{PART_PREFIX}{n}].{k}": v for n, own in enumerate(listed) for k, v in own.items()}

    def rewind(saved: Mapping[str, Any]) -> bool:
        changed = False
        for number, part in enumerate(parts[:_MOST_LISTED_PARTS]):
            prefix = f"{PART_PREFIX}{number}]."
            own = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
            changed |= bool(part.rewind(own))
        return changed

    return Traits(
        thread_safe=all(part.thread_safe for part in parts),
        inline_safe=all(part.inline_safe for part in parts),
        fork_safe=all(part.fork_safe for part in parts),
        draws=any(part.draws for part in parts),
        views=all(part.views for part in parts),
        caches=tuple({id(each): each for part in parts for each in part.caches}.values()),
        fingerprint=fingerprint,
        rewind=rewind,
        hidden_samples=sum(part.hidden_samples for part in parts),
        mixtures=tuple({id(each): each for part in parts for each in part.mixtures}.values()),
        one_shot=any(part.one_shot for part in parts),
        never_restarts=any(part.never_restarts for part in parts),
        seeds_itself=any(part.seeds_itself for part in parts),
        max_lanes=lambda world: min((part.max_lanes(world) for part in parts), default=1),
        splits_ranks=splits.pop() if len(splits) == 1 else None,
    )


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError, RuntimeError):  # Paddle's streams raise the last.
        return None


def gathers_of(count: int) -> Callable[[Any], Gather | None]:
    """Return a function that gives the gather of any of a wrapper's `count` parts.

    It inspects each part only once, but notices a part that the loop has put in another's place.
    """
    known: dict[int, tuple[Any, Traits]] = {}  # Holding a part keeps its id from being reused.

    def gather_of(part: Any) -> Gather | None:
        if id(part) not in known:
            if len(known) >= count:
                known.clear()
            known[id(part)] = part, _by_type(part)
        return known[id(part)][1].gather()

    return gather_of


def batch_reader(dataset: Any) -> Callable[[Sequence[Any]], Any] | None:
    """The dataset's `__getitems__`, unless calling it would pass over a `__getitem__`."""
    kind = type(dataset)
    owner = next((base for base in kind.__mro__ if "__getitems__" in vars(base)), kind)
    if hasattr(owner, "__getitem__") and owner.__getitem__ is not kind.__getitem__:
        return None
    # torch's wrappers call whatever `__getitems__` their parts seem to have.
    if owner.__module__.startswith("torch.") and not all(map(batch_reader, _parts_of(dataset))):
        return None
    reader: Callable[[Sequence[Any]], Any] | None = own_attribute(dataset, "__getitems__")
    return reader


def is_stateful(stream: Any) -> bool:
    """Methods that `__getattr__` forwards don't count, as the wrapper may hold samples itself."""
    return all(own_attribute(stream, name) for name in ("state_dict", "load_state_dict"))


def is_one_shot(iterable: Any) -> bool:
    """Whether it is an iterator whose `__iter__` certainly doesn't take it back to its start."""
    if not isinstance(iterable, Iterator):
        return False
    kind = type(iterable)
    code = getattr(kind.__iter__, "__code__", None)
    resets = code is not None and bool(code.co_names)  # A bare `return self` names nothing.
    return not (resets or any(base.__name__ == "IterableDataset" for base in kind.__mro__))


def reads_as_ours(dataset: Any) -> bool:
    """Whether the user has overridden none of the methods through which samples come."""
    kind: Any = type(dataset)
    return defines_only_ours(kind, "__getitem__", "__getitems__", "__iter__")


@functools.lru_cache(maxsize=256)
def defines_only_ours(kind: Any, *methods: str) -> bool:
    """Whether none of the user's classes among these bases defines one of the methods."""
    definers = (base for base in kind.__mro__ if not vars(base).keys().isdisjoint(methods))
    return all(base.__module__.startswith(("feedline.", "collections.abc")) for base in definers)


def _by_type(dataset: Any) -> Traits:
    if Builtin in type(dataset).__mro__:
        own: Traits = dataset._traits()
        return own if reads_as_ours(dataset) else _with_unknown_reading(own)
    if type(dataset) in (list, tuple, range, dict):
        return PLAIN
    if type(dataset) in (np.ndarray, np.memmap) or _is_tensor(dataset):
        return PLAIN._replace(gather=lambda: _gather_tensors([dataset], "array"))
    if _reads_as_torch(dataset, "TensorDataset") and all(map(_is_tensor, dataset.tensors)):
        return PLAIN._replace(gather=lambda: _gather_tensors(dataset.tensors, "tuple"))
    if parts := _parts_of(dataset):
        return _of_a_frameworks_wrapper(dataset, forwarded(parts))
    if is_one_shot(dataset):
        # An iterator that is written in Python may yet reset itself when it ends.
        return Traits(one_shot=True, never_restarts=not hasattr(dataset.__next__, "__code__"))
    if (division := _known_streams.division_of(dataset)) is not None:
        return Traits(seeds_itself=True, max_lanes=division[0], splits_ranks=division[1])
    return Traits()


def _with_unknown_reading(known: Traits) -> Traits:
    """Keep only what still holds when the user's code decides how samples are read."""
    kept = ("fork_safe", "caches", "fingerprint", "rewind", "hidden_samples", "mixtures", "order")
    return Traits(**{name: getattr(known, name) for name in kept})


def _of_a_frameworks_wrapper(dataset: Any, known: Traits) -> Traits:
    gather_of = gathers_of(len(_parts_of(dataset)))

    def gather_subset() -> Gather | None:
        chosen = as_array(dataset.indices) if framework_of(dataset.indices) else dataset.indices
        return _gather.of_subset(gather_of(dataset.dataset), chosen)

    def gather_parts() -> Gather | None:
        if len(dataset) != dataset.cumulative_sizes[-1]:
            return None
        return _gather.of_parts(dataset.datasets, [0, *dataset.cumulative_sizes], gather_of)

    if _reads_as_torch(dataset, "Subset"):
        return known._replace(gather=gather_subset)
    if _reads_as_torch(dataset, "ConcatDataset"):
        return known._replace(gather=gather_parts)
    return _with_unknown_reading(known)


def _gather_tensors(values: Sequence[Any], form: str) -> Gather | None:
    if not all(isinstance(value, np.ndarray) or is_plain_tensor(value) for value in values):
        return None
    return _gather.of_arrays([as_array(v) if is_plain_tensor(v) else v for v in values], form)


def _parts_of(dataset: Any) -> list[Any]:
    """The datasets inside one of torch's or Paddle's wrappers."""
    modules = [sys.modules.get(name) for name in ("torch.utils.data", "paddle.io")]

    def is_a(*names: str) -> bool:
        return any(issubclass(type(dataset), getattr(m, n, ())) for m in modules for n in names)

    if is_a("Subset"):
        return [dataset.dataset]
    if is_a("ConcatDataset", "ChainDataset", "StackDataset", "ComposeDataset"):
        parts = own_attribute(dataset, "datasets")
        if isinstance(parts, (list, tuple, dict)):
            return list(parts.values() if isinstance(parts, dict) else parts)
    return []


def _is_tensor(value: Any) -> bool:
    """A user's subclass of a tensor doesn't count, since it may be indexed in its own way."""
    is_frameworks = type(value).__module__.startswith(("torch", "paddle", "jax"))
    return is_frameworks and framework_of(value) is not None


def _reads_as_torch(dataset: Any, name: str) -> bool:
    kind, stock = type(dataset), getattr(sys.modules.get("torch.utils.data"), name, ())
    return issubclass(kind, stock) and all(
        getattr(kind, method, None) is getattr(stock, method, None)
        for method in ("__getitem__", "__getitems__")
    )
