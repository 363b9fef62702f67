"""What `TableDataset` needs from a table format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any


class TableAdapter(ABC):
    """One unchanging version of a table, as splits that can be read apart from each other.

    A split is any value that pickles. The adapter pickles too, and may be read by several threads.

    Attributes:
        schema: The table's `pyarrow.Schema`.
        snapshot: Names this version in checkpoints: an int or a str, or None if there is no other.
        fork_safe: False gives workers fresh interpreters.
        read_ahead: How many more splits a worker reads while it waits for one.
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
        """The splits, in the same order every time.

        `filter` is a pyarrow expression or None. Splits that can't match it may be left out; it
        is applied to the rows of the rest anyway.
        """

    def count(self, split: Any) -> int | None:
        """The rows that `read` gives, after deletes and merges. None has them counted."""
        return None

    @abstractmethod
    def read(self, split: Any, columns: Sequence[str]) -> Iterable[Any]:
        """RecordBatches or Tables with at least these columns, in the same order every time."""

    def head(self, split: Any, columns: Sequence[str], rows: int) -> Iterable[Any]:
        """Like `read`, when no more than the first `rows` will be used."""
        return self.read(split, columns)

    def at(self, snapshot: Any) -> TableAdapter:
        """The version that a checkpoint names. Without this, such a checkpoint is refused."""
        return self

    def name(self, split: Any) -> str | None:
        """What error messages call the split. None calls it by its number."""
        return None

    def _with_schema(self, schema_id: int | None) -> TableAdapter:
        """The same rows, with the columns that a checkpoint saw. Older checkpoints name no id."""
        return self

    def _filter_values(self, split: Any) -> Mapping[str, Any]:
        """The split's value for each of the `_filter_types`."""
        return {}
