"""Draws the README's chart from the tables in docs/benchmarks.md: `python -m bench.chart`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"

Rows = list[list[str]]
Bars = dict[str, float]

PEERS = {"torch": "torch", "paddle": "Paddle", "grain": "Grain", "spdl": "SPDL"}
WORKLOADS = {
    "tiny": "Tiny samples",
    "large": "Large arrays",
    "remote": "Slow storage",
    "short": "Short epochs",
}


def first_table(page: str, benchmark: str) -> Rows:
    """The rows of the first table that this benchmark published, its header included."""
    published = page.split(f"<!-- bench.{benchmark} ")[1]
    lines = re.search(r"(?:^\|.*\n)+", published, re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (lines[0], *lines[2:])]


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def best_of(rates: list[tuple[str, str]]) -> Bars:
    """Each name's highest rate."""
    return {name: number(rate) for name, rate in sorted(rates, key=lambda each: number(each[1]))}


def panels(page: str) -> Iterator[tuple[str, Bars]]:
    images = first_table(page, "images")
    for case, title in (("files", "JPEG files"), ("shards", "JPEGs in tar files")):
        rates = [(row[1].split(",")[0], row[2]) for row in images if row[0] == case]
        yield f"{title}, images/s", best_of(rates)
    text = [row for row in first_table(page, "packing")[1:] if "alone" not in row[0]]
    yield (
        "JSON Lines, packed tokens/s",
        best_of([(row[0].split(" with")[0], row[2]) for row in text]),
    )
    names = {
        "feedline": "feedline",
        "datasets": "Hugging Face",
        "datasets-streaming": "Hugging Face",
    }
    tables = [(names[row[0]], row[1]) for row in first_table(page, "tables") if row[0] in names]
    yield "Shuffled Parquet, rows/s", best_of(tables)

    header, *race = first_table(page, "race")
    for workload, title in WORKLOADS.items():
        rates = [(row[0], row[header.index(workload)]) for row in race]
        shown = [
            (PEERS.get(name, name), rate)
            for name, rate in rates
            if rate and (name in PEERS or name.startswith("feedline"))
        ]
        yield f"{title}, samples/s", best_of(shown)


def draw() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 5), layout="constrained")
    figure.suptitle("feedline on its defaults (dark blue) and its peers, on two cores")
    page = (DOCS / "benchmarks.md").read_text()
    for place, (title, bars) in enumerate(panels(page), start=1):
        axes = figure.add_subplot(2, 4, place)
        colours = [
            "#1f6feb" if name == "feedline" else "#9cc2f7" if "feedline" in name else "#b4bcc6"
            for name in bars
        ]
        drawn = axes.barh(list(bars), list(bars.values()), color=colours)
        axes.bar_label(drawn, [f"{rate:,.0f}" for rate in bars.values()], padding=3, size=9)
        axes.set(xlim=(0, 1.5 * max(bars.values())), xticks=[])
        axes.set_title(title, size=10, loc="left")
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    figure.savefig(DOCS / "race.png", dpi=100)


if __name__ == "__main__":
    draw()
