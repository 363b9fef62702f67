"""What a drop-in adds to its framework's loader class: more options, and an engine."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline._api.base import BaseLoader, attribute, is_subclassed, sampler_of
from feedline._devices.converters import FRAMEWORKS, Converter
from feedline._loader.engine import Engine
from feedline._loader.options import Auto, Options, count_or_auto
from feedline._random.seeding import fresh_seed
from feedline._system.checks import choice
from feedline._system.ranks import from_group
from feedline.datasets._base import is_declared_stream
from feedline.datasets._traits import traits

# Each of these asks for an order that a stock loader can't give.
_ORDER_OPTIONS = ("seed", "shard", "lanes", "steps_per_epoch", "shuffle_buffer")
_ASSIGNABLE = ("device", "executor", "max_workers", "memory_limit")  # even under the stock rules
_DEFAULTS = {
    **dict.fromkeys((*_ORDER_OPTIONS, *_ASSIGNABLE, "framework")),
    "worker_mode": "auto",
    "overlap_epochs": False,
    "on_error": "raise",
    "progress": False,
}
_DATA = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "collate_fn")


class Settings(NamedTuple):
    """The arguments that the framework's class doesn't keep. The dicts are never changed."""

    options: Mapping[str, Any] = _DEFAULTS  # the arguments that the stock loader lacks
    # Under feedline's rules, the arguments that say what is loaded. None under the stock rules.
    data: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any], framework: str, stock_stream: type) -> Settings:
        """Pick the settings out of a constructor's arguments, and decide whose rules apply."""
        options = {name: arguments[name] for name in _DEFAULTS}
        options["shard"] = from_group(options["shard"])
        choice("framework", options["framework"], FRAMEWORKS)
        is_stock = (
            options["framework"] == framework
            and all(options[name] is None for name in _ORDER_OPTIONS)
            and is_readable_by_stock(arguments["dataset"], stock_stream)
        )
        return cls(options) if is_stock else cls(options).with_data(**arguments)

    @property
    def is_stock(self) -> bool:
        """Whether the loader follows its framework's rules, and not feedline's."""
        return self.data is None

    def with_options(self, **options: Any) -> Settings:
        return self._replace(options={**self.options, **options})

    def with_data(self, /, **arguments: Any) -> Settings:
        """Any arguments other than those that say what is loaded are ignored."""
        data = {name: arguments[name] for name in _DATA if name in arguments}
        # The seed is drawn here, so that copies of the loader have the same one.
        return self._replace(data={**(self.data or {"drawn_seed": fresh_seed()}), **data})

    def with_batch_sampler(self, batch_sampler: Any) -> Settings:
        unbatched = {"batch_size": None, "shuffle": False, "sampler": None, "drop_last": False}
        return self.with_data(batch_sampler=batch_sampler, **unbatched)


def is_readable_by_stock(dataset: Any, stock_stream: type) -> bool:
    """A stock loader indexes whatever isn't a stream of its own framework."""
    kind = traits(dataset).kind
    if kind == "stream" and not isinstance(dataset, stock_stream):
        return hasattr(type(dataset), "__getitem__") and not is_declared_stream(dataset)
    return kind not in ("table", "packed")


class DropInLoader(BaseLoader):
    """The base class of the loaders for torch and Paddle.

    The framework's class keeps its arguments as attributes, and libraries such as Lightning assign
    to those. So the engine is built from the attributes, and built again when they have changed.
    """

    num_workers: int
    batch_sampler: Any
    _feedline_settings = Settings()
    _feedline_built: tuple[list[Any], Engine] | None = None  # an engine's inputs, and the engine

    @attribute
    def seed(self) -> int | None:
        """The seed in use. It is None if the loader follows torch's or Paddle's rules."""
        return None if self._feedline_settings.is_stock else self._feedline_engine.seed

    def close(self) -> None:
        """End the workers and any pass that is under way, and free their memory.

        Batches that you have kept stay valid. Leaving a `with` block calls this too.
        """
        if self._feedline_built is not None:
            self._feedline_built[1].close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_feedline_built"}

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            settings, is_ours = self._feedline_settings, not is_subclassed(self)
            if is_ours and not settings.is_stock and name == "epoch":
                raise AttributeError("A DataLoader's epoch can't be assigned. Call set_epoch().")
            super().__setattr__(name, count_or_auto(value) if name == "num_workers" else value)
            if is_ours and name in (_ASSIGNABLE if settings.is_stock else _DEFAULTS):
                settings = settings.with_options(**{name: value})
            elif not settings.is_stock and name == "batch_sampler":
                settings = settings.with_batch_sampler(value)
            elif not settings.is_stock and name in ("dataset", "collate_fn"):
                settings = settings.with_data(**{name: value})
            vars(self)["_feedline_settings"] = settings

    @attribute
    def _feedline_engine(self) -> Engine:
        built = self._feedline_built
        return built[1] if built and built[1].epochs.live else self._feedline_current_engine()

    def _feedline_current_engine(self) -> Engine:
        """Return an engine for the attributes as they are now."""
        before = self._feedline_built
        if before and all(map(operator.is_, before[0], self._feedline_inputs())):
            return before[1]
        engine = self._feedline_new_engine()
        if before:
            engine.continue_from(before[1])
        data = self._feedline_settings.data
        is_ours = data is not None and data["sampler"] is data["batch_sampler"] is None
        if is_ours and (sampler := sampler_of(engine)) is not None:
            # Users and trainers call `set_epoch` on the samplers that they find in the attributes.
            vars(self)["sampler"] = sampler
            if hasattr(self.batch_sampler, "sampler"):
                self.batch_sampler.sampler = sampler
        # Lightning would repeat an ordinary assignment on its copies of the loader.
        vars(self)["_feedline_built"] = self._feedline_inputs(), engine
        return engine

    def _feedline_configure(self, settings: Settings) -> None:
        """Take these settings, and raise at once if they are wrong."""
        vars(self)["_feedline_settings"] = settings
        for name, value in settings.options.items():
            if name in _ASSIGNABLE or value is not _DEFAULTS[name]:
                vars(self).setdefault(name, value)  # A subclass may have set one of its own.
        if settings.is_stock:
            Options.from_arguments({**settings.options, "persistent_workers": True})
        else:
            self._feedline_current_engine()

    def _feedline_options(self, **stock: Any) -> Options:
        """Join the settings with the options that come from the stock attributes."""
        options, data = self._feedline_settings
        arguments = {**options, **(data or {}), **stock}
        if not isinstance(self.num_workers, Auto):
            arguments["max_workers"] = None
        if options["worker_mode"] != "auto":
            arguments["worker_mode"] = options["worker_mode"]
        return Options.from_arguments(arguments)

    def _feedline_own_engine(self, converter: Converter, **stock: Any) -> Engine:
        """Return the engine that `feedline.DataLoader` would have."""
        options, data = self._feedline_settings
        assert data is not None
        shard, seed = converter.split(options["shard"], options["seed"])
        stock.update(shard=shard, seed=seed)
        return Engine(data["dataset"], self._feedline_options(**stock), converter)

    def _feedline_inputs(self) -> list[Any]:
        """All that the engine is built from. The items are compared by identity."""
        raise NotImplementedError

    def _feedline_new_engine(self) -> Engine:
        raise NotImplementedError
