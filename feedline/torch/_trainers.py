"""What the loader has to know about the trainers that drive it."""

from __future__ import annotations

import inspect
from typing import Any

SWAPPED = (
    "accelerate is replacing this feedline loader with torch's own. To keep feedline, call "
    "feedline.torch.adopt(accelerator) before accelerator.prepare()."
)

_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def resuming_lightning_trainer() -> Any:
    """The Trainer whose fit loop is calling us, if one is. It gives loaders no other way to ask."""
    frame = inspect.currentframe()
    while frame is not None:
        restoring = frame.f_code.co_name == "_load_combined_loader_states"
        if restoring and frame.f_globals.get("__name__") in _FIT_LOOPS:
            return frame.f_locals["self"].trainer
        frame = frame.f_back
    return None
