"""Draws step charts over time, as SVG that needs no script, font or library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from html import escape

from feedline._system.units import duration, number

WIDTH, HEIGHT = 900, 160
LEFT, RIGHT, TOP, BOTTOM = 76, WIDTH - 24, 10, HEIGHT - 24

# Times are in seconds from the start of the run.
Step = tuple[float, float, float]  # a start, an end, and the value between them
Mark = tuple[float, str, str]  # the time, CSS class and text of a vertical line


def chart(
    title: str,
    steps: Sequence[Step],
    marks: Sequence[Mark],
    length: float,
    label: Callable[[float], str],
    at_least: float,
) -> str:
    """Draw `length` seconds of the run, with a value axis from 0 to `at_least` or beyond."""
    highest = max(at_least, *(value for _, _, value in steps))
    gap = max(_round_up(highest / 4), at_least / 4)
    levels = [gap * n for n in range(math.ceil(highest / gap - 1e-9) + 1)]

    def x(time: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(time / length, 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / levels[-1], 1)

    shapes = []
    for level in levels:
        shapes.append(f'<path class="grid" d="M{LEFT} {y(level)}H{RIGHT}"/>')
        shapes.append(f'<text class="y" x="{LEFT - 8}" y="{y(level)}">{label(level)}</text>')
    for time, text in _time_ticks(length):
        shapes.append(f'<text class="x" x="{x(time)}" y="{HEIGHT - 6}">{text}</text>')

    line, reached = "", -math.inf
    for start, end, value in steps:
        left, right, top = x(start), x(end), y(value)
        # The line breaks where the loop wasn't running, as between epochs.
        line += f"{'M' if left > reached + 1 else 'L'}{left} {top}H{right}"
        reached = right
        shapes.append(
            f'<path class="bar" d="M{left} {BOTTOM}V{top}H{right}V{BOTTOM}z">'
            f"<title>{label(value)} at {duration(start)}</title></path>"
        )
    shapes.append(f'<path class="line" d="{line}"/>')
    shapes += (
        f'<path class="{kind}" d="M{x(time)} {TOP}V{BOTTOM}"><title>{escape(text)}</title></path>'
        for time, kind, text in marks
    )
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img"'
        f' aria-label="{title} over time">{"".join(shapes)}</svg></figure>'
    )


def _time_ticks(length: float) -> list[tuple[float, str]]:
    units = (("h", 3600, 7200), ("min", 60, 180), ("s", 1, 1), ("ms", 1e-3, 0))
    name, unit = next((name, unit) for name, unit, since in units if length >= since)
    gap = _round_up(length / unit / 8)
    ticks = (gap * n for n in range(int(length / unit / gap) + 1))
    return [(tick * unit, f"{number(tick)} {name}") for tick in ticks]


def _round_up(value: float) -> float:
    """Round up to the next of ..., 0.5, 1, 2, 5, 10, ..."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * n for n in (1, 2, 5, 10) if power * n >= value * (1 - 1e-9))
