"""Temporal's dev server and SDK, with the settings at which they did best here.

Run as a module, this is its worker.
"""

import asyncio
import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from datetime import timedelta
from typing import Any

import uvloop
from temporalio import activity, workflow
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError
from temporalio.worker import (
    PollerBehaviorSimpleMaximum,
    Replayer,
    UnsandboxedWorkflowRunner,
    Worker,
)

from benchmarks import peer_servers
from benchmarks.engine import ORDER, Engine, Goal, Order, count_up, process, worker

QUEUE = "bench"
ELSEWHERE = "elsewhere"
LOCAL = "local"
_RATE_LIMITS = (
    "frontend.namespaceRPS",
    "frontend.persistenceMaxQPS",
    "frontend.rps",
    "history.persistenceMaxQPS",
    "history.rps",
    "history.transferProcessorMaxPollHostRPS",
    "history.transferProcessorMaxPollRPS",
    "matching.persistenceMaxQPS",
    "matching.rps",
)
SERVER_SETTINGS = dict.fromkeys(_RATE_LIMITS, "100000") | {
    "frontend.enableServerVersionCheck": "false",
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    "system.enableActivityEagerExecution": "true",
}


@activity.defn
async def step(order: Order) -> Order:
    return count_up(order)


def _step(order: Order, target: str) -> Awaitable[Order]:
    """`target` is a task queue, or LOCAL for a local activity."""
    limit = timedelta(minutes=1)
    if target == LOCAL:
        return workflow.execute_local_activity(step, order, start_to_close_timeout=limit)
    return workflow.execute_activity(step, order, task_queue=target, start_to_close_timeout=limit)


@workflow.defn
class InSequence:
    @workflow.run
    async def run(self, order: Order, steps: int, target: str) -> int:
        for _ in range(steps):
            order = await _step(order, target)
        return order["n"]


@workflow.defn
class AtOnce:
    @workflow.run
    async def run(self, order: Order, width: int, target: str) -> int:
        results = await asyncio.gather(*(_step(order, target) for _ in range(width)))
        return sum(result["n"] for result in results)


@workflow.defn
class Waiting:
    def __init__(self) -> None:
        self.order: Order = {}

    @workflow.signal
    def place(self, order: Order) -> None:
        self.order = order

    @workflow.run
    async def run(self) -> int:
        await workflow.wait_condition(lambda: bool(self.order))
        return self.order["n"]


class Temporal:
    def __init__(self, client: Client, target: str, pids: dict[str, int]) -> None:
        self.pids = pids
        self._client = client
        self._target = target

    async def _start(self, flow: Any, *args: object) -> WorkflowHandle[Any, int]:
        id = str(uuid.uuid4())
        return await self._client.start_workflow(flow.run, args=args, id=id, task_queue=QUEUE)

    async def in_sequence(self, steps: int) -> int:
        return await (await self._start(InSequence, ORDER, steps, self._target)).result()

    async def at_once(self, width: int) -> int:
        return await (await self._start(AtOnce, ORDER, width, self._target)).result()

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        handle = await self._start(Waiting)

        async def wake() -> int:
            await handle.signal(Waiting.place, count_up(ORDER))
            return await handle.result()

        return wake

    async def recorded(self, steps: int) -> Callable[[], Awaitable[int]]:
        handle = await self._start(InSequence, ORDER, steps, self._target)
        count = await handle.result()
        history = await handle.fetch_history()
        replayer = Replayer(workflows=[InSequence], workflow_runner=UnsandboxedWorkflowRunner())

        async def again() -> int:
            await replayer.replay_workflow(history, raise_on_replay_failure=True)
            return count

        return again


async def _connect(address: str) -> Client:
    """Connect, retrying because the port opens shortly before the namespace exists."""
    while True:
        try:
            client = await Client.connect(address)
            asking = DescribeNamespaceRequest(namespace=client.namespace)
            await client.workflow_service.describe_namespace(asking)
        except (RuntimeError, RPCError):
            await asyncio.sleep(0.1)
        else:
            return client


@asynccontextmanager
async def running(
    database_url: str, redis_url: str, goal: Goal, local: bool = False
) -> AsyncIterator[Engine]:
    port = peer_servers.free_port()
    address = f"{peer_servers.LOOPBACK}:{port}"
    command = [peer_servers.temporal(), "server", "start-dev", "--headless", "--log-level=never"]
    command += [f"--ip={peer_servers.LOOPBACK}", f"--port={port}"]
    command += [f"--dynamic-config-value={name}={it}" for name, it in SERVER_SETTINGS.items()]
    with ExitStack() as stack:
        server = stack.enter_context(
            process(*command, TEMPORAL_VERSION_CHECK_DISABLED="1", GOGC="400")
        )
        await peer_servers.listening(server, port)
        client = await _connect(address)
        await peer_servers.listening(server, port)  # By now it has opened all its ports.
        first = stack.enter_context(worker(__name__, address, QUEUE))
        target = LOCAL if local else QUEUE
        if goal == "routing":
            target = ELSEWHERE
            stack.enter_context(worker(__name__, address, ELSEWHERE))
        yield Temporal(client, target, {"worker": first.pid, "server": server.pid})


async def _serve(address: str, queue: str) -> None:
    pollers = PollerBehaviorSimpleMaximum(16)
    await Worker(
        await Client.connect(address),
        task_queue=queue,
        activities=[step],
        workflows=[InSequence, AtOnce, Waiting] if queue == QUEUE else [],
        workflow_runner=UnsandboxedWorkflowRunner(),
        activity_task_poller_behavior=pollers,
        workflow_task_poller_behavior=pollers,
        max_concurrent_activities=1000,
        max_concurrent_local_activities=1000,
        max_concurrent_workflow_tasks=200,
    ).run()


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
