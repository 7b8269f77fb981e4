"""Send a run's stream as server-sent events."""

import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any, Final

import anyio
from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from driftway.api.problems import problem_of
from driftway.client import DriftwayError, StreamItem

EVENT_STREAM: Final = "text/event-stream"

_KEEP_ALIVE_SECONDS = 15
"""Proxies close a response that stays silent, often after 30 or 60 s."""
_HEADERS = [
    (b"content-type", EVENT_STREAM.encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]

Pages = AsyncGenerator[Iterator[StreamItem[Any]]]


class EventStream(Response):
    """A response that lasts until the pages end, the caller disconnects or `until` returns."""

    def __init__(self, pages: Pages, until: Callable[[], Awaitable[None]]) -> None:
        self._pages = pages
        self._until = until

    @classmethod
    async def open(cls, pages: Pages, until: Callable[[], Awaitable[None]]) -> "EventStream":
        """Find the run first, so that a wrong id or cursor can still get an error's status."""
        await anext(pages)
        return cls(pages, until)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await write(b":\n\n")
                await anyio.sleep(_KEEP_ALIVE_SECONDS)

        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def end_after(work: Callable[..., Awaitable[None]], *args: object) -> None:
            await work(*args)
            group.cancel_scope.cancel()

        async with aclosing(self._pages):
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            if scope["method"] != "HEAD":
                async with anyio.create_task_group() as group:
                    for work in (keep_alive, disconnected, self._until):
                        group.start_soon(end_after, work)
                    await end_after(self._write_events, write)
        await send({"type": "http.response.body"})

    async def _write_events(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        try:
            async for page in self._pages:
                # Compact JSON has no line break, so a value cannot end its event early.
                await write(b"".join(b"id: %d\ndata: %b\n\n" % (i.cursor, encode(i)) for i in page))
        except DriftwayError as error:
            await write(b"event: problem\ndata: %b\n\n" % encode(problem_of(error)))
        else:
            await write(b"event: end\ndata: {}\n\n")


def after_seconds(seconds: float | None) -> Callable[[], Awaitable[None]]:
    return lambda: anyio.sleep(math.inf if seconds is None else seconds)
