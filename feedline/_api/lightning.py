"""What a loader has to know to be checkpointed and rebuilt by Lightning.

Lightning saves and restores any loader that has `state_dict()`, but tells it nothing of the loop.
The only way to find out is to look at who is calling.

This is the only module that uses Lightning's private names. It was checked against Lightning 2.6.
If a function has been renamed, we find no such caller, and behave as in a plain loop.
"""

from __future__ import annotations

from typing import Any

from feedline._api.callers import local_of_caller

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def restoring_trainer() -> Any:
    """The Trainer that is loading a checkpoint into us, if one is."""
    loop = _caller("fit_loop", "_load_combined_loader_states")
    return None if loop is None else loop.trainer


def count_epoch_as_unfinished(trainer: Any) -> None:
    """With `max_steps`, Lightning goes back into an epoch that it has already counted as over.

    It would count that epoch twice, and so give each later epoch's sampler the wrong number.
    """
    progress = trainer.fit_loop.epoch_progress
    if progress.total.ready == progress.total.processed > 0:
        for counts in (progress.total, progress.current):
            counts.processed = counts.completed = counts.ready - 1


def reopens_finished_epoch() -> bool:
    """Whether a resumed Trainer is opening the epoch whose last batch it has already trained on.

    It does so unless it saved within that last step.
    """
    loop = _caller("fit_loop", "setup_data")
    if loop is None or not (loop.restarting and loop.trainer.is_last_batch):
        return False
    steps = loop.epoch_loop.batch_progress.total
    return bool(steps.completed == steps.processed)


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


def count_steps_left(loader: Any, steps: int) -> None:
    """Make Lightning's count of the resumed epoch's batches agree with the loader's.

    It ends an epoch by that count, which means something else once the job has changed its shape.
    """
    loop = _caller("fit_loop", "setup_data")
    if loop is None or loop._combined_loader.flattened != [loader]:
        return
    counts = loop.epoch_loop.batch_progress.current
    try:
        shift = len(loader) - steps - counts.ready
    except (TypeError, NotImplementedError):  # Without a length, the count ends no epoch.
        return
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + shift)


def is_saving() -> bool:
    return _caller("fit_loop", "on_save_checkpoint") is not None


def will_drop_iterator() -> bool:
    """Lightning calls `iter()` to check that it can, and twice on a loader that it has reloaded."""
    if _caller("data_connector", "_check_dataloader_iterable", "dataloader") is not None:
        return True
    if (loop := _caller("fit_loop", "setup_data")) is None:
        return False
    trainer = loop.trainer
    if (
        loop.restarting
    ):  # After an epoch's last step, it reloads the loader that it has just set up.
        is_first = _caller("fit_loop", "on_advance_start") is None
        reloads = is_first and trainer.reload_dataloaders_every_n_epochs == 1
        return reloads and trainer.is_last_batch and not reopens_finished_epoch()
    return trainer.current_epoch > 0 and not getattr(loop, "is_resuming", True)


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
    return local_of_caller(_PACKAGES, module, function, variable)
