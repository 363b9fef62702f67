"""A local Ray cluster for tests and benchmarks, which starts only inside `bench.loopback`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench import loopback


@contextmanager
def local_cluster(**options: Any) -> Iterator[Any]:
    """Start a cluster and connect to it. `options` are those of `ray.init`."""
    loopback.require()
    import ray

    try:
        yield ray.init(address="local", include_dashboard=False, **options)
    finally:
        ray.shutdown()


@contextmanager
def extra_node(**options: Any) -> Iterator[None]:
    """Add a node to the local cluster. On leaving it is killed, with all that ran on it."""
    loopback.require()
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.head_node = ray._private.worker._global_node
    node = cluster.add_node(**options)
    try:
        yield
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
