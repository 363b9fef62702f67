"""Saves and restores a stream's place, in the order that torchdata's StatefulDataLoader does.

That order is: load the stream's state, call `iter()`, and load the iterator's state.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from feedline._batches.digest import digest
from feedline.datasets._base import is_stream
from feedline.datasets._known_streams import forget_loaded_state
from feedline.datasets._traits import Builtin, is_stateful, reads_as_ours


def users_parts(dataset: Any) -> list[Any]:
    """The datasets that are left when all our wrappers have been taken off."""
    is_wrapper = Builtin in type(dataset).__mro__ and "datasets" in vars(dataset)
    if not (is_wrapper and reads_as_ours(dataset)):
        return [dataset]
    return [inner for part in dataset.datasets for inner in users_parts(part)]


def users_streams(dataset: Any) -> list[Any]:
    return list(filter(is_stream, users_parts(dataset)))


def iterate_from(stream: Any, state: Any) -> Iterator[Any]:
    """Load the state and return an iterator that goes on from it."""
    stream.load_state_dict(copy.deepcopy(state))
    has_taken_it = _reports(stream, state)
    iterator: Iterator[Any] = iter(stream)
    # `__iter__` may reset the stream. Some streams take up a loaded state only there, though.
    if (has_taken_it or iterator is stream) and not _reports(stream, state):
        stream.load_state_dict(copy.deepcopy(state))
    return iterator


def start_afresh(dataset: Any) -> None:
    """Make sure that a state which was loaded for an earlier pass isn't used for the next."""
    for stream in users_streams(dataset):
        forget_loaded_state(stream)


def state_of_iterator(stream: Any, iterator: Any) -> Any:
    """None unless the iterator is an object of its own that keeps a state."""
    return iterator.state_dict() if iterator is not stream and is_stateful(iterator) else None


def _reports(stream: Any, state: Any) -> bool:
    with suppress(Exception):  # Some streams have no state until they have been read.
        return digest(stream.state_dict()) == digest(state)
    return False
