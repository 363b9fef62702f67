"""The outcome of timing worker counts on a subset."""

from __future__ import annotations

from typing import Any, NamedTuple

from feedline._system.units import count, number, percent, size


class Candidate(NamedTuple):
    """The timings of one number of workers.

    Attributes:
        num_workers: The number of workers. With 0, the training process does the loading.
        samples_per_second: The loader's speed with no training step.
        loop_samples_per_second: The speed of a loop whose step takes `step_time`.
        wait_fraction: The share of that loop's time spent waiting. It is 1 if there is no step.
        cores: How many cores loading kept busy, or None if the timing was too short to tell.
        memory: The worker processes' private memory in bytes, or None if it couldn't be read.
        batches: The number of batches that were timed.
    """

    num_workers: int
    samples_per_second: float
    loop_samples_per_second: float
    wait_fraction: float
    cores: float | None
    memory: int | None
    batches: int


class Tuning(NamedTuple):
    """What `feedline.tune` found. It prints as a table.

    Attributes:
        num_workers: The choice, which is the fewest workers within 5% of the best speed.
        reason: A few words on why that number was chosen.
        table: Each `Candidate` that was timed, from the fewest workers to the most.
        step_time: The `step_time` that was passed, in seconds.
        seconds: How long the timing took.
    """

    num_workers: int
    reason: str
    table: tuple[Candidate, ...]
    step_time: float
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Return these attributes, and the rows of the table, as plain JSON values."""
        return {**self._asdict(), "table": [row._asdict() for row in self.table]}

    def __repr__(self) -> str:
        table = self.table
        columns = {
            "workers": [str(row.num_workers) for row in table],
            "samples/s": [number(row.samples_per_second) for row in table],
        }
        if self.step_time:
            columns["with step"] = [number(row.loop_samples_per_second) for row in table]
            columns["waiting"] = [percent(row.wait_fraction) for row in table]
        columns["cores"] = ["-" if row.cores is None else f"{row.cores:.1f}" for row in table]
        columns["memory"] = [size(row.memory) if row.memory else "-" for row in table]
        columns["batches"] = [f"{row.batches:,}" for row in table]
        aligned = [
            [cell.rjust(max(map(len, [title, *cells]))) for cell in (title, *cells)]
            for title, cells in columns.items()
        ]
        marks = ["", *("  <- chosen" * (row.num_workers == self.num_workers) for row in table)]
        lines = ["   ".join(cells) + mark for mark, *cells in zip(marks, *aligned, strict=True)]
        return "\n".join([*lines, "", f"Use {count(self.num_workers, 'worker')}: {self.reason}."])
