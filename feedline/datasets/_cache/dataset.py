"""A dataset that reads each of another's samples only once."""

from __future__ import annotations

import errno
import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

from feedline._random.seeding import PrivateGlobals
from feedline._system import worker_warnings
from feedline._system.checks import optional_integer
from feedline._system.errors import located
from feedline.datasets._cache import identity
from feedline.datasets._cache.changes import DrawDetector, epoch_dependent_part
from feedline.datasets._cache.counters import Counters, Event
from feedline.datasets._cache.encoding import Codec, Unsupported
from feedline.datasets._cache.status import CacheStatus
from feedline.datasets._cache.store import Full, Store
from feedline.datasets._traits import Traits, batch_reader, reads_as_ours, traits
from feedline.datasets._wrappers import Wrapper, is_indexed

_MISSING: Any = object()
_MOST_REFUSALS = 16  # After this many in a row, a process stops offering samples to a full store.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_DREW = (
    "the dataset drew random numbers while they were read, and caching would freeze its "
    "augmentation. Cache the part that draws none, and augment outside it: "
    "MappedDataset(CachedDataset(dataset), augment)"
)
_HAS_EPOCHS = (
    "{} has a set_epoch, so its samples may change in every epoch. Cache the part that stays the "
    "same, and put the part that needs the epoch outside the CachedDataset"
)
_UNSUPPORTED = (
    "it can't give back exactly what they hold. Have the dataset return an array, a tensor, a "
    "plain Python value or a PIL image's copy() in place of {}"
)


