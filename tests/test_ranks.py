import os
import subprocess
import sys

import pytest

from feedline._system import machine
from feedline._system.ranks import cores_per_rank, detect, local_ranks, resolve

SBATCH = {"SLURM_JOB_ID": "9", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}


@pytest.fixture
def launched(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", variables)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, (2, 4)),
        ({"PADDLE_TRAINER_ID": "2", "PADDLE_TRAINERS_NUM": "4"}, (2, 4)),
        ({"HOROVOD_RANK": "2", "HOROVOD_SIZE": "4"}, (2, 4)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"}, (2, 4)),
        ({"PMI_RANK": "2", "PMI_SIZE": "4"}, (2, 4)),
        ({"SLURM_PROCID": "2", "SLURM_NTASKS": "4"}, (2, 4)),
        ({**SBATCH, "SLURM_STEP_NUM_TASKS": "4"}, (0, 4)),
        ({**SBATCH, "SLURM_STEP_NUM_TASKS": "2", "RANK": "5", "WORLD_SIZE": "16"}, (5, 16)),
        (SBATCH, (0, 1)),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, (0, 1)),
        ({"RANK": "", "WORLD_SIZE": ""}, (0, 1)),
    ],
)
def test_launchers_are_recognised(launched, variables, expected):
    launched(variables)
    assert detect() == resolve("auto") == expected
    assert resolve(None) == (0, 1)
    assert resolve((1, 3)) == (1, 3)


@pytest.mark.parametrize("rank", ["4", "two"])
def test_an_impossible_rank_names_its_variable(launched, rank):
    launched({"RANK": rank, "WORLD_SIZE": "4"})
    with pytest.raises(ValueError, match=f"RANK='{rank}'"):
        detect()


@pytest.mark.parametrize("shard", ["yes", True, 2, (1,), (2, 2), (-1, 2), (0, 0), (0.0, 2)])
def test_a_wrong_shard_argument_is_refused(shard):
    with pytest.raises((TypeError, ValueError), match="shard"):
        resolve(shard)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "16"}, 8),
        ({"LOCAL_WORLD_SIZE": "many"}, 1),
        ({"PADDLE_LOCAL_SIZE": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "4"}, 4),
    ],
)
def test_ranks_on_this_host_are_counted(launched, variables, expected):
    launched(variables)
    assert local_ranks() == expected


SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "12"}
MPI = {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
TORCHRUN = {"LOCAL_WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("variables", "affinity", "expected"),
    [
        ({}, 24, 24),
        (SRUN, 12, 12),
        (SRUN, 96, 12),  # --cpu-bind=none
        ({**SRUN, "SLURM_CPUS_ON_NODE": "96"}, 12, 12),
        ({**SRUN, "SLURM_CPUS_ON_NODE": "96"}, 48, 12),  # --cpu-bind=sockets
        ({"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "16"}, 16, 2),
        ({**SRUN, **TORCHRUN}, 12, 12),  # The script has exported that variable itself.
        ({"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "32", **TORCHRUN}, 32, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_CPUS_ON_NODE": "96", **TORCHRUN}, 48, 12),
        (TORCHRUN, 16, 2),
        (MPI, 12, 12),
        (MPI, 1, 1),
        (MPI, 48, 12),  # Open MPI binds to a socket by default.
        (MPI, 96, 12),
    ],
)
def test_only_shared_cores_are_divided(launched, monkeypatch, variables, affinity, expected):
    launched(variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    monkeypatch.setattr(machine, "container_cores", lambda: 96)
    monkeypatch.setattr(machine, "cpu_quota", lambda: 96)
    assert cores_per_rank() == expected
    monkeypatch.setattr(machine, "cpu_quota", lambda: 1)
    assert cores_per_rank() == 1 / local_ranks()


def test_detection_imports_no_framework_and_leaves_jax_unstarted():
    script = """
import sys
from feedline._system.ranks import detect
assert detect() == (0, 1) and not {"torch", "paddle", "jax"} & set(sys.modules)
import jax
assert detect() == (0, 1) and not jax._src.xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
