"""The public `RayExecutor`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from feedline._system.checks import amount, require
from feedline._workers.executor import Executor
from feedline._workers.pool import Pool
from feedline._workers.tasks import Job


class RayExecutor(Executor):
    """Runs a loader's workers as actors on a Ray cluster. Pass it to the loader as `executor=`.

    It needs the `ray` extra. It never starts or stops a cluster.

    Args:
        address: The "host:port" of the cluster's head node. It is used only if you haven't called
            `ray.init`. The default is the environment variable `RAY_ADDRESS`.
        num_cpus: The number of CPUs that each worker reserves. A fraction suits workers that mostly
            wait, for example for downloads.
        resources: Ray's custom resources that each worker reserves, such as `{"has_data": 1}`. Use
            them to keep the workers on certain nodes.
        runtime_env: A Ray runtime environment for the workers, which is added to the job's. Use it
            if the nodes lack feedline or the modules that your dataset imports.
        start_timeout: How many seconds a worker may wait for room in the cluster.

    Examples:
        >>> from feedline.remote import RayExecutor
        >>> executor = RayExecutor("head-node:6379", num_cpus=0.5)  # doctest: +SKIP
        >>> loader = DataLoader(dataset, batch_size=64, executor=executor)  # doctest: +SKIP
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        num_cpus: float = 1,
        resources: Mapping[str, float] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        start_timeout: float = 60,
    ) -> None:
        require("ray", "ray")
        from feedline.remote._cluster import endpoint

        if address is not None and endpoint(address) is None:
            raise ValueError(
                f'address must be "host:port", got {address!r}. To connect in any other way, '
                "call ray.init yourself and leave address out."
            )
        for name, value in (("resources", resources), ("runtime_env", runtime_env)):
            if not (value is None or isinstance(value, Mapping)):
                raise TypeError(f"{name} must be a dict, got {value!r:.80}")
        self._address = address
        self._options = {
            "num_cpus": amount("num_cpus", num_cpus),
            "resources": {k: amount(f"resources[{k!r}]", n) for k, n in (resources or {}).items()},
            "runtime_env": None if runtime_env is None else dict(runtime_env),
        }
        self._start_timeout = amount("start_timeout", start_timeout)
        if not self._start_timeout:
            raise ValueError("start_timeout must be more than 0 seconds")

    def _pool(self, job: Job) -> Pool[Any]:
        from feedline.remote._cluster import Cluster
        from feedline.remote._pool import RayPool

        return RayPool(job, Cluster(self._address, self._options), self._start_timeout)

    def _room(self, held: int = 0) -> int:
        from feedline.remote._cluster import Cluster

        return Cluster(self._address, self._options).room(held)
