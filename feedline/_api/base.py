"""The methods and attributes that all our loaders have. Each is a call on the loader's engine."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from feedline._api import lightning, saved_generators
from feedline._loader.checkpoint import Position
from feedline._loader.engine import Engine
from feedline._loader.epoch import BatchIterator, Epoch
from feedline._sources.indexed.source import IndexSource
from feedline._system.checks import integer
from feedline._tune.config import subset_steps
from feedline.samplers._order import Unreplayable

if TYPE_CHECKING:
    from feedline._report import Report

T = TypeVar("T")
_Self = TypeVar("_Self", bound="BaseLoader")


class attribute(Generic[T]):
    """Like `property`, except that a subclass can assign an attribute of its own in its place."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, loader: Any, owner: Any = None) -> T:
        return self if loader is None else self._getter(loader)  # type: ignore[return-value]

    if TYPE_CHECKING:

        def __set__(self, loader: Any, value: T) -> None: ...


class BaseLoader:
    """The base of all our loaders. Private names start with `_feedline`, to suit any subclass."""

    if TYPE_CHECKING:  # Each subclass provides it, as an attribute or a property.

        @attribute
        def _feedline_engine(self) -> Engine: ...

    @attribute
    def epoch(self) -> int:
        """The epoch that the next loop over the loader will run or resume."""
        return self._feedline_engine.epoch

    @attribute
    def padding(self) -> int:
        """How many rows at the end of the latest batch are repeats that keep the ranks in step."""
        latest = self._feedline_engine.epochs.latest
        return 0 if latest is None else latest.padding

    def set_epoch(self, epoch: int) -> None:
        """Choose which epoch the next loop over the loader runs.

        It is safe to call this after `load_state_dict`. If the checkpoint was saved in the same
        epoch, the loader still resumes at the checkpoint's batch.

        Args:
            epoch: The epoch's number, counted from 0.
        """
        engine, epoch = self._feedline_engine, integer("epoch", epoch)
        engine.set_epoch(epoch)
        if engine.rules.user_set_epoch(epoch):
            engine.close()

    # Lightning calls the next two methods on any loader, so there they warn instead of raising.

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, for `load_state_dict` to resume from.

        The position is just after the last batch that your loop was given. Batches that workers
        have loaded ahead don't count. The result is a dict of plain JSON values.
        """
        engine = self._feedline_engine
        return _saved_by_lightning(engine) if lightning.is_saving() else engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next loop over the loader go on from a saved position.

        The number of workers may differ from that of the loader which saved the position. So,
        for most datasets, may the batch size, the number of ranks and `steps_per_epoch`.

        Args:
            state: What `state_dict()` returned on any one rank, or a list of what it returned on
                each rank.

        Raises:
            ValueError: The run can't go on exactly from that position, for example because the
                dataset has another length. The loader is left as it was.
        """
        engine = self._feedline_engine
        if (trainer := lightning.restoring_trainer()) is None:
            engine.load_state_dict(state)
            return
        # Lightning ends epochs by its own count, and never comes back for what is left of one.
        if _resume_or_warn(engine, state, epoch_over=trainer.is_last_batch):
            lightning.count_epoch_as_unfinished(trainer)
        if trainer.is_last_batch and not lightning.reopens_finished_epoch():
            lightning.count_steps_left(self, 0)

    def report(self) -> Report:
        """Return a `Report`, which says whether the loop waits for data, why, and what helps."""
        return self._feedline_engine.monitor.report()

    def close(self) -> None:
        """End the loader's workers and unfinished iterators, and free their memory.

        Batches that you have kept stay valid, and you can loop over the loader again. Leaving a
        `with loader:` block calls this method.
        """
        self._feedline_engine.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_subclassed(loader: BaseLoader) -> bool:
    """Whether the loader's class is the user's, whose attributes are then the user's too."""
    return not type(loader).__module__.startswith("feedline.")


