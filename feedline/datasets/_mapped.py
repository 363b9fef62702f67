"""A dataset whose samples are a function of another's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline._system.checks import flag
from feedline.datasets._base import is_stream
from feedline.datasets._blocks import rows_of
from feedline.datasets._traits import Traits, batch_reader, is_stateful, running, traits
from feedline.datasets._wrappers import Wrapper


class MappedDataset(Wrapper):
    """Applies `function` to each sample of an indexed dataset, a stream or a table.

    It keeps the dataset's order, its division among ranks and its checkpoints. A table's samples
    are its rows.

    Args:
        dataset: Anything that `DataLoader` takes.
        function: Takes a sample, and returns the sample to use in its place.
        batched: Call `function` with a list of samples, which is usually a whole batch. It must
            return as many samples.
    """

    def __init__(self, dataset: Any, function: Callable[[Any], Any], *, batched: bool = False):
        is_dataset = hasattr(type(dataset), "__getitem__") or is_stream(dataset)
        if isinstance(dataset, (str, bytes, type)) or not is_dataset:
            raise TypeError(f"dataset must have __getitem__ or __iter__, got {dataset!r:.80}")
        if not callable(function):
            raise TypeError(f"function must be callable, got {function!r:.80}")
        self.datasets, self.function, self.batched = [dataset], function, flag("batched", batched)

    @property
    def dataset(self) -> Any:
        return self.datasets[0]

    def __len__(self) -> int:
        return len(self.dataset)

    def __bool__(self) -> bool:
        return self._wraps_a_stream() or bool(len(self))

    def __getitem__(self, index: Any) -> Any:
        return self._map_one(self.dataset[index])

    def __iter__(self) -> Iterator[Any]:
        if not self._wraps_a_stream():
            return map(self.__getitem__, range(len(self)))
        if traits(self.dataset).kind == "table":
            return self._share(0, 1)
        # Unlike a generator, `map` can go on after an error, so that a bad sample can be skipped.
        return map(self._map_one, self.dataset)

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], Any]:
        if self._wraps_a_stream() or not (self.batched or batch_reader(self.dataset)):
            raise AttributeError("__getitems__")
        return lambda indices: self._map_many(self._read_part(0, list(indices)))

    @property
    def state_dict(self) -> Callable[[], Any]:
        return self._stateful_stream().state_dict  # type: ignore[no-any-return]

    @property
    def load_state_dict(self) -> Callable[[Any], None]:
        return self._stateful_stream().load_state_dict  # type: ignore[no-any-return]

    def _stateful_stream(self) -> Any:
        if not is_stateful(self.dataset):
            raise AttributeError("the dataset inside has no state_dict")
        return self.dataset

    def _wraps_a_stream(self) -> bool:
        return is_stream(self.dataset)

    def _share(self, lane: int, lanes: int) -> Iterator[Any]:
        """One lane's part of a table's rows, mapped."""
        known = self._traits()
        assert known.map_samples is not None
        for batch in known.unmapped._share(lane, lanes):
            yield from known.map_samples([batch] if known.unmapped._by_row else rows_of(batch))

    def _map_one(self, sample: Any) -> Any:
        return self._map_many([sample])[0] if self.batched else self.function(sample)

    def _map_many(self, samples: list[Any]) -> list[Any]:
        if not self.batched:
            return [self.function(sample) for sample in samples]
        count, mapped = len(samples), self.function(samples)
        is_list = isinstance(mapped, (list, tuple)) or getattr(mapped, "ndim", 0) > 0
        if not is_list or len(mapped) != count:
            found = f"{len(mapped)} samples" if is_list else f"a {type(mapped).__name__}"
            raise ValueError(
                f"With batched=True, function must return a list of as many samples as it is "
                f"given. It was given {count}, and returned {found}"
            )
        return list(mapped)

    def _traits(self) -> Traits:
        # The samples keep their places, so the dataset's traits hold, but for those named here.
        known = traits(self.dataset)
        is_thread_safe = known.thread_safe and running([self.function]).thread_safe
        mapped = known._replace(thread_safe=is_thread_safe, draws=True, views=False)
        mapped = mapped._replace(gather=Traits().gather, read_many=None)
        if (inner := known.map_samples) is not None:
            return mapped._replace(map_samples=lambda samples: self._map_many(inner(samples)))
        if known.kind in ("table", "packed") or (known.kind == "stream" and self.batched):
            return mapped._replace(unmapped=self.dataset, map_samples=self._map_many)
        return mapped
