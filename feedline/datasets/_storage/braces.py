"""Brace ranges and lists, as a shell expands them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

MOST_NAMES = 1_000_000

_GROUP = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")


def expand(pattern: str) -> list[str]:
    """`a{08..10}` is a08, a09 and a10; `{a,b}c` is ac and bc. Other braces stay as they are."""
    parts = _GROUP.split(pattern)
    choices = [_choices(part) if at % 2 else [part] for at, part in enumerate(parts)]
    if math.prod(map(len, choices)) > MOST_NAMES:
        raise _too_many()
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _choices(group: str) -> Sequence[str]:
    if "," in group:
        return group.split(",")
    ends = group.split("..")
    first, last = map(int, ends)
    if abs(last - first) >= MOST_NAMES:
        raise _too_many()
    padded = any(len(end) > 1 and end[0] == "0" for end in ends)
    width = max(map(len, ends)) if padded else 0
    step = 1 if first <= last else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]


def _too_many() -> ValueError:
    return ValueError(
        f"the braces in paths name more than {MOST_NAMES:,} files, which is the limit"
    )
