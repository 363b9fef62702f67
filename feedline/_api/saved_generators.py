"""Carries the global generators through Lightning's checkpoints, which leave them out.

Under torch's rules they shuffle each epoch and seed its workers. A resumed script that seeds itself
would otherwise repeat its first epochs.
"""

from __future__ import annotations

import json
import sys

from feedline._loader import json_state
from feedline._random import global_states
from feedline._system.ranks import detect


def save() -> str:
    states = global_states.get_all()
    states.pop("paddle", None)
    return json.dumps(json_state.encode({"rank": detect().rank, "seed": _seed(), "states": states}))


def restore(text: str) -> None:
    """Lightning gives all ranks rank 0's states. A rank that has another seed keeps its own."""
    saved = json_state.decode(json.loads(text))
    if saved["rank"] == detect().rank or saved["seed"] == _seed():
        global_states.set_all(saved["states"])


def _seed() -> int:
    return int(sys.modules["torch"].initial_seed())
