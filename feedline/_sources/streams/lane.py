"""One copy of a stream in a worker, and the states by which another copy can take its place."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from typing import Any

from feedline._random import global_states
from feedline._random.context import WorkerInfo
from feedline._random.generators import HeldGenerators, States, get_state, set_state
from feedline._sources.epoch_setter import EpochSetter
from feedline._sources.streams.duplicates import DuplicateCheck
from feedline._workers.identity import FrameworkIdentity
from feedline.datasets._stream_state import iterate_from, state_of_iterator, users_streams
from feedline.datasets._traits import is_stateful, traits


class Lane:
    """One copy of the dataset, and where its stream has got to."""

    def __init__(self, info: WorkerInfo, setter: EpochSetter) -> None:
        self.info, self.identity, self.setter = info, FrameworkIdentity(info), setter
        known = traits(info.dataset)
        self.map_samples = known.map_samples
        self.stream = info.dataset if known.map_samples is None else known.unmapped
        self.passes = 0  # that this copy has been through, in whole or in part
        self.held: HeldGenerators | None = None
        # Lanes keep generators' states themselves, since one in a class or closure isn't copied.
        self.generators: States = []
        self.first_globals: dict[str, Any] = {}  # as a worker process was seeded
        self.first_generators: bytes | None = None  # to be sent with the pass's first batch
        # In the training process, the global states that the pass's first batch drew from.
        self.opening_globals: dict[str, Any] = {}
        self.duplicates: DuplicateCheck | None = None
        self.shuffler = random.Random(0)
        self._beside_streams: list[tuple[str, Any]] | None = None
        self.start_over()

    def start_over(self) -> None:
        self.iterator: Iterator[Any] | None = None
        self.buffer: list[Any] = []
        self.drawn, self.ended = 0, False  # `drawn` counts samples since the stream's start.

    def state(self, has_state_dict: bool) -> bytes | None:
        """The states of the stream, of its iterator, and of the generators that neither covers."""
        of_iterator = state_of_iterator(self.stream, self.iterator)
        if not has_state_dict and of_iterator is None:
            return None
        state = [self.stream.state_dict() if has_state_dict else None]
        generators = {path: get_state(each) for path, each in self._generators_beside_streams()}
        if of_iterator is not None or generators:
            state += [of_iterator, generators]
        return pickle.dumps(state, 5)

    def load(self, pickled: bytes) -> None:
        state = pickle.loads(pickled)
        of_stream, of_iterator, generators = state if len(state) > 1 else (*state, None, {})
        for path, generator in self._generators_beside_streams():
            if path in generators:
                set_state(generator, generators[path])
        has_state = is_stateful(self.stream)
        iterator: Any = iterate_from(self.stream, of_stream) if has_state else iter(self.stream)
        if of_iterator is not None:
            iterator.load_state_dict(of_iterator)
        self.iterator = iterator

    def random_states(self) -> bytes:
        """Those of the generators that the stream holds, and of the global ones that it uses."""
        found = HeldGenerators(dataset=self.info.dataset).found
        held = {each.path: get_state(each.generator) for each in found}
        used = global_states.changed_since(self.first_globals) if self.first_globals else {}
        return pickle.dumps([held, used], 5)

    def set_random_states(self, pickled: bytes) -> None:
        held, used = pickle.loads(pickled)
        for each in HeldGenerators(dataset=self.info.dataset).found:
            if each.path in held:
                set_state(each.generator, held[each.path])
        if self.first_globals:
            global_states.set_all({**self.first_globals, **used})
        else:  # The generators are the training process's, so only a replay may use these states.
            self.opening_globals = used

    def note_opening_globals(self) -> None:
        """Add them to the states that are sent with the pass's first batch."""
        if self.first_generators is not None and self.opening_globals:
            held, _ = pickle.loads(self.first_generators)
            self.first_generators = pickle.dumps([held, self.opening_globals], 5)

    def _generators_beside_streams(self) -> list[tuple[str, Any]]:
        """Those of a mixture's indexed parts, and of mapped functions. A stream saves its own."""
        if self._beside_streams is None:
            dataset, streams = self.info.dataset, users_streams(self.info.dataset)
            is_wrapped = not any(stream is dataset for stream in streams)
            found = HeldGenerators(dataset=dataset).found if is_wrapped else []
            theirs = HeldGenerators(streams=streams).found if found else []
            known = {id(each.generator) for each in theirs}
            self._beside_streams = [
                (each.path, each.generator) for each in found if id(each.generator) not in known
            ]
        return self._beside_streams
