"""Tells a bad sample from one that fails because there are too many workers.

A database has only so many connections, and a GPU only so much memory. So when a task fails in a
pool whose size the tuner chose, it is loaded again: first by another worker, and then alone.
"""

from __future__ import annotations

from collections import Counter
from operator import itemgetter
from typing import Literal

from feedline._system.errors import summary
from feedline._workers.pool import Attempt, PendingTask

Failures = frozenset[tuple[int, int, str]]
Verdict = Literal["deliver", "retry", "retry alone", "too many workers"]

# The seconds to wait before each attempt alone, so that connections close and quotas refill.
_PAUSES = (0.5, 3.0)
_MOST_KINDS = 3
_MOST_RETRIES = 2  # among the other workers

_metadata_of = itemgetter(2)


class Retries:
    def __init__(self) -> None:
        self.alone: PendingTask | None = None  # It is being loaded with no other worker running.
        self.pause = 0.0  # to make before that
        self.good_worker = 0  # the latest to load a task without a failure
        self.error = ""  # the type of the latest failure
        self._pauses: list[float] = []
        # For each worker, the tasks in a row that failed there and then loaded elsewhere.
        self._strikes: Counter[int] = Counter()
        # For each kind of error that happens alone too, the pool size up to which that is known.
        self._cleared: dict[str, float] = {}

    def needs_a_look(self, pending: PendingTask) -> bool:
        """False in the usual case, where this task and the ones before it have all gone well."""
        assert pending.result is not None
        if pending.attempts or self._strikes or any(map(_metadata_of, pending.result.items)):
            return True
        self.good_worker = pending.worker
        return False

    def judge(self, pending: PendingTask, workers: int, is_fewest: bool) -> Verdict:
        """Decide what to do with a result. `is_fewest` says that the pool can't get smaller."""
        failures, attempts = failures_in(pending), pending.attempts
        if pending is self.alone:
            return self._judge_alone(pending, failures)
        if not failures:
            self.good_worker = pending.worker
            self._strikes.pop(pending.worker, None)
            self._strikes.update(each.worker for each in attempts if each.lost_a_batch)
            if attempts and max(self._strikes.values(), default=0) > 1:
                self._strikes.clear()
                return "too many workers"
            return "deliver"
        self.error = min(failures)[2].partition(":")[0]
        cleared = min(self._cleared_up_to(error) for *_, error in failures)
        is_same = bool(attempts) and attempts[-1].failures == failures
        if is_fewest or cleared == float("inf") or (is_same and cleared >= workers):
            return "deliver"
        lost_a_batch = any(not samples for _, samples, _ in pending.result.items)  # type: ignore[union-attr]
        attempts.append(Attempt(pending.worker, workers, failures, lost_a_batch))
        if not is_same and len(attempts) <= _MOST_RETRIES:
            return "retry"
        self.alone, self._pauses = pending, list(_PAUSES if workers > 2 else _PAUSES[:1])
        self.pause = self._pauses.pop(0)
        return "retry alone"

    def _cleared_up_to(self, error: str) -> float:
        """The largest pool in which this kind of error has been shown to be the samples' fault.

        Messages that begin with a file's name all differ, so after a few, their type is enough.
        """
        name = error.partition(":")[0]
        alike = [size for kind, size in self._cleared.items() if kind.partition(":")[0] == name]
        by_type = sorted(alike)[-_MOST_KINDS] if len(alike) >= _MOST_KINDS else 0
        return max(by_type, self._cleared.get(error, 0))

    def _judge_alone(self, pending: PendingTask, failures: Failures) -> Verdict:
        before = pending.attempts[-1]
        if failures == before.failures and self._pauses:
            self.pause = self._pauses.pop(0)
            return "retry alone"
        self.alone = None
        if failures < before.failures:
            return "too many workers"
        # Other samples failing than before means that failures strike at random in any pool.
        size = before.workers if failures == before.failures else float("inf")
        self._cleared.update((error, size) for *_, error in failures)
        return "deliver"


def failures_in(pending: PendingTask) -> Failures:
    """Return each failure's batch, its row (-1 for the whole batch) and its kind of error.

    A kind is the type and the message's first word, which tells "404" from "429", say.
    """
    found = []
    for number, (_, _, metadata) in enumerate(pending.result.items if pending.result else ()):
        if metadata is not None:
            found += [(number, row, why) for row, _, why in metadata.skipped]
            found += [] if metadata.error is None else [(number, -1, summary(metadata.error))]
    return frozenset((number, row, " ".join(why.split()[:2])) for number, row, why in found)
