"""Restate, with the settings at which it did best here. Run as a module, this is its worker."""

import asyncio
import logging
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import restate
import uvloop

from benchmarks import peer_servers
from benchmarks.engine import ORDER, Engine, Goal, count_up, process, worker
from benchmarks.peer_servers import LOOPBACK

# In a network namespace of its own, every port is free.
INGRESS, ADMIN, WORKER = 8080, 9070, 9080
CONFIG = f"""
advertised-host = "{LOOPBACK}"
bind-ip = "{LOOPBACK}"
default-num-partitions = 4
disable-telemetry = true
listen-mode = "tcp"
log-filter = "warn"
admin = {{ bind-address = "{LOOPBACK}:{ADMIN}", disable-web-ui = true }}
ingress = {{ bind-address = "{LOOPBACK}:{INGRESS}" }}
"""

IN_SEQUENCE = restate.Workflow("InSequence")
AT_ONCE = restate.Workflow("AtOnce")
WAITING = restate.Workflow("Waiting")


async def _step(order: Any) -> Any:
    return count_up(order)


@IN_SEQUENCE.main(name="run")
async def _in_sequence(context: restate.WorkflowContext, params: Any) -> Any:
    order, steps = params
    for _ in range(steps):
        order = await context.run_typed("step", _step, order=order)
    return order["n"]


@AT_ONCE.main(name="run")
async def _at_once(context: restate.WorkflowContext, params: Any) -> Any:
    order, width = params
    steps = [context.run_typed("step", _step, order=order) for _ in range(width)]
    await restate.gather(*steps)
    return sum([(await step)["n"] for step in steps])


@WAITING.main(name="run")
async def _waiting(context: restate.WorkflowContext, params: Any) -> Any:
    return (await context.promise("order").value())["n"]


@WAITING.handler(name="place")
async def _place(context: restate.WorkflowSharedContext, order: Any) -> None:
    await context.promise("order").resolve(order)


class Restate:
    def __init__(self, http: Any, pids: dict[str, int]) -> None:
        self.pids = pids
        self._http = http

    async def post(self, path: str, body: object) -> Any:
        async with self._http.post(path, json=body) as response:
            return await response.json()

    async def in_sequence(self, steps: int) -> int:
        return await self.post(f"/InSequence/{uuid.uuid4()}/run", [ORDER, steps])

    async def at_once(self, width: int) -> int:
        return await self.post(f"/AtOnce/{uuid.uuid4()}/run", [ORDER, width])

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        run = f"/Waiting/{uuid.uuid4()}"
        await self.post(f"{run}/run/send", [])

        async def wake() -> int:
            await self.post(f"{run}/place/send", count_up(ORDER))
            async with self._http.get(f"/restate/workflow{run}/attach") as response:
                return await response.json()

        return wake


@asynccontextmanager
async def running(database_url: str, redis_url: str, goal: Goal) -> AsyncIterator[Engine]:
    # Imported here, to keep them out of the worker's memory.
    import aiohttp
    import psutil

    if any(found.isup for name, found in psutil.net_if_stats().items() if name != "lo"):
        raise PermissionError("Restate checks for releases, so it must run with no network.")

    async def once_ready(call: Callable[[], Awaitable[object]]) -> None:
        """Retry a call. Restate's ports open before it serves or knows of a deployment."""
        while True:
            try:
                await call()
            except aiohttp.ClientResponseError:
                await asyncio.sleep(0.1)
            else:
                return

    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "restate.toml")
        config.write_text(CONFIG)
        command = [
            peer_servers.restate(),
            "--no-logo",
            "--config-file",
            config,
            "--base-dir",
            folder,
        ]
        with process(*command) as server, worker(__name__) as service:
            for owner, port in (server, ADMIN), (server, INGRESS), (service, WORKER):
                await peer_servers.listening(owner, port)
            async with aiohttp.ClientSession(
                f"http://{LOOPBACK}:{INGRESS}",
                connector=aiohttp.TCPConnector(limit=0),
                raise_for_status=True,
            ) as http:
                engine = Restate(http, {"worker": service.pid, "server": server.pid})
                deployments = f"http://{LOOPBACK}:{ADMIN}/deployments"
                deployment = {"uri": f"http://{LOOPBACK}:{WORKER}"}
                await once_ready(lambda: engine.post(deployments, deployment))
                await once_ready(lambda: engine.in_sequence(1))
                yield engine


if __name__ == "__main__":
    logging.disable(logging.INFO)  # Or it would log every request.
    app = restate.app([IN_SEQUENCE, AT_ONCE, WAITING])
    uvloop.run(restate.serve(app, host=LOOPBACK, port=WORKER))
