"""Runs servers, clusters and multi-process jobs where they can't reach beyond this machine.

Many of them report usage or ask cloud metadata services by default. They are told not to, and they
start only in a network namespace that has nothing but loopback. To run Python in one:
`python -m bench.loopback ARGUMENTS`.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps it on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ACCESS_KEY_ID": "unused-key",
    "AWS_SECRET_ACCESS_KEY": "unused-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def is_inside() -> bool:
    interfaces = [name for _, name in socket.if_nameindex()]
    return interfaces == ["lo"] and SETTINGS.items() <= os.environ.items()


def require() -> None:
    if not is_inside():
        raise RuntimeError(
            "Refusing to start unless loopback is the only network interface and telemetry is "
            "off. Run this through python -m bench.loopback."
        )


def run(
    *command: Any, env: Mapping[str, str] | None = None, **options: Any
) -> subprocess.CompletedProcess[Any]:
    """Run the command with only loopback, and `env` added. Whatever it starts dies with it."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    shell = ["sh", "-ec", 'ip link set lo up; "$@"', "sh"]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or it asks which cloud this is.
        full = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        full |= {"PATH": f"{full['PATH']}:/usr/sbin:/sbin", "PYTHONPATH": str(ROOT), **(env or {})}
        full |= dict.fromkeys(["HOME", "RAY_TMPDIR", "TMPDIR"], home) | SETTINGS
        arguments = [*unshare, *shell, *map(str, command)]
        return subprocess.run(arguments, env=full, **{"cwd": ROOT, **options})


def enter(module: str) -> None:
    """Return only inside a namespace. Outside, run the module again in one, and exit."""
    if SETTINGS.items() <= os.environ.items():
        return require()
    sys.exit(run(sys.executable, "-m", module, *sys.argv[1:]).returncode)


if __name__ == "__main__":
    sys.exit(run(sys.executable, *sys.argv[1:]).returncode)
