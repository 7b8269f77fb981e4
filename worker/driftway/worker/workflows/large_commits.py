"""Committing large turns in the background, so that small turns do not wait behind them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from driftway.worker.pacing import Capacity

T = TypeVar("T")

_SENDERS = 2
"""Two, so that one very large commit does not hold up the merely large ones."""


class LargeCommits(Generic[T]):
    """Owns the batches of large turns that wait to be sent. `WorkflowProcessor` adds them."""

    def __init__(self, send: Callable[[list[T]], Awaitable[None]], max_waiting_bytes: int) -> None:
        self._send = send
        self._waiting: asyncio.Queue[tuple[list[T], int]] = asyncio.Queue()
        self._room = Capacity(max_waiting_bytes)

    def add(self, batch: list[T], size: int) -> None:
        self._room.take(size)
        self._waiting.put_nowait((batch, size))

    async def wait_for_room(self) -> None:
        """Wait while too many bytes are waiting for a sender. This bounds their memory."""
        await self._room.wait()

    async def run(self) -> None:
        """Send batches until cancelled."""
        async with anyio.create_task_group() as group:
            for _ in range(_SENDERS):
                group.start_soon(self._send_each)

    async def _send_each(self) -> None:
        while True:
            batch, size = await self._waiting.get()
            self._room.give_back(size)
            await self._send(batch)
            del batch  # Otherwise it stays in memory until the next large turn.
