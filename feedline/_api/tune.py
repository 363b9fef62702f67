"""``feedline.tune``: choose a worker count before training."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from feedline._api.loader import DataLoader
from feedline._system.checks import amount, integer
from feedline._tune.config import DEFAULT_STEPS
from feedline._tune.subset import time_workers

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from feedline._api.keywords import ForTune
    from feedline._tune.result import Tuning

DEFAULT_BUDGET = 20.0


class NothingToTime(ValueError):
    """No batch came, so there is no basis for a choice."""


def tune(
    dataset: Any,
    batch_size: int | None = 1,
    *,
    step_time: float = 0.0,
    tuning_steps: int = DEFAULT_STEPS,
    time_budget: float = DEFAULT_BUDGET,
    progress: bool = False,
    **loader_options: Unpack[ForTune],
) -> Tuning:
    """Time several numbers of workers on part of a dataset, and choose one.

    The choice is the fewest workers that come within 5% of the best speed. Your random generators
    and your sampler are left as they were.

    Args:
        dataset: Any dataset that `DataLoader` takes, except an iterator.
        batch_size: The number of samples in a batch.
        step_time: The seconds that your training step takes for one batch. If you give it, `tune`
            looks for the fewest workers that keep up. With 0, it looks for the fastest loading.
        tuning_steps: The most batches to load in one timing.
        time_budget: About how many seconds all the timings may take together.
        progress: Whether to show a progress bar on standard error.
        **loader_options: Any other argument of `DataLoader`, such as `sampler`, `collate_fn`,
            `lanes` or `max_workers`. You can't pass `num_workers` or `executor`.

    Returns:
        The timings, which print as a table. Their attribute `num_workers` is the choice.

    Raises:
        TypeError: The dataset or the sampler is an iterator, which timing would use up.
        ValueError: The dataset is empty, or no batch came within `time_budget`.

    Examples:
        >>> dataset = ArrayDataset(np.arange(1000))
        >>> tuning = feedline.tune(dataset, batch_size=10, tuning_steps=10, max_workers=2)
        >>> print(tuning)
        workers   samples/s ...
        >>> loader = feedline.DataLoader(dataset, batch_size=10, num_workers=tuning.num_workers)
    """
    steps = integer("tuning_steps", tuning_steps, 1)
    step_time = amount("step_time", step_time, "a number of seconds")
    time_budget = amount("time_budget", time_budget, "a number of seconds")
    if not time_budget:
        raise ValueError("time_budget must be more than 0")
    if is_loader(dataset):
        raise TypeError("tune() takes a dataset, not a DataLoader. Pass loader.dataset.")
    if "num_workers" in loader_options:
        raise TypeError("tune() chooses num_workers itself. To limit it, pass max_workers.")
    if loader_options.get("executor") is not None:
        raise TypeError(
            'tune() can only time local workers. With an executor, use num_workers="auto".'
        )

    with (
        DataLoader(dataset, batch_size, **loader_options) as loader,
        _progress_bar(time_budget, progress) as announce,
    ):
        tuning = time_workers(loader._feedline_engine, steps, time_budget, step_time, announce)
    if tuning.table:
        logging.getLogger("feedline").info("num_workers=%d: %s", tuning.num_workers, tuning.reason)
        return tuning
    if tuning.seconds < time_budget:
        raise NothingToTime("The dataset gave no batches, so there is nothing to time.")
    raise NothingToTime(f"No batch came within the time budget of {time_budget:g} s. Allow more.")


def is_loader(value: Any) -> bool:
    """Whether this is a loader, ours or a framework's. It could be mistaken for a stream."""
    named = any(base.__name__ == "DataLoader" for base in type(value).__mro__)
    return named and hasattr(value, "dataset") and not hasattr(value, "__getitem__")


@contextmanager
def _progress_bar(seconds: float, shown: bool) -> Iterator[Callable[[int], None] | None]:
    """Show the time used. The bar is drawn only between timings, so as not to affect them."""
    if not shown:
        yield None
        return

    from tqdm import tqdm

    from feedline._system.units import count

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # tqdm must start no thread, because this process is about to fork.

    layout = "{desc:<20}{bar} {n:.0f} s of at most {total:g}"
    with Bar(total=seconds, bar_format=layout, leave=False) as bar:

        def announce(workers: int) -> None:
            bar.n = min(bar.format_dict["elapsed"], seconds)
            bar.set_description_str(f"Timing {count(workers, 'worker')}")

        yield announce
