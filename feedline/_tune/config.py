"""The process-wide switch for timing worker counts on a subset."""

from __future__ import annotations

import os

from feedline._system.checks import integer

DEFAULT_STEPS = 500

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")

_configured: tuple[bool, int] | None = None  # None leaves it to the environment


def set_autotune_config(use_autotune: bool, tuning_steps: int = DEFAULT_STEPS) -> None:
    """Let every feedline loader that has a fixed `num_workers` replace it with a better number.

    Such a loader then times several numbers of workers before its first batch, for about three
    seconds in all. It uses the number that `tune` would choose.

    The environment variable `FEEDLINE_AUTOTUNE=1` turns this on with no change to your code. A call
    of this function overrides the variable.

    Args:
        use_autotune: Whether loaders do this timing.
        tuning_steps: The most batches to load in one timing.

    Examples:
        >>> feedline.set_autotune_config(True, tuning_steps=10)
        >>> loader = feedline.DataLoader(range(100), batch_size=10, num_workers=2, max_workers=2)
        >>> len(list(loader))
        10
        >>> "timed" in loader.report().to_dict()["decisions"][1]["reason"]
        True
        >>> feedline.set_autotune_config(False)
    """
    global _configured
    if use_autotune not in (True, False):
        raise TypeError(f"use_autotune must be True or False, not {use_autotune!r}")
    _configured = bool(use_autotune), integer("tuning_steps", tuning_steps, 1)


def subset_steps() -> int | None:
    """The most batches to time per candidate, or None when the switch is off."""
    if _configured is not None:
        on, steps = _configured
        return steps if on else None
    value = os.environ.get("FEEDLINE_AUTOTUNE", "")
    word = value.strip().lower()
    if word not in _ON + _OFF:
        raise ValueError(f"FEEDLINE_AUTOTUNE must be 1 or 0, not {value!r}")
    return DEFAULT_STEPS if word in _ON else None
