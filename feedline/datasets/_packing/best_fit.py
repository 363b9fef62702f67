"""Fills rows with whole documents, by the best-fit decreasing algorithm."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from feedline.datasets._packing.tokens import POSITIONS, Tokens, padding


def arrange(tokens: Tokens, seq_len: int, room: int, pad: int) -> Tokens:
    """Reorder and pad the documents, so that cutting every `seq_len` tokens cuts none that fits.

    The first `room` tokens of the result complete a row that earlier documents began. The last row
    is the emptiest, and is left without padding for later documents to complete.
    """
    positions = tokens[POSITIONS] % seq_len  # A long document becomes pieces that each fit a row.
    tokens[POSITIONS] = positions
    starts = np.flatnonzero(positions == 0).tolist()
    lengths = np.diff(starts, append=len(positions)).tolist()
    rows, spaces = _fill_rows(lengths, seq_len, room)

    # Rows were opened from the longest piece to the shortest. Following the order of the documents
    # that opened them keeps long and short documents mixed from one batch to the next.
    order = sorted(range(1, len(rows)), key=lambda row: rows[row][0])
    if order:
        order.append(emptiest := max(reversed(order), key=spaces.__getitem__))
        order.remove(emptiest)
    parts, pads = [], padding(seq_len, pad)
    for row in [0, *order]:
        pieces = sorted(rows[row])
        parts += [tokens[:, starts[piece] : starts[piece] + lengths[piece]] for piece in pieces]
        parts.append(pads[:, : spaces[row]])
    return np.concatenate(parts[:-1], axis=1)


def _fill_rows(lengths: list[int], seq_len: int, room: int) -> tuple[list[list[int]], list[int]]:
    """Return the pieces in each row, and the space that is left in it. Row 0 starts with `room`."""
    rows: list[list[int]] = [[]]
    spaces, by_space = [room], [(room, 0)]
    for piece in sorted(range(len(lengths)), key=lambda piece: -lengths[piece]):
        tightest = bisect_left(by_space, (lengths[piece], 0))
        if tightest < len(by_space):
            _, row = by_space.pop(tightest)
        else:
            row = len(rows)
            rows.append([])
            spaces.append(seq_len)
        rows[row].append(piece)
        spaces[row] -= lengths[piece]
        insort(by_space, (spaces[row], row))
    return rows, spaces