class CachedDataset(Wrapper):
    """Reads each sample of an indexed dataset once, and keeps it for all workers and epochs.

    Every read gives a new copy, so a transform may write into it. Don't change the dataset after
    you have wrapped it, because the cache goes on giving the samples that it has kept.

    A sample may hold arrays, CPU tensors of torch or Paddle, PIL images, bytes, text, numbers and
    None. They may be nested in lists, tuples, dicts, namedtuples and dataclasses. Nothing is
    pickled.

    The cache warns, and reads a sample from the dataset each time, in these cases:

    - The sample holds anything else, such as a set, or the file object that `Image.open` returns.
    - Its key isn't an integer from 0 to `len(dataset) - 1`.
    - The dataset or one of its transforms has a `set_epoch` method.
    - Reading it draws random numbers. The cache watches the global generators, `feedline.rng()`,
      and the generators that the dataset or its modules hold. It can't see a generator that is made
      for a single sample, as by `np.random.default_rng()` inside `__getitem__`.

    Args:
        dataset: A dataset that has `__len__` and `__getitem__`. It can't be a stream or a table.
        max_bytes: The size at which the cache stops growing. The remaining samples are then read
            from the dataset each time. The default is half of the free memory, or with `path` half
            of the free disk space.
        path: A folder to keep the samples in, where later runs and other ranks can use them too.
            The constructor raises a ValueError if the folder was filled from other data. It can't
            tell that your code has changed, so use a new folder then. Without `path`, the samples
            are kept in shared memory until you drop the dataset.

    Examples:
        Decode each image once, and take a new crop of it in every epoch:

        >>> decoded, crop = CachedDataset(ImageFolder("train")), RandomResizedCrop(224)
        >>> train = MappedDataset(decoded, lambda sample: (crop(sample[0]), sample[1]))
        >>> train[0][0].shape
        (3, 224, 224)
    """

    def __init__(
        self,
        dataset: Any,
        *,
        max_bytes: int | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(dataset, (str, bytes, type)) or not is_indexed(dataset):
            raise TypeError(
                f"dataset must have __len__ and __getitem__, and not be a stream or a table, got "
                f"{dataset!r:.80}"
            )
        self.datasets = [dataset]
        self._max_bytes = optional_integer("max_bytes", max_bytes)
        self._folder = None if path is None else _folder(path)
        self._length = len(dataset)
        self._codec, self._detector, self._counters = Codec(), DrawDetector(), Counters()
        self._store: Store | None = None  # None if the cache is disabled
        self._explained: set[Event] = set()
        self._refusals = 0
        if part := epoch_dependent_part(dataset):
            self._disable(_HAS_EPOCHS.format(part))
        elif self._folder is None:
            self._store = Store(self._length, self._max_bytes)
        elif self._length:
            self._open_folder(self._folder)

    @property
    def dataset(self) -> Any:
        """The dataset whose samples are cached."""
        return self.datasets[0]

    def __len__(self) -> int:
        length = len(self.dataset)
        if length != self._length and self._store is not None:
            self._disable(
                f"the dataset's length has changed from {self._length} to {length}. Make a new "
                "CachedDataset after changing the dataset"
            )
        return length

    def __getitem__(self, index: Any) -> Any:
        number = self._number_of(index)
        sample = _MISSING if number is None else self._look_up(number)
        if sample is _MISSING:
            key = index if number is None else number
            (sample,) = self._read_and_keep([number], lambda: [self.dataset[key]])
        return sample

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], Any]:
        if reads_as_ours(self) and batch_reader(self.dataset):
            return self._read_many
        raise AttributeError("__getitems__")

    def _read_many(self, indices: Sequence[Any]) -> list[Any]:
        """Ask the dataset for all the missing samples at once, and for each only once."""
        numbers = list(map(self._number_of, indices))
        samples = [_MISSING if number is None else self._look_up(number) for number in numbers]
        rows: list[int] = []
        repeats: list[int] = []
        seen = set()
        for row, number in enumerate(numbers):
            if samples[row] is _MISSING:
                (repeats if number is not None and number in seen else rows).append(row)
                seen.add(number)
        if rows:
            keys = [indices[row] if numbers[row] is None else numbers[row] for row in rows]
            read = functools.partial(self._read_part, 0, keys)
            found = self._read_and_keep([numbers[row] for row in rows], read)
            for row, sample in zip(rows, found, strict=True):
                samples[row] = sample
        for row in repeats:
            samples[row] = self[indices[row]]
        return samples

    def _number_of(self, index: Any) -> int | None:
        """The sample's place in the store, or None if it has none."""
        if self._store is None:
            return None
        if type(index) is not int:
            is_scalar = getattr(index, "ndim", None) == 0  # of NumPy or of a framework
            index = index.item() if is_scalar else None
        return index if type(index) is int and 0 <= index < self._length else None

    def _look_up(self, number: int) -> Any:
        assert self._store is not None
        try:
            if (record := self._store.get(number)) is None:
                return _MISSING
            sample = self._codec.decode(record)
        except Unsupported:  # This process doesn't know a class yet. It learns it from this read.
            return _MISSING
        except Exception:  # The record is `Damaged`, or can't be decoded despite its checksum.
            self._counters.add(Event.DAMAGED)
            return _MISSING
        self._counters.add(Event.HIT)
        return sample

    def _read_and_keep(self, numbers: list[Any], read: Callable[[], list[Any]]) -> list[Any]:
        """`read` gets the samples with these numbers from the dataset."""
        if self._store is None or self._refusals >= _MOST_REFUSALS:
            samples = read()
            self._counters.add(Event.DISABLED if self._store is None else Event.FULL, len(samples))
        else:
            samples, drew = self._detector.watch(self.dataset, read)
            for number, sample in zip(numbers, samples, strict=True):
                if number is None:
                    reason = f"their keys aren't integers from 0 to {self._length - 1}"
                    self._not_kept(Event.OTHER_KEY, reason)
                elif (record := self._encode(sample, drew)) is not None:
                    self._keep(number, record)
        self._counters.add(Event.MISS, len(samples))
        return samples

    def _encode(self, sample: Any, drew: bool) -> bytes | None:
        """The sample's record, or None if a later read couldn't be answered from one."""
        if drew:
            self._not_kept(Event.DREW, _DREW)
            return None
        try:
            return self._codec.encode(sample)
        except Unsupported as error:
            self._not_kept(Event.UNSUPPORTED, _UNSUPPORTED.format(error))
            return None

    def _keep(self, number: int, record: bytes) -> None:
        assert self._store is not None
        try:
            self._store.put(number, record)
        except Full as error:
            self._refusals += 1
            self._not_kept(Event.FULL, str(error))
        except OSError as error:
            self._not_kept(Event.WRITE_FAILED, self._cannot_write(error))
        else:
            self._refusals = 0

    def _open_folder(self, folder: str) -> None:
        """Check that the folder is new, or was filled from this dataset."""
        if not (records := self._read_compared_samples()):
            self._disable(f"none of the samples that would identify it in {folder} can be kept")
            return
        # By now, a dataset that sets itself up on its first read has done so.
        present = identity.of_dataset(self.dataset) | identity.of_records(records)
        try:
            store = Store(self._length, self._max_bytes, folder, present)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                error.filename = error.filename or folder
                raise
            self._disable(self._cannot_write(error))
            return
        if difference := identity.difference(store.identity, present):
            raise ValueError(
                f"The cache in {folder} was filled from other data: {difference}. Delete it, or "
                "pass another path."
            )
        self._store = store
        for number, record in records.items():
            self._keep(number, record)

    def _read_compared_samples(self) -> dict[int, bytes]:
        """Encode the samples that identify the dataset. It raises only if none can be read."""
        numbers, records, errors = identity.compared_samples(self._length), {}, []
        for number in numbers:
            try:
                with PrivateGlobals(0):
                    read = functools.partial(operator.getitem, self.dataset, number)
                    sample, drew = self._detector.watch(self.dataset, read)
            except Exception as error:
                errors.append(located(error, f"while CachedDataset read sample {number}"))
                continue
            self._counters.add(Event.MISS)
            if (record := self._encode(sample, drew)) is not None:
                records[number] = record
        if len(errors) == len(numbers):
            raise errors[0]
        return records

    def _cannot_write(self, error: OSError) -> str:
        return f"it can't write to {self._folder or 'shared memory'}: {error.strerror}"

    def _disable(self, reason: str) -> None:
        self._store = None
        self._explain(Event.DISABLED, reason)

    def _not_kept(self, event: Event, reason: str) -> None:
        self._counters.add(event)
        self._explain(event, reason)

    def _explain(self, event: Event, reason: str) -> None:
        """Give the report the reason, and warn once. Reaching the limit needs no warning."""
        if event in self._explained:
            return
        self._explained.add(event)
        # Our loader merges its workers' warnings. Under another loader, a worker warns only if no
        # other has recorded the reason yet.
        is_news = worker_warnings.is_collecting() or not self._counters.reason(event)
        self._counters.set_reason(event, reason)
        if is_news and event is not Event.FULL:
            worker_warnings.warn(f"CachedDataset reads samples again each time, because {reason}.")

    def _traits(self) -> Traits:
        # The samples keep their places, so a checkpoint fits the dataset with or without the cache.
        known = traits(self.dataset)
        return known._replace(
            views=False, caches=(self, *known.caches), gather=Traits().gather, read_many=None
        )

    def _status(self) -> CacheStatus:
        counters, store = self._counters, self._store
        sizes = (0, 0, 0) if store is None else (store.count, store.nbytes, store.max_bytes)
        hits, misses, damaged = map(counters.total, (Event.HIT, Event.MISS, Event.DAMAGED))
        not_kept = [(counters.total(e), why) for e in Event if (why := counters.reason(e))]
        return CacheStatus(self._folder, self._length, *sizes, hits, misses, damaged, not_kept)


def _folder(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be the name of a folder, got {path!r:.80}")
    if not (name := os.fsdecode(path)) or "://" in name:
        raise ValueError("path must name a folder on this machine, and can't be empty or a URL")
    folder = os.path.abspath(os.path.expanduser(name))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(f"path must be a folder, but {folder} is a file")
    return folder
