"""Run a command's async work with a client."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop

from driftway.client import Client

T = TypeVar("T")


def with_client(work: Callable[[Client], Awaitable[T]]) -> T:
    """Run `work` with a client that is set up from the environment, and close it."""

    async def run() -> T:
        async with Client() as client:
            return await work(client)

    # Silence outage warnings: an outage either ends, or becomes the command's one-line error.
    logging.getLogger("driftway").addHandler(logging.NullHandler())
    return uvloop.run(run())
