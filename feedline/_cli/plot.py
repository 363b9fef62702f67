"""Throughput and memory against workers, as a picture."""

from __future__ import annotations

from pathlib import Path

from feedline._cli.errors import CommandError
from feedline._system.checks import require
from feedline._system.units import count, duration, number
from feedline._tune.result import Tuning

FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Refuse now, rather than after the timing, a plot that could not be written."""
    if path.suffix.lower() not in FORMATS:
        endings = f"{', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
        raise CommandError(f"The file for --plot must end in {endings}, unlike {path}.")
    if not path.parent.is_dir():
        raise CommandError(f"There is no folder {str(path.parent)!r} to save the plot in.")
    try:
        require("matplotlib", "plot")
    except ModuleNotFoundError as error:
        raise CommandError(f"Cannot draw the plot. {error}") from None


def save(tuning: Tuning, path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    table = tuning.table
    counts = [row.num_workers for row in table]
    places = range(len(table))  # evenly spaced, as the counts run from 0 to hundreds
    chosen = counts.index(tuning.num_workers)

    figure = Figure(figsize=(7, 5.5), dpi=130, layout="constrained")
    speed, memory = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    speed.plot(places, [row.samples_per_second for row in table], "o-", label="loading alone")
    if tuning.step_time:
        rates = [row.loop_samples_per_second for row in table]
        speed.plot(places, rates, "s--", label=f"with a step of {duration(tuning.step_time)}")
        speed.legend(frameon=False)
    speed.set(ylabel="samples per second", title=f"Chosen: {count(tuning.num_workers, 'worker')}")
    speed.set_ylim(0, 1.1 * max(row.samples_per_second for row in table))

    sizes = [(row.memory or 0) / 2**20 for row in table]
    bars = memory.bar(places, sizes, width=0.5, color="C7")
    memory.bar_label(bars, [number(size) if size else "-" for size in sizes])
    memory.set(xlabel="workers", ylabel="workers' memory, MiB", ylim=(0, 1.2 * max(*sizes, 1)))
    memory.set_xticks(places, map(str, counts))
    for axes in (speed, memory):
        axes.axvspan(chosen - 0.4, chosen + 0.4, color="C2", alpha=0.15, linewidth=0, zorder=0)
        axes.yaxis.set_major_formatter(lambda value, _: number(value))
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise CommandError(f"Cannot save the plot: {error}") from None
