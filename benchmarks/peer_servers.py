"""Temporal's and Restate's servers: downloaded once into .tools/, and kept off the network."""

import asyncio
import ipaddress
import platform
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.engine import Process

LOOPBACK = "127.0.0.1"
ISOLATED = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
)
"""Runs the command that follows in a network namespace that has only loopback."""

_TOOLS = Path(__file__).parent.parent / ".tools"
_TEMPORAL = "1.7.0"
_RESTATE = "1.8.1"


def temporal() -> Path:
    prefix = _TOOLS / f"temporal-{_TEMPORAL}"
    if not (done := prefix / ".complete").exists():
        print("Fetching Temporal's CLI from conda-forge (once)", file=sys.stderr)
        _TOOLS.mkdir(exist_ok=True)
        fetch = [
            sys.executable,
            "-m",
            "driftway.devserver.fetch_main",
            f"temporalio-cli={_TEMPORAL}",
        ]
        subprocess.run([*fetch, prefix, done], check=True, stdout=sys.stderr)
    return prefix / "bin/temporal"


def restate() -> Path:
    prefix = _TOOLS / f"restate-{_RESTATE}"
    processor = "x64" if platform.machine() == "x86_64" else "arm64"
    package = f"@restatedev/restate-server-linux-{processor}"
    if not (done := prefix / ".complete").exists():
        print("Fetching Restate's server with npm (once)", file=sys.stderr)
        quietly = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        install = ["npm", "install", "--prefix", prefix, *quietly, f"{package}@{_RESTATE}"]
        subprocess.run(install, check=True, stdout=sys.stderr)
        done.touch()
    return prefix / "node_modules" / package / "bin/restate-server"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


async def listening(process: Process, port: int) -> None:
    """Wait for the port, and refuse a process that can be reached from another machine."""
    import psutil  # Imported here, to keep it out of the workers' memory.

    while process.poll() is None:
        sockets = psutil.Process(process.pid).net_connections()
        addresses = [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]
        for address in addresses:
            if not ipaddress.ip_address(address.ip).is_loopback:
                raise PermissionError(f"{process.args[0]} listens on {address.ip}:{address.port}.")
        if any(address.port == port for address in addresses):
            return
        await asyncio.sleep(0.05)
    raise ChildProcessError(f"{process.args[0]} ended with status {process.returncode}.")
