"""What a loader has to know to be checkpointed and rebuilt by Lightning.

Lightning saves and restores any loader that has `state_dict()`, but tells it nothing of the loop.
The only way to find out is to look at who is calling.

This is the only module that uses Lightning's private names. It was checked against Lightning 2.6.
If a function has been renamed, we find no such caller, and behave as in a plain loop.
"""

from __future__ import annotations

import inspect
from typing import Any

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def restoring_trainer() -> Any:
    """The Trainer that is loading a checkpoint into us, if one is."""
    loop = _caller("fit_loop", "_load_combined_loader_states")
    return None if loop is None else loop.trainer


def skips_rest_of_epoch(trainer: Any, stream: bool) -> bool:
    """Whether a resumed Trainer's first pass is the epoch after its checkpoint's.

    Lightning ends epochs by its own count, and never comes back for what is left of one. Unless it
    saved within the last step, it first opens the old epoch again, and takes no batch from it.
    """
    steps = trainer.fit_loop.epoch_loop.batch_progress.total
    # A stream might have to be read to its end for that.
    return bool(trainer.is_last_batch and (stream or steps.completed < steps.processed))


def withheld_state(loader: Any) -> Any:
    """The state in an end-of-epoch checkpoint, which Lightning saves but doesn't give back."""
    loop = _caller("fit_loop", "setup_data")
    if not getattr(loop, "is_resuming", False):
        return None
    states = loop._combined_loader_states_to_load
    owners = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    if len(states) != len(owners):
        return None
    return next((s for s, owner in zip(states, owners, strict=True) if owner is loader), None)


def epochs_of_fit() -> tuple[int, int] | None:
    """The Trainer's epoch, and the one that it sets on samplers. Resuming can set them apart."""
    if (loop := _caller("fit_loop", "run")) is None:
        return None
    return loop.trainer.current_epoch, loop.epoch_progress.current.processed


def count_steps_left(loader: Any, steps: int, length: int) -> None:
    """Make Lightning's count of the resumed epoch's batches agree with the loader's.

    It ends an epoch by that count, which means something else once the job has changed its shape.
    """
    loop = _caller("fit_loop", "setup_data")
    if loop is None or loop._combined_loader.flattened != [loader]:
        return
    progress = loop.epoch_loop.batch_progress
    shift = length - steps - progress.current.ready
    for name in () if progress.is_last_batch else ("ready", "started", "processed", "completed"):
        setattr(progress.current, name, getattr(progress.current, name) + shift)


def is_saving() -> bool:
    return _caller("fit_loop", "on_save_checkpoint") is not None


def will_drop_iterator() -> bool:
    """Lightning calls `iter()` to check that it can, and twice on a loader that it has reloaded."""
    if _caller("data_connector", "_check_dataloader_iterable", "dataloader") is not None:
        return True
    loop = _caller("fit_loop", "setup_data")
    is_reload = loop is not None and loop.trainer.current_epoch > 0
    return is_reload and not (loop.restarting or getattr(loop, "is_resuming", True))


def wants_to_replace_sampler() -> bool:
    """For `overfit_batches`, Lightning refuses a loader that has a sampler and isn't torch's."""
    return _caller("data_connector", "_resolve_overfit_batches", "mode") is not None


def iterating_fetcher() -> Any:
    """The object through which Lightning is about to read our batches, if it is."""
    return _caller("fetchers", "__iter__")


def reads_ahead(fetcher: Any) -> bool:
    """Without a length, Lightning reads one batch ahead, which a checkpoint mustn't pass over."""
    return bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None


def loader_being_rebuilt() -> Any:
    """The loader that Lightning is copying in order to change its sampler, if there is one."""
    return _caller("data", "_reinstantiate_wrapped_cls", variable="orig_object")


def tracks_indices(batch_sampler: Any) -> bool:
    """Whether this is the wrapper by which `Trainer.predict` sees the indices of each batch."""
    return type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"


def _caller(module: str, function: str, variable: str = "self") -> Any:
    """A local variable of that function of Lightning's, if it is among our callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function:
            name = frame.f_globals.get("__name__", "")
            if name.startswith(_PACKAGES) and name.endswith(f".{module}"):
                return frame.f_locals.get(variable)
        frame = frame.f_back
    return None
