"""Formats the report as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from html import escape

from feedline._report.chart import Mark, Step, chart
from feedline._report.diagnosis import diagnose, notes
from feedline._report.history import Period, Run, merge, ratio
from feedline._report.text import describe, figures, lists
from feedline._system.units import number, percent

POINTS = 100  # More would show each batch's jitter rather than the trend.
MAX_MARKS = 50  # More marks of one kind would hide the plot.
UNFOLDED = 12  # Longer lists start folded.

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>feedline report</title>
<style>
:root { color-scheme: light dark; --accent: #2b7bd6; --alarm: #d9480f; --faint: #8883 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
p, td, th { overflow-wrap: anywhere }
.advice, .note { border-left: 4px solid var(--accent); padding: .6em 1em; background: #8881 }
.advice { font-size: 1.15em }
.note { border-color: var(--alarm) }
table { border-collapse: collapse; width: 100% }
td, th { border-top: 1px solid var(--faint); padding: .3em 1em .3em 0; vertical-align: top }
td { white-space: pre-wrap }
th { width: 20%; text-align: left; font-weight: 400; opacity: .75 }
figure, details { margin: 1.4em 0 }
figcaption, summary { font-weight: 600; margin-bottom: .3em }
summary { cursor: pointer }
svg text { font-size: 12px; fill: currentColor; opacity: .75 }
.x { text-anchor: middle }
.y { text-anchor: end; dominant-baseline: middle }
.grid { stroke: var(--faint) }
.bar { fill: var(--accent); opacity: .15; shape-rendering: crispEdges }
.bar:hover { opacity: .5 }
.line { fill: none; stroke: var(--accent); stroke-width: 1.5; pointer-events: none }
.epoch, .decision { stroke: #888; stroke-dasharray: 2 3 }
.fault { stroke: var(--alarm); stroke-width: 2 }
</style>
<h1>feedline report</h1>"""


def page(run: Run) -> str:
    parts = [HEAD, f'<p class="advice">{escape(diagnose(run)[1])}</p>']
    parts += (f'<p class="note">{escape(note)}</p>' for note in notes(run))
    parts.append(_table(figures(run)))
    parts += _charts(run)
    for title, length, rows in lists(run):
        listed = f"{length:,}" if length == len(rows) else f"{len(rows):,} of {length:,}"
        parts.append(
            f"<details{' open' * (len(rows) <= UNFOLDED)}><summary>{title} ({listed})</summary>"
            f"{_table(rows)}</details>"
        )
    return "\n".join([*parts, "</html>\n"])


def _table(rows: list[tuple[str, str]]) -> str:
    cells = (f"<tr><th>{escape(label)}</th><td>{escape(text)}</td></tr>\n" for label, text in rows)
    return f"<table>\n{''.join(cells)}</table>"


def _charts(run: Run) -> Iterator[str]:
    shortest = run.totals.seconds / POINTS
    periods = [each for stretch in _stretches(run.periods) for each in _coarsen(stretch, shortest)]
    if not periods or not (length := run.since(periods[-1].end)):
        return

    def steps(value: Callable[[Period], float]) -> list[Step]:
        return [(run.since(each.start), run.since(each.end), value(each)) for each in periods]

    def marks(kind: str, moments: list[tuple[float, str]]) -> list[Mark]:
        few = len(moments) <= MAX_MARKS
        return [(run.since(time), kind, text) for time, text in moments if few]

    epochs = marks("epoch", [(time, f"epoch {epoch}") for time, epoch in run.epochs][1:])
    faults = marks("fault", list(run.faults))
    reasons = [(time, f"{describe(settings)}: {why}") for time, settings, why in run.decisions]

    waiting = steps(lambda period: period.wait_fraction)
    yield chart("Share of the loop spent waiting", waiting, epochs + faults, length, percent, 0.04)
    if run.decisions and len(run.decisions) == run.decision_count:
        starts = [run.since(time) for time, _, _ in run.decisions]
        counts = [float(settings.workers) for _, settings, _ in run.decisions]
        workers = list(zip(starts, [*starts[1:], length], counts, strict=True))
    else:  # The early decisions are forgotten, but each period has its average.
        workers = steps(lambda period: ratio(period.worker_seconds, period.seconds))
    yield chart("Workers", workers, marks("decision", reasons) + faults, length, number, 4)
    throughput = steps(lambda period: period.throughput)
    yield chart("Samples per second", throughput, epochs, length, number, 1)
    sizes = steps(lambda period: period.worker_bytes / 2**20)
    if memory := [(start, end, size) for start, end, size in sizes if size]:
        yield chart("Private memory per worker, MiB", memory, epochs, length, number, 4)
    yield (
        "<p><small>Dotted lines mark epochs, or decisions on the plot of workers; orange lines mark"
        " faults. Point at one to read it.</small></p>"
    )


def _stretches(periods: Sequence[Period]) -> list[list[Period]]:
    """Split the periods wherever the loop paused for long enough to see."""
    stretches: list[list[Period]] = []
    for period in periods:
        visible = (periods[-1].end - periods[0].start) / POINTS
        if not stretches or period.start - stretches[-1][-1].end > visible:
            stretches.append([])
        stretches[-1].append(period)
    return stretches


def _coarsen(periods: list[Period], shortest: float) -> list[Period]:
    """Merge periods until each is long enough to read, and holds a whole round of the workers."""

    def full(period: Period) -> bool:
        workers = ratio(period.worker_seconds, period.seconds)
        return period.seconds >= shortest and period.batches >= max(workers, 1)

    merged: list[Period] = []
    for period in periods:
        merged.append(merge(merged.pop(), period) if merged and not full(merged[-1]) else period)
    if len(merged) > 1 and not full(merged[-1]):
        merged[-2:] = [merge(*merged[-2:])]
    return merged
