"""Turns blocks of tokenised documents into rows, and says where each batch of rows ends.

A block is a fixed number of documents, which are tokenised together. A window is the blocks that
are packed together: one with `split=True`, and enough for a good fit with `split=False`. Windows
are laid end to end and cut into rows, so at most one window is ever partly delivered.

The constants here decide the rows. Changing one needs a new version of the cursor.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.datasets._packing.best_fit import arrange
from feedline.datasets._packing.tokens import POSITIONS, Tokens, as_rows, padding

_LARGEST_BLOCK = 64  # documents
_FEWEST_BLOCKS = 1024  # A small dataset gets small blocks, so that all ranks can have a share.
# With `split=False`, a window ends as soon as it has this many documents, rows or tokens.
_WINDOW_DOCUMENTS, _WINDOW_ROWS, _WINDOW_TOKENS = 1024, 1024, 1 << 24


def block_size(documents: int | None) -> int:
    """How many documents make a block, in a dataset of this length. A stream has None."""
    if documents is None:
        return _LARGEST_BLOCK
    return min(max(documents // _FEWEST_BLOCKS, 1), _LARGEST_BLOCK)


class Progress(NamedTuple):
    """How much of a window has been delivered."""

    room: int = 0  # what was left of the last row when the window began, which shapes its rows
    offset: int = 0  # the tokens delivered, padding included


class Block(NamedTuple):
    tokens: Tokens
    origin: Any = None  # says where it came from
    ends_window: bool = False
    progress: Progress = Progress()  # what an earlier run delivered of the window that this starts


class Mark(NamedTuple):
    """The end of a batch: the origins of its window's first and last blocks, and how far it is."""

    first: Any
    last: Any
    progress: Progress


@dataclass
class _Window:
    rest: Tokens
    mark: Mark  # where the rest begins


class Packer:
    """Takes blocks in order with `add`, and gives rows with `take`."""

    def __init__(self, seq_len: int, split: bool, pad: int) -> None:
        self._seq_len, self._split, self._pad = seq_len, split, pad
        self._blocks: list[Block] = []  # of the window that is still being gathered
        self._documents = self._gathered = 0  # the documents and tokens in those
        self._windows: deque[_Window] = deque()
        self._tokens = 0  # in those

    @property
    def rows(self) -> int:
        """How many rows are ready."""
        return self._tokens // self._seq_len

    @property
    def rows_before_latest_window(self) -> int:
        latest = self._windows[-1].rest.shape[1] if self._windows else 0
        return (self._tokens - latest) // self._seq_len

    def add(self, block: Block) -> None:
        self._blocks.append(block)
        self._documents += int(np.count_nonzero(block.tokens[POSITIONS] == 0))
        self._gathered += block.tokens.shape[1]
        most_tokens = min(_WINDOW_ROWS * self._seq_len, _WINDOW_TOKENS)
        is_full = self._documents >= _WINDOW_DOCUMENTS or self._gathered >= most_tokens
        if self._split or is_full or block.ends_window:
            self._end_window()

    def finish(self) -> None:
        """There are no more blocks, so the last row is padded."""
        self._end_window()
        if room := self._room():
            last = self._windows[-1]
            last.rest = np.concatenate([last.rest, padding(room, self._pad)], axis=1)
            self._tokens += room

    def take(self, rows: int) -> tuple[dict[str, Any], Mark]:
        """Return a batch of this many rows, which must be ready, and where it ends."""
        parts, wanted = [], rows * self._seq_len
        self._tokens -= wanted
        while wanted:
            window = self._windows[0]
            part, window.rest = window.rest[:, :wanted], window.rest[:, wanted:]
            room, offset = window.mark.progress
            window.mark = window.mark._replace(progress=Progress(room, offset + part.shape[1]))
            parts.append(part)
            wanted -= part.shape[1]
            if not window.rest.size:
                self._windows.popleft()
        return as_rows(parts, self._seq_len), window.mark

    def _room(self) -> int:
        return -self._tokens % self._seq_len

    def _end_window(self) -> None:
        blocks, is_empty = self._blocks, not self._gathered
        self._blocks, self._documents, self._gathered = [], 0, 0
        if is_empty:
            return
        tokens = np.concatenate([block.tokens for block in blocks], axis=1)
        room, offset = blocks[0].progress if blocks[0].progress.offset else (self._room(), 0)
        if not self._split:
            tokens = arrange(tokens, self._seq_len, room, self._pad)
        if offset:
            tokens, offset = self._go_on_from(tokens, offset)
        if tokens.size:
            mark = Mark(blocks[0].origin, blocks[-1].origin, Progress(room, offset))
            self._windows.append(_Window(tokens, mark))
            self._tokens += tokens.shape[1]

    def _go_on_from(self, tokens: Tokens, offset: int) -> tuple[Tokens, int]:
        """Leave out what an earlier run delivered, and return the offset of what remains.

        The rest starts in mid-row only if this rank has taken the window over from another.
        """
        rest = tokens[:, offset:]
        np.minimum(rest[POSITIONS], np.arange(rest.shape[1]), out=rest[POSITIONS])
        if self._split or not rest.size:
            return rest, offset
        room = self._room()  # The window's rows are fixed, so they have to start on a new row.
        return np.concatenate([padding(room, self._pad), rest], axis=1), offset - room
