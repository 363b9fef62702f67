"""JAX runs in subprocesses: one in which it has started can no longer fork workers."""

import sys

from tests.support import on_loopback, run_cases


def cpus(devices):
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}


def test_on_four_devices():
    run_cases("tests/jax/cases.py", env=cpus(4))


def test_across_two_processes():
    script = '"$0" -m tests.jax.rank 0 & "$0" -m tests.jax.rank 1 && wait $!'
    assert on_loopback("sh", "-c", script, sys.executable, env=cpus(2)).count("passed") == 2
