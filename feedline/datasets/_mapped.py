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
    """Applies a function to each sample of a dataset, in the loader's workers.

    The samples keep their order and their division among ranks, and checkpoints work as they do
    without it. The loader uses threads for it only if the function has the attribute
    `thread_safe = True`.

    Args:
        dataset: An indexed dataset, a stream or a table. A table's samples are its rows, as dicts.
            To work on a table's whole columns, which is faster, use the table's `transform`.
        function: A function that takes a sample, and returns the sample to give in its place.
        batched: If True, `function` takes a list of samples, and must return a list of as many.
            The list is usually a whole batch, which suits a tokenizer. It is shorter inside another
            wrapper, and while the loader looks for a bad sample. So the result for one sample must
            not depend on the others.

    Examples:
        >>> list(MappedDataset(range(4), lambda number: number**2))
        [0, 1, 4, 9]
        >>> def lengths(texts):
        ...     return [len(text) for text in texts]
        >>> list(MappedDataset(["a", "bcd"], lengths, batched=True))
        [1, 3]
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
        """The dataset whose samples the function is applied to."""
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
        """The `state_dict` method of the dataset inside. It exists only if that has one."""
        return self._stateful_stream().state_dict  # type: ignore[no-any-return]

    @property
    def load_state_dict(self) -> Callable[[Any], None]:
        """The `load_state_dict` method of the dataset inside. It exists only if that has one."""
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
            message = (
                f"With batched=True, function must return a list of as many samples as it is "
                f"given. It was given {count}, and returned {found}."
            )
            if hasattr(mapped, "keys"):
                message += ' Return one of its values, as in tokenizer(texts)["input_ids"].'
            raise ValueError(message)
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
