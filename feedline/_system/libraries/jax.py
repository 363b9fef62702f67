"""The private names of JAX that feedline uses, checked against jax 0.10.

The public ways to ask these questions start JAX's backend, and then the process can't fork.
"""

from __future__ import annotations

import sys
from typing import Any


def is_running() -> bool:
    """Whether JAX has started its threads. If there is no telling, it is assumed that it has."""
    try:
        return bool(sys.modules.get("jax") and (_bridge()._backends or _cluster().client))
    except (KeyError, AttributeError):
        return True


def has_backend() -> bool:
    """Whether JAX has started its devices. If there is no telling, it is assumed that it hasn't."""
    try:
        return bool(_bridge()._backends)
    except (KeyError, AttributeError):
        return False


def rank_and_world() -> tuple[int, int] | None:
    """Return this process's index and the number of processes, or None outside a JAX cluster."""
    if (jax := sys.modules.get("jax")) is None:
        return None
    try:
        cluster = _cluster()
        if not _bridge()._backends or jax.process_count() == 1:
            return None if cluster.client is None else (cluster.process_id, cluster.num_processes)
    except (KeyError, AttributeError):
        pass  # The public functions will do, although they may start the backend.
    return (jax.process_index(), jax.process_count()) if jax.process_count() > 1 else None


def coordinator() -> Any:
    """Return the client of the cluster's key-value store, or None if there is none to be found."""
    try:
        return _cluster().client
    except (KeyError, AttributeError):
        return None


def _bridge() -> Any:
    return sys.modules["jax._src.xla_bridge"]


def _cluster() -> Any:
    return sys.modules["jax._src.distributed"].global_state
