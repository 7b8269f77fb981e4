"""Using the client from a command."""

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

    # An outage either passes or ends as the command's one line of error.
    logging.getLogger("driftway").addHandler(logging.NullHandler())
    return uvloop.run(run())
