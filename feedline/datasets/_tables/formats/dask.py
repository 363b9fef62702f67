"""A Dask DataFrame. A split is a partition, computed on the user's cluster if there is one."""

from __future__ import annotations

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import dask
import pandas as pd
import pyarrow as pa

from feedline._system.errors import Unsendable
from feedline.datasets._tables import schemas
from feedline.datasets._tables.adapter import TableAdapter

_SHUFFLE = "dataframe.shuffle.method"
_connecting = threading.Lock()


class Adapter(TableAdapter):
    fork_safe = False  # Its clients and schedulers have threads.

    def __init__(self, frame: Any) -> None:
        self._client = client = _users_client()
        # The other methods leave rows in the order in which they happen to arrive.
        with dask.config.set({_SHUFFLE: dask.config.get(_SHUFFLE, None) or "tasks"}):
            frame = frame.optimize()
            if client is not None and _shuffles(frame):  # Otherwise each partition repeats it.
                frame = client.persist(frame)
            self._partitions = frame.to_delayed()
        # With these, a copy in another process connects to the same scheduler.
        self._address = None if client is None else client.scheduler.address
        self._security = None if client is None else client.security
        self.read_ahead = 0 if client is None else 3
        # A window's last batch needs the next partition, and all of that has to be computed.
        self._window_splits = min(4, len(self._partitions) // 4)

        survey = dask.delayed(_cluster_task(keep_rows=False), pure=False)
        surveys = dask.compute(*map(survey, self._partitions), scheduler=client)
        self._counts, self._digests, empties = zip(*surveys, strict=True)
        # An empty partition's types are a guess.
        filled = [number for number, rows in enumerate(self._counts) if rows] or [0]
        self.schema = schemas.unify([(self.name(n), empties[n].schema) for n in filled])
        self.snapshot = zlib.crc32(repr(self._digests).encode())

    def __getstate__(self) -> dict[str, Any]:
        if self._address is not None and self._address.startswith("inproc:"):
            raise Unsendable(
                "A Dask cluster with processes=False can't be reached from worker processes. "
                "Start it with processes=True"
            )
        return {**vars(self), "_client": None}

    def splits(self, filter: Any) -> list[int]:
        return [number for number, rows in enumerate(self._counts) if rows]

    def count(self, split: int) -> int:
        return int(self._counts[split])

    def read(self, split: int, columns: Sequence[str]) -> list[Any]:
        task = dask.delayed(_cluster_task(keep_rows=True), pure=False)(self._partitions[split])
        if self._address is None:
            _, digest, table = task.compute(scheduler="sync")
        else:
            _, digest, table = self._connected_client().compute(task).result()
        if digest != self._digests[split]:
            raise RuntimeError(
                "The partition came out differently this time, so rows could be lost or repeated. "
                "Seed what is random in the frame, or persist() it"
            )
        return [table]

    def name(self, split: int) -> str:
        return f"partition {split} of the Dask frame"

    def _connected_client(self) -> Any:
        from distributed import Client

        with _connecting:
            if self._client is None:
                self._client = Client(self._address, security=self._security, set_as_default=False)
        if self._client.status != "running":
            raise RuntimeError("The Dask client that the dataset was made with has been closed")
        return self._client


def _users_client() -> Any:
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None


def _shuffles(frame: Any) -> bool:
    steps = (type(step).__name__ for step in frame.expr.walk())
    return any("Shuffle" in step or "P2P" in step for step in steps)


def _cluster_task(keep_rows: bool) -> Callable[[Any], tuple[int, int, Any]]:
    """A local function travels by value, so the cluster doesn't need feedline."""

    def to_arrow(partition: Any) -> tuple[int, int, Any]:
        """Its length, a digest of its rows in their order, and the rows or just their types."""
        named = any(partition.index.names)
        table = pa.Table.from_pandas(partition, preserve_index=named, nthreads=1)
        digest = len(table)
        for column in table.columns:
            while pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
                column = pa.chunked_array([column.combine_chunks().flatten()])
            if not pa.types.is_nested(column.type):
                hashes = pd.util.hash_pandas_object(column.to_pandas(), index=False)
                digest = zlib.crc32(hashes.to_numpy().tobytes(), digest)
        return len(table), digest, table if keep_rows else table.schema.empty_table()

    return to_arrow
