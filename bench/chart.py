"""Draws the race, with a panel for each workload."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from bench.targets import RIVALS, Row

NAMES = {
    "feedline": "feedline",
    "torch": "torch",
    "paddle": "Paddle",
    "grain": "Grain",
    "spdl": "SPDL",
}


def draw(standings: Mapping[str, Row], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(4, len(standings))
    rows = -(-len(standings) // columns)
    figure = Figure(figsize=(2.6 * columns, 1.7 * rows + 0.3), layout="constrained")
    figure.suptitle("Samples a second: feedline on its defaults, each peer at its best", size=11)
    for number, (workload, row) in enumerate(standings.items(), start=1):
        names = [name for name in NAMES if name in row]
        rates = [row[name].rate for name in names]
        axes = figure.add_subplot(rows, columns, number)
        colours = ["#b4bcc6" if name in RIVALS else "#1f6feb" for name in names]
        bars = axes.barh([NAMES[name] for name in names], rates, color=colours)
        axes.bar_label(bars, [f"{float(f'{rate:.3g}'):,.0f}" for rate in rates], padding=3, size=8)
        axes.set(xlim=(0, 1.4 * max(rates)), xticks=[])
        axes.set_title(workload, size=10, loc="left")
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
