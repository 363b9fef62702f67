"""The user's Ray cluster: reaching it, starting things on it, and how much room it has."""

from __future__ import annotations

import functools
import os
import re
import socket
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedline._system.errors import summary
from feedline._system.ranks import detect
from feedline._workers.worker_status import MAX_WORKERS

_CONNECT_SECONDS = 10.0
# Ray speaks gRPC, and so HTTP/2: a server answers this connection preface with a SETTINGS frame.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS = b"\4"

_as_remote = functools.cache(ray.remote)


class Cluster:
    """One connection to Ray. Making one connects, unless the user has.

    `options` are each actor's `num_cpus`, `resources` and `runtime_env`, as Ray takes them.
    """

    def __init__(self, address: str | None, options: dict[str, Any]) -> None:
        if not ray.is_initialized():
            _connect(address or os.environ.get("RAY_ADDRESS", ""))
        self._options, self._session = options, _session()
        needs = {"CPU": options["num_cpus"], **options["resources"]}
        self._needs: dict[str, float] = {name: n for name, n in needs.items() if n}

    @property
    def connected(self) -> bool:
        return bool(ray.is_initialized()) and _session() == self._session

    def check(self) -> None:
        """Call before using Ray, which would otherwise start a cluster of its own."""
        if not self.connected:
            raise ConnectionError("Ray was shut down while this loader had workers on it")

    def start_actor(self, cls: type, *args: Any) -> Any:
        self.check()
        # Naming a strategy keeps it out of the training job's placement group, which has no room.
        options = {**self._options, "scheduling_strategy": "DEFAULT", "max_restarts": 0}
        return _as_remote(cls).options(**options).remote(*args)

    def run_on(self, node: str, function: Callable[..., Any], *args: Any) -> Any:
        """Start a task that needs no room. It fails if the node is gone."""
        task = _as_remote(function).options(
            num_cpus=0,
            max_retries=0,
            runtime_env=self._options["runtime_env"],
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        return task.remote(*args)

    def has_node(self, node: str) -> bool:
        return any(entry["Alive"] and entry["NodeID"] == node for entry in ray.nodes())

    def room(self, held: int) -> int:
        self.check()
        room = held + self._workers_in(ray.available_resources())
        if room > max(2, held):  # Leave a place for another loader, such as the validation set's.
            room -= 1
        share = self._workers_in(ray.cluster_resources()) // detect().world
        return max(1, min(room, share))

    def describe_room(self) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        return "; ".join(
            f"a worker needs {amount:g} {name}, and {free.get(name, 0):g} of "
            f"{total.get(name, 0):g} are free"
            for name, amount in (self._needs or {"CPU": 0}).items()
        )

    def _workers_in(self, resources: Mapping[str, float]) -> int:
        fits = (resources.get(name, 0) / each for name, each in self._needs.items())
        return int(min(fits, default=MAX_WORKERS) + 1e-6)


def endpoint(address: Any) -> tuple[str, int] | None:
    """The host and port, if that is the address's form."""
    match = isinstance(address, str) and re.fullmatch(r"([\w.-]+|\[[\w:.]+\]):(\d{1,5})", address)
    return (match[1].strip("[]"), int(match[2])) if match and int(match[2]) < 1 << 16 else None


def _session() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _connect(address: str) -> None:
    if (place := endpoint(address)) is None:
        raise ConnectionError(
            "This process is not connected to a Ray cluster. Call ray.init first, or pass "
            'RayExecutor(address="host:port").'
        )
    # ray.init goes on trying for minutes, so first see whether anything is there.
    try:
        with socket.create_connection(place, _CONNECT_SECONDS) as peer, peer.makefile("rb") as data:
            peer.sendall(_PREFACE)
            if data.read(4)[3:] != _SETTINGS:
                raise ConnectionError("what answers there is not Ray's head node")
    except OSError as error:
        raise ConnectionError(
            f"Cannot reach a Ray cluster at {address}: {summary(error)}"
        ) from None
    ray.init(address=address)
