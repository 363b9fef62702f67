"""The private names of NumPy that feedline uses."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline._system.libraries import private

CHECKED = "numpy 2.4"

# The RandomState behind `numpy.random.seed` and the like.
GLOBAL_GENERATOR = private(np.random.mtrand.__name__, "_rand", CHECKED)
private(np.random.mtrand.__name__, "_rand._bit_generator", CHECKED)  # The functions below need it.

_SMALL_BITS = np.random.SFC64(0)


def bit_generator(generator: Any) -> Any:
    """Return the bit generator behind one of NumPy's generators, or None for any other kind."""
    if isinstance(generator, np.random.BitGenerator):
        return generator
    is_numpys = isinstance(generator, (np.random.Generator, np.random.RandomState))
    return generator._bit_generator if is_numpys else None


def global_state() -> tuple[Any, float | None]:
    """Return the global bit generator, and the normal deviate that is saved for the next draw.

    Copying a Mersenne Twister's state costs 100 µs, so a small generator stands in for it here.
    """
    bits, GLOBAL_GENERATOR._bit_generator = GLOBAL_GENERATOR._bit_generator, _SMALL_BITS
    try:
        state = GLOBAL_GENERATOR.get_state(legacy=False)
    finally:
        GLOBAL_GENERATOR._bit_generator = bits
    return bits, state["gauss"] if state["has_gauss"] else None
