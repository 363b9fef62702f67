"""Reads a table's rows by index, so that many workers can tokenise the same row group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._system.errors import located
from feedline.datasets._blocks import Batcher, BlockDataset, Piece, rows_of
from feedline.datasets._traits import Builtin, Traits, traits
from feedline.samplers._blocks import BlockSampler


class TableRows(Builtin):
    """It keeps the latest row groups decoded, and shuffles so that those are the ones needed."""

    def __init__(self, table: BlockDataset, shuffle_buffer: int | None) -> None:
        self._table, self._window = table, shuffle_buffer or table._window_rows()
        self._starts = np.r_[0, np.cumsum(table._counts)]
        self._decoded: dict[int, Batcher] = {}  # The one that was used last comes last.
        # A window of rows may begin and end within a row group.
        self._most_decoded = self._window + 2 * int(table._counts.max(initial=0))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        wanted, found = np.array(indices), dict[int, Any]()
        groups = np.searchsorted(self._starts, wanted, "right") - 1
        for group in dict.fromkeys(groups.tolist()):
            own = wanted[groups == group]
            try:
                batch = self._batcher(group)(own - self._starts[group], np.empty)
            except Exception as error:
                raise located(error, f"while reading {self._table._name(group)}") from None
            rows = batch if self._table._by_row else rows_of(batch)
            found.update(zip(own.tolist(), rows, strict=True))
        return [found[index] for index in indices]

    def _batcher(self, group: int) -> Batcher:
        table, decoded = self._table, self._decoded
        if (batcher := decoded.pop(group, None)) is None:
            while table._counts[[*decoded, group]].sum() > self._most_decoded:
                del decoded[next(iter(decoded))]
            chunks = list(table._decode(Piece(group, 0, int(table._counts[group]))))
            batcher = table._batcher(chunks, None)
        decoded[group] = batcher
        return batcher

    def _traits(self) -> Traits:
        def order(batch_size: int, world: int) -> BlockSampler:
            return BlockSampler(self._table._counts, self._window, 1, batch_size, world)

        return traits(self._table)._replace(kind="indexed", thread_safe=False, order=order)
