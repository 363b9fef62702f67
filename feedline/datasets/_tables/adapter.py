"""What `TableDataset` needs from a table format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any


class TableAdapter(ABC):
    """The base class for reading a table format of your own with `TableDataset`.

    An adapter stands for one version of a table, which must not change. It divides the rows into
    splits, which are parts that can be read independently, such as files. A subclass sets `schema`,
    and defines `splits` and `read`. The other methods are optional.

    A split can be any value that can be pickled. The adapter must be picklable too, and several
    threads may call it at once.

    Attributes:
        schema: The table's `pyarrow.Schema`.
        snapshot: An int or a str that names this version in checkpoints. It is None if the table
            has only one version.
        fork_safe: Set this to False if the adapter doesn't survive a fork. Workers then start as
            fresh interpreters.
        read_ahead: How many more splits a worker starts to read while it waits for one. Raise it
            for a table in remote storage.

    Examples:
        >>> import pyarrow as pa
        >>> class Squares(TableAdapter):
        ...     schema = pa.schema({"square": pa.int64()})
        ...
        ...     def splits(self, filter):
        ...         return [range(0, 3), range(3, 5)]
        ...
        ...     def read(self, split, columns):
        ...         yield pa.table({"square": [number**2 for number in split]})
        >>> [batch["square"].tolist() for batch in TableDataset(Squares())]
        [[0, 1, 4], [9, 16]]
    """

    schema: Any
    snapshot: int | str | None = None
    fork_safe: bool = True
    read_ahead: int = 0
    _storage_options: Mapping[str, Any] | None = None  # Their secrets are kept out of errors.
    _window_splits = 0  # The least that a window should hold, where `head` saves no work.
    # Names the schema in checkpoints, for a format that can change it without a new snapshot.
    _schema_id: int | None = None
    # The partition columns that the filter sees as another type than the batches have.
    _filter_types: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def splits(self, filter: Any) -> Iterable[Any]:
        """Return the table's splits, in the same order every time.

        Args:
            filter: The dataset's filter as a pyarrow expression, or None. You may leave out splits
                in which no row can pass it. The dataset applies it to the rows of the others.
        """

    def count(self, split: Any) -> int | None:
        """Return the number of rows that `read` gives for a split, or None if that isn't known.

        With None, which is the default, the dataset reads the split once to count its rows.

        Args:
            split: One of the values that `splits` returned.
        """
        return None

    @abstractmethod
    def read(self, split: Any, columns: Sequence[str]) -> Iterable[Any]:
        """Yield a split's rows as pyarrow Tables or RecordBatches, in the same order every time.

        Args:
            split: One of the values that `splits` returned.
            columns: The names of the columns that are needed. The result may have others too.
        """

    def head(self, split: Any, columns: Sequence[str], rows: int) -> Iterable[Any]:
        """Yield at least the first rows of a split, in the same form as `read`.

        By default it calls `read`. Override it if your format can read those rows more cheaply.

        Args:
            split: One of the values that `splits` returned.
            columns: The names of the columns that are needed. The result may have others too.
            rows: How many rows will be used.
        """
        return self.read(split, columns)

    def at(self, snapshot: Any) -> TableAdapter:
        """Return an adapter for another version of the table, so that a checkpoint can resume.

        Unless you override this, a checkpoint that was made with another version is refused.

        Args:
            snapshot: The `snapshot` that the adapter had when the checkpoint was made.
        """
        return self

    def name(self, split: Any) -> str | None:
        """Return a name for a split to use in error messages, or None to use its number.

        Args:
            split: One of the values that `splits` returned.
        """
        return None

    def _with_schema(self, schema_id: int | None) -> TableAdapter:
        """The same rows, with the columns that a checkpoint saw. Older checkpoints name no id."""
        return self

    def _filter_values(self, split: Any) -> Mapping[str, Any]:
        """The split's value for each of the `_filter_types`."""
        return {}
