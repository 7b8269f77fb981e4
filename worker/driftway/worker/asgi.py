"""Run a worker for as long as an ASGI application, such as FastAPI, is being served."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import anyio

from driftway.client import Client
from driftway.model.log import log
from driftway.worker.worker import Served, Worker

RESTART_SECONDS = 2

P = ParamSpec("P")
R = TypeVar("R")


def _taking_the_arguments_of(
    _: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[P, R]]:
    return lambda function: function


@_taking_the_arguments_of(Worker)
def worker_lifespan(
    *served: Served, **options: Any
) -> Callable[[object], AbstractAsyncContextManager[dict[str, Any]]]:
    """Return an ASGI lifespan that runs a worker. The arguments are those of `Worker`.

    The application starts once the worker is ready, and stops once it has drained. A worker that
    fails later is logged and started again. Requests find a client in `request.state.driftway`,
    and the worker in `request.state.driftway_worker`.

    ```python
    app = FastAPI(lifespan=worker_lifespan(orders))
    ```
    """

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[dict[str, Any]]:
        # Only now, since a server may import the app before it forks, or before settings are set.
        worker = Worker(*served, **options)
        compatibility = worker.settings.compatibility or ""
        async with Client(**worker.settings.keywords(), compatibility=compatibility) as client:
            started = asyncio.get_running_loop().create_future()
            serving = asyncio.create_task(_keep_running(worker, started))
            try:
                await asyncio.wait((serving, started), return_when=asyncio.FIRST_COMPLETED)
                if serving.done():
                    serving.result()
                yield {"driftway": client, "driftway_worker": worker}
            finally:
                serving.cancel()  # This leaves `async with worker`, which drains.
                with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
                    await serving

    return lifespan


async def _keep_running(worker: Worker, started: asyncio.Future[None]) -> None:
    task = asyncio.current_task()
    assert task is not None
    while True:
        try:
            async with worker:
                if not started.done():
                    started.set_result(None)
                await worker.wait()
            return
        except Exception as error:
            if not started.done() or task.cancelling():
                raise
            log().warning("Starting the worker again", cause=str(error), wait=RESTART_SECONDS)
        await asyncio.sleep(RESTART_SECONDS)
