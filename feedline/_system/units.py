"""Quantities, written for people."""

from __future__ import annotations


def duration(seconds: float) -> str:
    """Such as ``340 us``, ``12.5 ms`` or ``3.2 h``."""
    for unit, length, until in (("us", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 120)):
        if seconds < until * length:
            return f"{number(seconds / length)} {unit}" if seconds else "0 s"
    return f"{number(seconds / 60)} min" if seconds < 7200 else f"{number(seconds / 3600)} h"


def size(nbytes: float) -> str:
    """Such as ``640 B`` or ``1.5 GiB``."""
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1023.5:
            return f"{number(nbytes)} {unit}"
        nbytes /= 1024
    return f"{number(nbytes)} GiB"


def number(value: float) -> str:
    """Three figures or the whole part, whichever is longer: ``0.25``, ``12.5``, ``1,234``."""
    return f"{value:,.0f}" if value >= 99.95 else f"{round(value, 4):.3g}"


def percent(share: float) -> str:
    """Such as ``0.4%`` or ``43%``."""
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def count(n: int, noun: str) -> str:
    """Such as ``1 worker`` or ``1,024 batches``."""
    ending = "" if n == 1 else "es" if noun.endswith(("tch", "ss")) else "s"
    return f"{n:,} {noun}{ending}"
