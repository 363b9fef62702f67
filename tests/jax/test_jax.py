"""JAX runs in subprocesses: one in which it has started can no longer fork workers."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(command, devices):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    environment["PATH"] = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_on_four_devices():
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    assert "passed" in run([*pytest, "tests/jax/cases.py"], devices=4)


def test_across_two_processes():
    rank = 'timeout 100 "$0" -m tests.jax.rank'
    script = f"ip link set lo up && {{ {rank} 0 & {rank} 1 && wait $!; }}"
    # The network has only loopback, and the ranks die with the namespace's first process.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    assert run([*isolated, "sh", "-c", script, sys.executable], devices=2).count("passed") == 2
