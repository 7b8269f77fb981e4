"""Time limits on the client's waiting calls."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from driftway.model.names import Duration, check_duration

T = TypeVar("T")


async def with_timeout(
    timeout: Duration | None, work: Callable[[], Awaitable[T]], on_timeout: Exception
) -> T:
    """Await `work()`, and raise `on_timeout` if it takes too long. None sets no limit."""
    if timeout is None:
        return await work()
    try:
        async with asyncio.timeout(check_duration(timeout, "timeout")) as limit:
            return await work()
    except TimeoutError:
        if limit.expired():
            raise on_timeout from None
        raise
