"""What to do when a worker dies, and what to say when one is stuck."""

from __future__ import annotations

from collections import Counter
from typing import Any

from feedline._system.errors import name_samples
from feedline._workers.pool import PendingTask, Pool, WorkerDeath
from feedline._workers.tasks import Task
from feedline._workers.worker_status import POSITION, READY, ROW, TASK

MOST_DEATHS_IN_A_SAMPLE = 3
MOST_DEATHS_IN_A_BATCH = 8  # Running out of memory strikes a different sample each time.
_MOST_UNEXPLAINED_DEATHS = 8  # in a row, under one worker's number


class CrashDiagnosis:
    """Works out whether a worker died by chance, or because of the sample that it was loading."""

    def __init__(self) -> None:
        self._strikes: Counter[tuple[int, ...]] = Counter()
        # For each worker, its deaths outside any task since it last loaded a batch.
        self.unexplained: Counter[int] = Counter()

    def examine(self, death: WorkerDeath) -> str:
        """Describe the death, and mark in the worker's task the batch or sample that it died in."""
        description = f"Worker {death.worker} {death.cause}"
        if death.status[TASK] == READY and not death.pending_tasks:  # No task is to blame.
            self.unexplained.pop(death.worker, None)
            return description
        position, row = death.status[POSITION], death.status[ROW]
        pending = next((t for t in death.pending_tasks if t.task.id == death.status[TASK]), None)
        if pending is None:
            self.unexplained[death.worker] += 1
            if self.unexplained[death.worker] >= _MOST_UNEXPLAINED_DEATHS:
                raise RuntimeError(
                    f"{description}. The workers that replaced it died too, before loading."
                )
            return description

        if any(fatal[:2] == (position, row) for fatal in pending.task.fatal):
            raise RuntimeError(f"{description}. The workers that replaced it died too.")
        task = pending.task = pending.task._replace(suspect=position)
        batch = task.id, position, len(task.fatal)
        self._strikes.update([batch, (*batch, row)])
        deaths, in_sample = self._strikes[batch], self._strikes[(*batch, row)]
        if in_sample >= MOST_DEATHS_IN_A_SAMPLE or deaths >= MOST_DEATHS_IN_A_BATCH:
            why = f"{deaths} workers in a row died; the last {death.cause}"
            pending.task = task._replace(fatal=(*task.fatal, (position, row, why)))
        return f"{description} while loading {_sample_at(task, position, row)}"


def describe_stall(pool: Pool[Any], pending: PendingTask | None) -> str:
    """Say which worker has the batch that the loop is waiting for, and what it is doing."""
    if pending is None or (worker := pool.workers.get(pending.worker)) is None:
        return "No worker has the next batch"
    status, stack = pool.status_and_stack(worker.number)
    doing = "is idle or stopped" if worker.ready else "is still starting"
    for current in worker.pending_tasks:
        if current.task.id == status[TASK]:
            doing = f"is loading {_sample_at(current.task, status[POSITION], status[ROW])}"
    process = f" (process {worker.pid})" if worker.pid else ""
    return f"Worker {worker.number}{process} {doing}\n{stack}".rstrip()


def _sample_at(task: Task, position: int, row: int) -> str:
    if task.window is not None:
        return f"batch {position}"
    if not len(task.keys):
        return f"{f'sample {row}' if row >= 0 else f'batch {position}'} of lane {task.lane}"
    keys: Any = task.keys[min(max(position - task.start, 0), task.size - 1)]
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    return name_samples(keys[row : row + 1] if 0 <= row < len(keys) else keys)
