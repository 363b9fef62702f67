"""Which of a job's processes this one is, found without importing or starting a framework."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from feedline._system import machine
from feedline._system.checks import integer
from feedline._system.libraries import jax

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

ShardArgument: TypeAlias = 'Literal["auto"] | tuple[int, int] | ProcessGroup | DeviceMesh | None'


class Shard(NamedTuple):
    """This process's place among those that split the data."""

    rank: int
    world: int


ALONE = Shard(0, 1)

jax_is_running = jax.is_running

# The innermost launcher comes first. srun may start mpirun or torchrun, but they never start srun.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE", "HOROVOD_LOCAL_SIZE")
_MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def detect() -> Shard:
    """Ask the frameworks whose process group is up, then the launchers' variables."""
    found = _from_framework("torch") or _from_framework("paddle") or jax.rank_and_world()
    return Shard(*(found or _from_ray_train() or _from_launcher() or ALONE))


def from_group(shard: Any) -> Any:
    """Replace a torch process group or device mesh, which can't be copied, with its two numbers."""
    modules = [sys.modules.get(f"torch.distributed{name}") for name in ("", ".device_mesh")]
    if issubclass(type(shard), getattr(modules[0], "ProcessGroup", ())):
        return Shard(shard.rank(), shard.size())
    if issubclass(type(shard), getattr(modules[1], "DeviceMesh", ())):
        if shard.ndim != 1:
            raise ValueError(
                f"shard must be a mesh of one dimension, and this has {shard.ndim}. Pass its "
                'data-parallel dimension, such as mesh["dp"].'
            )
        return Shard(shard.get_local_rank(), shard.size())
    return shard


def resolve(shard: Any) -> Shard:
    """Check a `shard=` argument."""
    shard = from_group(shard)
    if shard is None:
        return ALONE
    if isinstance(shard, str) and shard == "auto":
        return detect()
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        error = ValueError if isinstance(shard, (str, tuple, list)) else TypeError
        raise error(
            'shard must be None, "auto" or (rank, world_size), or a torch ProcessGroup or '
            f"DeviceMesh that this process belongs to, not {shard!r}"
        )
    rank, world = integer("shard's rank", shard[0]), integer("shard's world size", shard[1], 1)
    if rank >= world:
        raise ValueError(f"shard's rank must be below its world size, got ({rank}, {world})")
    return Shard(rank, world)


def local_ranks() -> int:
    """How many ranks share this host. This is only a hint, so a bad variable is ignored."""
    if count := _first_number(_LOCAL_SIZE_VARIABLES) or _local_tasks():
        return count
    # Lightning and mp.spawn set no local size. If the master is on loopback, all ranks are here.
    if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1"):
        return _number("WORLD_SIZE") or (_from_framework("torch") or ALONE).world
    return 1


def cores_per_rank() -> float:
    """The cores that this rank may keep busy. Only those that it shares are divided.

    srun and mpirun may bind each of their tasks to its own cores. The ranks that a task starts
    in turn, with torchrun for instance, share that task's cores.
    """
    ranks, tasks, own = local_ranks(), _local_tasks() or 1, machine.affinity()
    per_task = min(own, max(own, _job_cores(tasks, own)) / tasks) if tasks > 1 else own
    return min(per_task / max(1, ranks / tasks), machine.cpu_quota() / max(ranks, tasks))


def _local_tasks() -> int | None:
    """How many processes mpirun or srun has started on this host."""
    if count := _first_number(_MPI_SIZE_VARIABLES):
        return count
    # SLURM lists the tasks of every node, run-length coded: "4(x2),3".
    node = _number("SLURM_NODEID") or 0
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return max(int(tasks), 1)
    return None


def _job_cores(tasks: int, own: int) -> int:
    """How many cores all the tasks on this host have between them, when this one has `own`."""
    if cores := _number("SLURM_CPUS_ON_NODE"):
        return cores
    if own < tasks * (_number("SLURM_CPUS_PER_TASK") or 0):  # These are too few to be everyone's.
        return tasks * own
    return machine.container_cores()


def _from_framework(framework: str) -> Shard | None:
    """Ask torch's or Paddle's process group, if there is one."""
    dist = sys.modules.get(f"{framework}.distributed")
    if dist and (framework == "paddle" or dist.is_available()) and dist.is_initialized():
        return Shard(dist.get_rank(), dist.get_world_size())
    return None


def _from_ray_train() -> Shard | None:
    if (train := sys.modules.get("ray.train")) is None:
        return None
    try:
        context = train.get_context()
        rank, world = context.get_world_rank(), context.get_world_size()
    except RuntimeError:  # This is not one of its workers.
        return None
    return Shard(rank, world) if world else None


def _from_launcher() -> Shard | None:
    env = os.environ
    for rank_name, world_name in _RANK_VARIABLES:
        if not (env.get(rank_name) and env.get(world_name)) or env[rank_name] == "-1":
            continue
        rank, world = _number(rank_name), _number(world_name)
        if rank is None or world is None or rank >= world:
            raise ValueError(
                f"the environment gives no valid rank: {rank_name}={env[rank_name]!r} and "
                f"{world_name}={env[world_name]!r}"
            )
        if world_name == "SLURM_NTASKS" and rank == 0 and "SLURM_JOB_ID" in env:
            return None  # This is the sbatch script, which sees the task count but has no peers.
        return Shard(rank, world)
    return None


def _first_number(names: Sequence[str]) -> int | None:
    return next(filter(None, map(_number, names)), None)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None
