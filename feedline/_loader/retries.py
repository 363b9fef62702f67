"""Tells a bad sample from one that fails because there are too many workers.

A database has only so many connections, and a GPU only so much memory. So when a task fails in a
pool whose size the tuner chose, it is loaded again, and the two results are compared.
"""

from __future__ import annotations

from typing import Literal

from feedline._workers.pool import Ticket

Verdict = Literal["deliver", "retry", "retry alone", "too many workers"]


class Retries:
    def __init__(self) -> None:
        self.alone: Ticket | None = None  # It is being loaded with no other worker running.
        self.good_worker = 0  # the latest to load a task without a failure
        self._workers = 0  # how many there were when `alone` first failed
        # Stopping the pool is slow, so it is done once for each type of error and size of pool.
        self._cleared: dict[str, int] = {}

    def judge(self, ticket: Ticket, workers: int, is_fewest: bool) -> Verdict:
        """`is_fewest` says that the loader can't do with fewer workers than it has now."""
        earlier, failures = ticket.failures, failures_in(ticket)
        was_alone, ticket.failures = ticket is self.alone, frozenset()
        if was_alone:
            self.alone = None
        if earlier - failures:
            return "too many workers"
        if was_alone:
            self._cleared.update((error, self._workers) for *_, error in failures)
        if not failures:
            self.good_worker = ticket.worker
        if earlier or is_fewest or not failures:
            return "deliver"
        ticket.failures = failures
        if all(self._cleared.get(error, 0) >= workers for *_, error in failures):
            return "retry"
        self.alone, self._workers = ticket, workers
        return "retry alone"


def failures_in(ticket: Ticket) -> frozenset[tuple[int, int, str]]:
    """Each one's batch, its row (-1 for the whole batch) and its type of error."""
    found = []
    for number, (_, _, note) in enumerate(ticket.result.items if ticket.result else ()):
        if note is not None:
            found += [(number, row, why.partition(":")[0]) for row, _, why in note.skipped]
            found += [] if note.error is None else [(number, -1, type(note.error).__name__)]
    return frozenset(found)
