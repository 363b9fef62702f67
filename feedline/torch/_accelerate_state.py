"""Adds the positions of adopted loaders to what accelerate's `save_state` writes."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any


class SavedLoaders:
    """Each rank writes one JSON file for each loader, in the order in which they were prepared.

    The user hasn't asked for the loader to be saved, so a failure gives a warning and not an error.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        accelerator.register_save_state_pre_hook(self.save)
        accelerator.register_load_state_pre_hook(self.load)

    def save(self, models: Any, weights: Any, folder: str) -> None:
        for number, loader in self._loaders():
            try:
                text = json.dumps({**loader.state_dict(), "ranks": self._accelerator.num_processes})
            except TypeError as error:
                message = f"The checkpoint leaves out the loader's position: {error}"
                warnings.warn(message, stacklevel=3)
            else:
                _path(folder, number, self._accelerator.process_index).write_text(text, "utf-8")

    def load(self, models: Any, folder: str) -> None:
        for number, loader in self._loaders():
            own = _path(folder, number, self._accelerator.process_index)
            # A rank that the earlier job didn't have starts from the first rank's position.
            path = own if own.exists() else _path(folder, number, 0)
            if not path.exists():  # The checkpoint was written without feedline.
                continue
            state: Any = None
            try:
                state = json.loads(path.read_bytes())
                if not isinstance(state, dict) or not isinstance(state.get("ranks"), int):
                    raise ValueError("This file is not a loader's state.")
                paths = [_path(folder, number, rank) for rank in range(state["ranks"])]
                if all(map(Path.exists, paths)):  # They may have been written on other hosts.
                    loader.load_state_dict([json.loads(each.read_bytes()) for each in paths])
                else:
                    loader.load_state_dict(state)
            except ValueError as error:
                warnings.warn(f"The loader starts its epoch afresh. {path}: {error}", stacklevel=3)
                _start_epoch_of(state, loader)

    def _loaders(self) -> list[tuple[int, Any]]:
        loaders = enumerate(self._accelerator._dataloaders)
        return [(number, each) for number, each in loaders if "load_state_dict" in vars(each)]


def _start_epoch_of(state: Any, loader: Any) -> None:
    """Go to the start of a refused state's epoch, unless it is too damaged to say which that is."""
    match state:
        case {"epoch": int(epoch), "accelerate_epoch": int(passes)} if min(epoch, passes) >= 0:
            loader.iteration = passes  # At an epoch's last batch, this is already the next epoch.
            loader.base_dataloader._feedline_engine.set_epoch(max(epoch, passes))


def _path(folder: str, loader: int, rank: int) -> Path:
    return Path(folder, f"feedline_loader_{loader}_rank_{rank}.json")
