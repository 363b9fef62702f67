"""Carries a loader's settings over to the copy that Lightning or accelerate builds from it.

Both libraries divide the data among ranks by replacing the sampler. Under feedline's rules the
engine decides the order, so their division becomes `shard`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from feedline._api import lightning
from feedline._api.callers import local_of_caller
from feedline._compat.base import Settings, is_readable_by_stock
from feedline._loader.engine import Engine
from feedline.datasets._base import is_stream
from feedline.datasets._mapped import MappedDataset
from feedline.datasets._traits import traits

_REPLACED = (
    "A feedline loader has been replaced by torch's own, which ignores options such as seed= and "
    "shard=, and so gives other batches. Pass the new loader to feedline.torch.adopt()."
)
_SKIPPED_BY_TORCH = (
    "accelerate.skip_first_batches() gives the rest of this epoch to torch's own loader, which "
    "knows nothing of the checkpoint. To resume exactly, call accelerator.skip_first_batches() in "
    "its place, or skip nothing."
)


class NoSampler:
    """The sampler attribute for a stream that torch doesn't know. Trainers ask for its length."""

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(f"The dataset has no indices to sample. {_REPLACED}")


class CollateWithSettings:
    """Carries the settings inside `collate_fn`, since accelerate's copies keep that attribute."""

    def __init__(self, collate_fn: Callable[[Any], Any], settings: Settings) -> None:
        self.collate_fn, self.settings = collate_fn, settings

    def __call__(self, samples: Any) -> Any:
        warnings.warn(_REPLACED, stacklevel=1)  # Our engine never calls this.
        return self.collate_fn(samples)


def settings_under_lightning(original: Settings, sampler: Any, batch_sampler: Any) -> Settings:
    """Return the settings of a copy to which Lightning has given this sampler or batch sampler."""
    if original.data is None:
        return original
    sampler = getattr(batch_sampler, "sampler", sampler)
    is_divided = isinstance(sampler, data.DistributedSampler)
    is_indexed = not is_stream(original.data["dataset"])
    if is_indexed and lightning.tracks_indices(batch_sampler):  # It has to see every batch drawn.
        settings = original.with_batch_sampler(batch_sampler)
        return settings.with_options(shard=None) if is_divided else settings
    if isinstance(sampler, data.SequentialSampler):  # `overfit_batches` turns shuffling off.
        return original.with_data(shuffle=False).with_options(shuffle_buffer=None)
    is_users = sampler is original.data["sampler"]
    if is_divided and not is_users and original.options["shard"] is None:
        return original.with_options(shard=(sampler.rank, sampler.num_replicas))
    return original


def settings_under_accelerate(loader: Any, original: Settings | None) -> Settings:
    """Return the settings for one of torch's loaders, which may have been made from one of ours."""
    if isinstance(loader.collate_fn, CollateWithSettings):
        original = loader.collate_fn.settings
    settings = original or Settings().with_options(framework="torch")
    if settings.is_stock:
        if is_readable_by_stock(loader.dataset, data.IterableDataset):
            return settings
        settings = _for_a_stream_that_torch_lacks(loader, settings)
    assert settings.data is not None
    if settings.options["shard"] is not None:
        return settings
    parts = (loader.dataset, *_batch_samplers(loader))
    dividers = ("IterableDatasetShard", "BatchSamplerShard")
    divider = next((part for part in parts if type(part).__name__ in dividers), None)
    if divider is None:  # A Hugging Face stream is replaced with this rank's share of it.
        is_table = traits(loader.dataset).kind == "table"
        return settings if is_table else settings.with_data(dataset=loader.dataset)
    if divider.split_batches and settings.data["batch_sampler"] is not None:
        return settings.with_batch_sampler(loader.batch_sampler)
    if divider.split_batches:
        settings = settings.with_data(
            batch_size=settings.data["batch_size"] // divider.num_processes
        )
    return settings.with_options(shard=(divider.process_index, divider.num_processes))


def batches_to_skip(loader: Any) -> int:
    """How many batches `skip_first_batches` has left to a batch sampler that the engine ignores."""
    settings, sampler = getattr(loader, "_feedline_settings", None), loader.batch_sampler
    is_ignored = settings and settings.data and settings.data["batch_sampler"] is not sampler
    return getattr(sampler, "skip_batches", 0) if is_ignored else 0


def leave_epoch_if_skipped(engine: Engine) -> None:
    """Move on to the next epoch if the function `accelerate.skip_first_batches` is copying us.

    `adopt` can replace only the method of that name. The function's copy finishes the checkpoint's
    epoch, which our next pass would otherwise finish a second time.
    """
    if not engine.resumes_within_epoch:
        return
    skipped = local_of_caller(("accelerate.",), "data_loader", "skip_first_batches", "dataloader")
    if "base_dataloader" in getattr(skipped, "__dict__", ()):
        warnings.warn(_SKIPPED_BY_TORCH, stacklevel=2)
        engine.set_epoch(engine.epoch + 1)


def _for_a_stream_that_torch_lacks(loader: Any, settings: Settings) -> Settings:
    """Hugging Face's Trainer takes a table or a stream of ours for an indexed dataset."""
    batches = _batch_samplers(loader)[-1]
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches or loader.sampler
    if not isinstance(sampler, (data.RandomSampler, data.SequentialSampler)):
        raise ValueError(
            f"A {type(loader.dataset).__name__} has no indices, so it can't be read in the order "
            f"of a {type(sampler).__name__}. Use the default sampler."
        )
    is_default = loader.collate_fn in (data.default_collate, data.default_convert)
    dataset = loader.dataset
    if traits(dataset).kind == "table" and not is_default:  # The function expects a list of rows.
        dataset = MappedDataset(dataset, list, batched=True)
    return settings.with_options(seed=getattr(sampler, "initial_seed", None)).with_data(
        dataset=dataset,
        batch_size=None if batches is None else batches.batch_size,
        shuffle=isinstance(sampler, data.RandomSampler),
        sampler=None,
        batch_sampler=None,
        drop_last=batches is not None and batches.drop_last,
        collate_fn=None if is_default else loader.collate_fn,
    )


def _batch_samplers(loader: Any) -> list[Any]:
    """The loader's batch sampler, which may be None, and any that accelerate has wrapped in it."""
    found = [loader.batch_sampler]
    while hasattr(found[-1], "batch_sampler"):
        found.append(found[-1].batch_sampler)
    return found
