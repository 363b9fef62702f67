"""The report that users hold."""

from __future__ import annotations

import copy
import os

from feedline._report.diagnosis import diagnose, notes
from feedline._report.history import Run, ratio
from feedline._report.schema import Bottleneck, ReportDict
from feedline._report.text import render


class Report:
    """Says whether a loader's loop waits for data, why, and what would help.

    You get one from `loader.report()`, and can print it, log it or save it. It covers all the
    loader's epochs so far, and doesn't change afterwards.

    Attributes:
        num_workers: The number of workers in use. It is 0 if the training process does the loading.
        samples_per_second: The samples that the loop got for each second of its time, which
            includes the training steps.
        wait_fraction: The share of the loop's time that it spent waiting for data, from 0 to 1.
            Time in which a JAX, CUDA or XPU device still had queued work doesn't count as waiting.
        bottleneck: One word for what limits the loop's speed, such as "storage" or "cpu". It is
            "step" if loading keeps up.
        advice: A few sentences that say what the bottleneck is and what would help.

    Examples:
        >>> loader = feedline.DataLoader(range(100), batch_size=10, num_workers=0)
        >>> for batch in loader:
        ...     pass
        >>> report = loader.report()
        >>> report.advice
        'The loop ...waits for data ...'
        >>> report.to_dict()["samples"]
        100
        >>> report.save("run.html")
    """

    num_workers: int
    samples_per_second: float
    wait_fraction: float
    bottleneck: Bottleneck
    advice: str

    def __init__(self, run: Run) -> None:
        self._run, self.num_workers = run, run.workers
        self.samples_per_second = run.totals.throughput
        self.wait_fraction = run.totals.wait_fraction
        self.bottleneck, self.advice = diagnose(run)

    def __repr__(self) -> str:
        return render(self._run)

    def to_dict(self) -> ReportDict:
        """Return the report as plain JSON values. Times are in seconds, and sizes in bytes."""
        run, totals = self._run, self._run.totals
        return {
            "bottleneck": self.bottleneck,
            "advice": self.advice,
            "notes": notes(run),
            "num_workers": self.num_workers,
            "worker_mode": run.settings.kind if run.settings else None,
            "transport": run.transport,
            "epochs": run.epoch_count,
            "batches": totals.batches,
            "samples": totals.samples,
            "seconds": totals.seconds,
            "samples_per_second": self.samples_per_second,
            "wait_fraction": self.wait_fraction,
            "loop": {
                "step": totals.step,
                "wait": totals.wait,
                "startup": totals.startup,
                "blocked": totals.blocked,
                "handover": totals.handover,
                "device": totals.device,
                "overlapped": totals.overlapped,
            },
            "loading": {
                "total": totals.wall,
                "read": totals.read,
                "collate": totals.collate,
                "pack": totals.pack,
                "cpu": totals.cpu,
                "waiting": totals.asleep,
                "waiting_for_core": totals.runnable,
            },
            "memory": {
                "per_worker": run.worker_bytes or None,
                "per_worker_peak": run.peak_worker_bytes or None,
                "shared": run.slot_bytes,
                "shared_peak": run.peak_slot_bytes,
                "per_batch": round(ratio(totals.nbytes, totals.loaded)),
            },
            "caches": copy.deepcopy(run.caches),
            "slowest": [sample.copy() for sample in run.slowest],
            "decision_count": run.decision_count,
            "decisions": [
                {
                    "time": run.since(time),
                    "worker_mode": settings.kind,
                    "num_workers": settings.workers,
                    "prefetched_tasks": settings.depth,
                    "batches_per_task": settings.group,
                    "reason": reason,
                }
                for time, settings, reason in run.decisions
            ],
            "fault_count": run.fault_count,
            "faults": [{"time": run.since(time), "message": text} for time, text in run.faults],
            "skipped_count": run.skipped_count,
            "skipped": [{"index": index, "error": error} for index, error in run.skipped.items()],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file.

        Args:
            path: The file to write, whose ending chooses the format. `.html` gives a page with
                plots, and `.trace.json` gives a timeline for Perfetto. Any other `.json` gives the
                values of `to_dict()`.
        """
        import json

        from feedline._report.page import page
        from feedline._report.trace import trace

        name = os.fspath(path).lower()
        if name.endswith((".html", ".htm")):
            text = page(self._run)
        elif name.endswith("trace.json"):
            text = json.dumps(trace(self._run), separators=(",", ":"))
        elif name.endswith(".json"):
            text = json.dumps(self.to_dict(), indent=2)
        else:
            raise ValueError(
                f"path must end in .html, .trace.json or .json, not {os.fspath(path)!r}"
            )
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
