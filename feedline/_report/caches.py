"""Describes a dataset's caches, and works out whether one would help a dataset that has none."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from feedline._report.history import Run, ratio
from feedline._report.schema import CacheFigures
from feedline._system import machine
from feedline._system.attributes import reachable
from feedline._system.units import count, percent, size
from feedline.datasets._cache.changes import epoch_dependent_part
from feedline.datasets._cache.status import CacheStatus
from feedline.datasets._traits import length_of, traits

# Reading a sample has to cost this much for a cache to be clearly quicker.
_SECONDS_PER_SAMPLE, _SECONDS_PER_BYTE = 50e-6, 0.5e-9
_MOST_OPENED = 8  # folders, and images in each, to estimate the size of decoded images


class CacheMeter:
    """Reads the counts of a loader's caches, which any of its workers may have added to."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._at_start: list[tuple[Any, CacheStatus]] = []  # each cache, as the epoch found it

    def begin_epoch(self) -> None:
        self._at_start = [(cache, cache._status()) for cache in _caches_in(self._dataset)]

    def add_to(self, run: Run) -> None:
        if not run.epoch_count:
            self.begin_epoch()
        run.caches = [_figures(cache._status(), start) for cache, start in self._at_start]
        run.bytes_to_cache = 0 if run.caches else _bytes_to_cache(self._dataset, run)


def describe_cache(cache: CacheFigures) -> str:
    """Such as ``50% hits (100% in the latest epoch); 640 of 640 samples in 2 MiB of memory``."""
    hits = f"{percent(cache['hit_rate'])} hits"
    if cache["latest_hit_rate"] != cache["hit_rate"]:
        hits += f" ({percent(cache['latest_hit_rate'])} in the latest epoch)"
    kept = f"{cache['samples']:,} of {count(cache['length'], 'sample')} in {size(cache['bytes'])}"
    return f"{hits}; {kept} " + (f"under {cache['path']}" if cache["path"] else "of memory")


def cache_notes(cache: CacheFigures) -> list[str]:
    """Say why samples have been read again."""
    name = f"The cache under {cache['path']}" if cache["path"] else "The cache"
    notes = [
        f"{name} didn't keep {count(each['reads'], 'sample')} that it read, because"
        f" {each['reason']}."
        for each in cache["not_kept"]
    ]
    if cache["damaged"]:
        notes.append(f"{name} read {count(cache['damaged'], 'damaged sample')} again.")
    return notes


def _caches_in(dataset: Any) -> list[Any]:
    """The search also finds a cache inside one of the user's own datasets."""
    held = _instances(dataset, "feedline.datasets._cache.dataset", "CachedDataset")
    return list({id(cache): cache for cache in (*traits(dataset).caches, *held)}.values())


def _instances(dataset: Any, module: str, name: str) -> list[Any]:
    """The dataset's parts of this class. There can be none if its module hasn't been imported."""
    if (kind := getattr(sys.modules.get(module), name, None)) is None:
        return []
    return [part for _, part in reachable(dataset) if issubclass(type(part), kind)]


def _figures(now: CacheStatus, start: CacheStatus) -> CacheFigures:
    hits, misses = now.hits - start.hits, now.misses - start.misses
    return {
        "path": now.path,
        "length": now.length,
        "samples": now.samples,
        "bytes": now.nbytes,
        "max_bytes": now.max_bytes,
        "hits": now.hits,
        "misses": now.misses,
        "hit_rate": ratio(now.hits, now.hits + now.misses),
        "latest_hit_rate": ratio(hits, hits + misses),
        "damaged": now.damaged,
        "not_kept": [{"reads": reads, "reason": reason} for reads, reason in now.not_kept],
    }


def _bytes_to_cache(dataset: Any, run: Run) -> int:
    """An estimate of the size of a cache. It is 0 unless one would fit in memory and help."""
    totals = run.totals
    loaded = totals.loaded * ratio(totals.samples, totals.batches)
    is_slow = totals.read > loaded * _SECONDS_PER_SAMPLE + totals.nbytes * _SECONDS_PER_BYTE
    if not is_slow or run.choices.remote or traits(dataset).kind != "indexed":
        return 0
    each = max(ratio(totals.nbytes, loaded), _decoded_image_bytes(dataset))
    nbytes = round(each * (length_of(dataset) or 0))
    fits = nbytes <= machine.available_memory() // 2
    return nbytes if fits and not epoch_dependent_part(dataset) else 0


def _decoded_image_bytes(dataset: Any) -> float:
    """The mean size of an `ImageFolder`'s images, from a few headers, or 0 if there is none.

    A cache has to hold the whole images, which may be far larger than the crops in a batch.
    """
    sizes = []
    for folder in _instances(dataset, "feedline.datasets._images", "ImageFolder")[:_MOST_OPENED]:
        import PIL.Image

        from feedline.images import CenterCrop

        if isinstance(folder.transform, CenterCrop):  # It draws nothing, so its crops can be kept.
            continue
        step = -(-len(folder.paths) // _MOST_OPENED)
        for path in folder.paths[::step]:
            # A bad file is the loader's to report. Pillow raises many types of error for one.
            with suppress(Exception), PIL.Image.open(path) as image:
                sizes.append(3 * image.width * image.height)
    return ratio(sum(sizes), len(sizes))