def sampler_of(engine: Engine) -> Any:
    """The user's sampler, or the one that stands for `shuffle`. None for a stream or a table."""
    source, options = engine.source, engine.options
    if not isinstance(source, IndexSource):
        return None
    if options.batch_sampler is not None:
        return getattr(options.batch_sampler, "sampler", None)
    if options.sampler is None:  # Iterating it should give the order of the next pass.
        source.sampler._spare_seed, source.sampler.epoch = engine.seed, engine.epoch
    return source.sampler


def iterate(
    loader: BaseLoader,
    engine: Engine,
    length: Callable[[], int],
    tuning_steps: int | None = None,
    kind: Callable[[Epoch, Callable[[], int]], BatchIterator] = BatchIterator,
) -> Iterator[Any]:
    """Start the loader's next pass. `tuning_steps` asks for the worker count to be timed first."""
    if engine.rules.counts_epochs and lightning.will_drop_iterator():
        return _unless_dropped(loader)
    if lightning.reopens_finished_epoch():  # Nothing is left of it, so no pass is used up.
        _, engine.ignored_request = lightning.epochs_of_fit() or (0, None)
        return iter(())
    is_first_with_fixed_count = not engine.passes and engine.options.fixed_workers is not None
    if is_first_with_fixed_count and (steps := tuning_steps or subset_steps()):
        from feedline._tune.subset import choose_workers

        choose_workers(engine, steps)
    engine.converter.begin_pass()
    if (fetcher := lightning.iterating_fetcher()) is None:
        return kind(engine.start(), length)
    batches = kind(_start_under_lightning(loader, engine), length)
    batches._next = functools.partial(_fetch, batches._next, engine, weakref.ref(fetcher))
    return batches


def _unless_dropped(loader: Any) -> Iterator[Any]:
    """This starts no pass, and so uses up no epoch, unless the loop asks for a batch after all."""
    if not lightning.will_drop_iterator():  # Lightning reads ahead even in a pass that it drops.
        yield from loader


def _start_under_lightning(loader: BaseLoader, engine: Engine) -> Epoch:
    """A new loader starts at the Trainer's epoch, and from then on keeps its own count."""
    if state := lightning.withheld_state(loader):
        _resume_or_warn(engine, state, epoch_over=True)
    epochs = lightning.epochs_of_fit() if engine.rules.counts_epochs else None
    trainers_epoch, samplers_epoch = epochs or (0, None)
    if is_set := samplers_epoch == engine.source.requested_epoch():
        engine.ignored_request = samplers_epoch
    if trainers_epoch and not (engine.passes or engine.epoch or engine.was_just_loaded):
        engine.set_epoch(trainers_epoch)
    is_resumed = engine.resumes_within_epoch
    try:
        epoch = engine.start(may_be_dropped=True)
        if is_resumed and (steps := engine.source.steps_left(epoch.queue)) is not None:
            lightning.count_steps_left(loader, steps)
    except Unreplayable as error:
        _warn_of_fresh_start(error)
        engine.seek(Position(engine.seed, engine.epoch, cursor=None))
        engine.rules.reset()
        epoch = engine.start()
    if not is_set:  # In its first epoch, Lightning sets it after `iter()`.
        engine.ignored_request = samplers_epoch
    return epoch


def _fetch(step: Callable[[], Any], engine: Engine, fetcher: weakref.ref[Any]) -> Any:
    if lightning.reads_ahead(fetcher()):
        engine.hold_position()
    return step()


def _saved_by_lightning(engine: Engine) -> dict[str, Any]:
    try:
        state = engine.state_dict()
    except TypeError as error:
        warnings.warn(f"The checkpoint leaves out the loader's position: {error}", stacklevel=3)
        return {}
    if not engine.rules.counts_epochs:  # Then the global generators decide the later epochs.
        state["global_generators"] = saved_generators.save()
    return state


def _resume_or_warn(engine: Engine, state: Any, epoch_over: bool) -> bool:
    try:
        engine.load_state_dict(state, epoch_over)
    except ValueError as error:
        _warn_of_fresh_start(error if state else "The checkpoint has no position for it")
        return False
    if "global_generators" in state:
        saved_generators.restore(state["global_generators"])
    return True


def _warn_of_fresh_start(reason: object) -> None:
    warnings.warn(f"The loader starts its epoch afresh, as it can't resume. {reason}", stacklevel=4)
