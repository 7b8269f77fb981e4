"""Open and close what a worker's activities share: the app's resources, and clients."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import anyio

from driftway.client import Client, SyncClient
from driftway.definition import App
from driftway.model.config.settings import Settings
from driftway.model.errors import UsageError
from driftway.workflow.attempt import NO_DEPS


class WorkerResources:
    """Owns the clients that activities use, and holds what the app's lifespan yielded.

    `open_resources` creates it, and every `Attempt` of the worker refers to it. The clients
    connect on first use.
    """

    def __init__(self, deps: Any, settings: Settings, draining: asyncio.Event) -> None:
        self.deps = deps
        self.draining = draining
        self._loop = asyncio.get_running_loop()
        keywords = settings.keywords() | {"compatibility": settings.compatibility or ""}
        self._client = Client(**keywords)
        self._sync_client = SyncClient(**keywords)
        self._sync_client_used = False

    def client(self) -> Client:
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError(
                "current_activity().client belongs to the worker's event loop, and this code runs "
                "on another. Use current_activity().sync_client, or make the activity async."
            )
        return self._client

    def sync_client(self) -> SyncClient:
        self._sync_client_used = True
        return self._sync_client

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._client.close()
            if self._sync_client_used:  # Closing it would otherwise start its thread.
                await anyio.to_thread.run_sync(self._sync_client.close)


@contextlib.asynccontextmanager
async def open_resources(
    app: App, settings: Settings, draining: asyncio.Event
) -> AsyncIterator[WorkerResources]:
    """Run the app's lifespan around the block, unless the app has no activities to use it."""
    async with contextlib.AsyncExitStack() as stack:
        deps = NO_DEPS
        if app.lifespan is not None and app.activities:
            deps = await stack.enter_async_context(app.lifespan.open())
        for activity in app.activities.values():
            activity.check_instance(deps)
        resources = WorkerResources(deps, settings, draining)
        stack.push_async_callback(resources.close)
        yield resources
