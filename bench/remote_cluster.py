"""A local Ray cluster for tests and benchmarks, which can't reach beyond this machine.

Ray reports usage and asks cloud metadata services unless it is told not to. It is told, and it
starts only in a network namespace that has nothing but loopback. To run Python in one:
`python -m bench.remote_cluster ARGUMENTS`.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps it on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
}


def has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def is_isolated() -> bool:
    return has_only_loopback() and SETTINGS.items() <= os.environ.items()


def require_isolation() -> None:
    if not is_isolated():
        raise RuntimeError(
            "Refusing to start Ray unless loopback is the only network interface and its "
            "telemetry is off. Run this through python -m bench.remote_cluster."
        )


def run_isolated(*arguments: str, **options: Any) -> subprocess.CompletedProcess[Any]:
    """Run Python with only loopback. Whatever it starts dies with it."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    shell = ["sh", "-ec", 'ip link set lo up; "$@"', "sh"]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or it asks which cloud this is.
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        env |= dict.fromkeys(["HOME", "RAY_TMPDIR", "TMPDIR"], home) | SETTINGS
        env |= {"PATH": f"{env['PATH']}:/usr/sbin:/sbin", "PYTHONPATH": str(ROOT)}
        command = [*unshare, *shell, sys.executable, *arguments]
        return subprocess.run(command, cwd=ROOT, env=env, **options)


@contextmanager
def local_cluster(**options: Any) -> Iterator[Any]:
    """Start a cluster and connect to it. `options` are those of `ray.init`."""
    require_isolation()
    import ray

    try:
        yield ray.init(address="local", include_dashboard=False, **options)
    finally:
        ray.shutdown()


@contextmanager
def extra_node(**options: Any) -> Iterator[None]:
    """Add a node to the local cluster. On leaving it is killed, with all that ran on it."""
    require_isolation()
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.head_node = ray._private.worker._global_node
    node = cluster.add_node(**options)
    try:
        yield
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


if __name__ == "__main__":
    sys.exit(run_isolated(*sys.argv[1:]).returncode)
