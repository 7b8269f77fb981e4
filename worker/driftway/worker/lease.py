"""Renewing a worker's lease from a thread, so that a blocked event loop does not lose it."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable

import anyio

from driftway.model.config.settings import Settings
from driftway.model.log import log
from driftway.store.database import Database
from driftway.store.writes import workers

_RENEWALS_PER_LEASE = 4
LONGEST_STALL = 10
"""Renewal stops when the event loop has been blocked for this many lease periods.

The worker is then assumed to be stuck, and other workers take over its work.
"""


async def hold(
    settings: Settings, beside: Database, worker: str, on_lost: Callable[[], None]
) -> None:
    """Renew the lease until cancelled. Call `on_lost` if Postgres says that it has ended."""
    ttl = settings.heartbeat_ttl
    period = ttl / _RENEWALS_PER_LEASE
    loop, own_loop = asyncio.get_running_loop(), asyncio.new_event_loop()
    seen_alive = time.monotonic()

    async def renew() -> None:
        # The timeout replaces a stalled connection while there is still time to renew.
        database = Database(
            settings,
            retry_seconds=math.inf,
            connections=1,
            timeout=max(period, 2),
            sibling=beside,
            primary_only=True,
        )
        try:
            while True:
                if time.monotonic() - seen_alive < LONGEST_STALL * ttl:
                    try:
                        if not await workers.renew(database, worker, ttl):
                            loop.call_soon_threadsafe(on_lost)
                            return
                    except Exception as error:
                        log().warning("The lease was not renewed", cause=str(error))
                await anyio.sleep(period)
        finally:
            await database.close()

    renewing = own_loop.create_task(renew())

    def run() -> None:
        # The runner lets the pool's cancelled tasks finish before it closes the loop.
        with (
            asyncio.Runner(loop_factory=lambda: own_loop),
            contextlib.suppress(asyncio.CancelledError),
        ):
            own_loop.run_until_complete(renewing)

    threading.Thread(target=run, name="driftway-lease", daemon=True).start()
    try:
        while True:
            seen_alive = time.monotonic()
            await anyio.sleep(period)
    finally:
        with contextlib.suppress(RuntimeError):  # The thread's loop has already closed.
            own_loop.call_soon_threadsafe(renewing.cancel)
