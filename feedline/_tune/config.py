"""The process-wide switch for timing worker counts on a subset."""

from __future__ import annotations

import os

from feedline._system.checks import integer

DEFAULT_STEPS = 500

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")

_configured: tuple[bool, int] | None = None  # None leaves it to the environment


def set_autotune_config(use_autotune: bool, tuning_steps: int = DEFAULT_STEPS) -> None:
    """Let loaders that were given a fixed ``num_workers`` choose a better one.

    When on, such a loader times several worker counts at its first iteration, on up to
    ``tuning_steps`` batches each and for a few seconds in all, and uses the count that it picks.
    It keeps the given count where another would change which samples come. The decision goes to
    the ``feedline`` logger.

    ``FEEDLINE_AUTOTUNE=1`` turns this on without touching code; a call overrides the variable.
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
