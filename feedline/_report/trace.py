"""Writes the run in the JSON trace event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from feedline._report.history import Run
from feedline._report.text import describe

Event = dict[str, Any]

PID = 1
LOOP = 1  # This is the training loop's track. The workers' tracks follow it.


def trace(run: Run) -> dict[str, Any]:
    """Counters and markers cover the whole run. Slices cover its latest few thousand tasks."""
    events = [*_slices(run), *_counters(run), *_markers(run)]
    events.sort(key=lambda event: event["ts"])  # A stable sort keeps a slice before its parts.
    workers = sorted({worker for _, worker, _ in run.tasks})
    inline = all(settings.kind == "inline" for _, settings, _ in run.decisions)
    names = {LOOP: "training loop"}
    names |= {_track(worker): "loading" if inline else f"worker {worker}" for worker in workers}
    headers = [_event("M", "process_name", 0, args={"name": "feedline"})]
    headers += (_event("M", "thread_name", 0, tid=t, args={"name": n}) for t, n in names.items())
    return {"traceEvents": headers + events, "displayTimeUnit": "ms"}


def _slices(run: Run) -> Iterator[Event]:
    reached: dict[int, int] = defaultdict(int)

    def span(track: int, end: float, seconds: float) -> tuple[int, int]:
        # Viewers reject slices that partly overlap, as rounding or two live iterators would cause.
        start = max(reached[track], _micros(run.since(end - seconds)))
        reached[track] = max(start, _micros(run.since(end)))
        return start, reached[track]

    def parts(track: int, start: int, end: int, **seconds: float) -> Iterator[Event]:
        # Only each stage's sum is measured, so the stages are laid end to end.
        for name, length in seconds.items():
            if (duration := min(_micros(length), end - start)) > 0:
                yield _event("X", name, start, tid=track, dur=duration)
                start += duration

    for now, worker, task in run.tasks:
        track = _track(worker)
        start, end = span(track, now, task.wall)
        args = {"batches": task.batches, "samples": task.samples, "bytes": task.nbytes}
        args |= {"cpu_us": _micros(task.cpu)}
        yield _event("X", "task", start, tid=track, dur=end - start, args=args)
        yield from parts(track, start, end, read=task.read, collate=task.collate, pack=task.pack)
    for now, loop in run.deliveries:
        start, end = span(LOOP, now - loop.step, loop.wait)
        yield _event("X", "wait", start, dur=end - start, args={"batches": loop.batches})
        stages = {"blocked": loop.blocked, "handover": loop.handover, "device": loop.device}
        yield from parts(LOOP, start, end, **stages)
        start, end = span(LOOP, now, loop.step)
        yield _event("X", "step", start, dur=end - start, args={"batches": loop.batches})


def _counters(run: Run) -> Iterator[Event]:
    for period in run.periods:
        if period.batches:
            at = _micros(run.since(period.start))
            yield _event("C", "waiting", at, args={"%": 100 * period.wait_fraction})
            yield _event("C", "throughput", at, args={"samples/s": period.throughput})
            if period.worker_bytes:
                yield _event("C", "memory per worker", at, args={"bytes": period.worker_bytes})
    for time, settings, _ in run.decisions:
        yield _event("C", "workers", _micros(run.since(time)), args={"count": settings.workers})


def _markers(run: Run) -> Iterator[Event]:
    def marker(name: str, time: float, **args: Any) -> Event:
        return _event("i", name, _micros(run.since(time)), s="p", args=args)

    for time, epoch in run.epochs:
        yield marker(f"epoch {epoch}", time)
    for time, settings, reason in run.decisions:
        yield marker("decision", time, settings=describe(settings), reason=reason)
    for time, message in run.faults:
        yield marker("fault", time, message=message)


def _event(phase: str, name: str, at: int, **fields: Any) -> Event:
    return {"ph": phase, "name": name, "ts": at, "pid": PID, "tid": LOOP, **fields}


def _track(worker: int) -> int:
    return LOOP + 1 + worker


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)
