"""The report that users hold."""

from __future__ import annotations

import copy
import os

from feedline._report.diagnosis import diagnose, notes
from feedline._report.history import Run, ratio
from feedline._report.schema import Bottleneck, ReportDict
from feedline._report.text import render


class Report:
    """What a loader has measured so far, over all its epochs. Print it, log it or save it.

    Attributes:
        num_workers: The workers in use now; 0 when loading in the calling process.
        samples_per_second: Samples delivered per second of the loop, its steps included.
        wait_fraction: The share of the loop's time spent waiting for data, from 0 to 1. Time in
            which a JAX or CUDA device still had queued work doesn't count as waiting.
        bottleneck: One word for what sets the pace; ``"step"`` when the loop is fed.
        advice: One sentence on the bottleneck and what would help.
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
        """Write the report to a file, in the form that its name ends with.

        ``.html`` is one self-contained page with plots, ``.trace.json`` opens in Perfetto, and any
        other ``.json`` holds `to_dict`.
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
