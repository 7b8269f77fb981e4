"""Run a long-lived service, such as a worker, until a signal stops it."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from types import FrameType
from typing import Protocol

import uvloop

from driftway.model.log import log
from driftway.process import terminal

# A wrapper such as `uv run` forwards a signal that its process group has already received. A repeat
# within this time does not count as a second signal.
_DUPLICATE_SIGNAL_SECONDS = 0.1
_LINGER_SECONDS = 3


class Service(Protocol):
    """Something that runs until it is told to stop."""

    async def run(self) -> None: ...
    def stop(self) -> None: ...


def exit_on_sigterm() -> None:
    """Exit at once on SIGTERM, for use until there is work to drain.

    Without a handler, a container's first process would ignore the signal.
    """
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(0))


def on_stop_signal(stop: Callable[[], None]) -> None:
    """Call `stop` in the running loop on SIGTERM or SIGINT. A second one ends the process."""
    loop = asyncio.get_running_loop()
    first: float | None = None

    def begin_stop(name: str) -> None:
        log().info("Stopping; a second signal exits at once", signal=name)
        stop()

    # Not `loop.add_signal_handler`: the second signal must work while an activity blocks the loop.
    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            if not loop.is_closed():
                loop.call_soon_threadsafe(
                    begin_stop, signal.Signals(number).name, context=Context()
                )
        elif time.monotonic() - first > _DUPLICATE_SIGNAL_SECONDS:
            os._exit(128 + number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)


def _schedule_forced_exit() -> None:
    """Exit after a short delay even if threads still run.

    Python would otherwise wait forever for an abandoned activity's `asyncio.to_thread`.
    """

    def exit_now() -> None:
        try:
            sys.stdout.flush()
        finally:
            os._exit(0)

    timer = threading.Timer(_LINGER_SECONDS, exit_now)
    timer.daemon = True
    timer.start()


def serve(service: Service, *greeting: str) -> None:
    """Print `greeting`, and run the service until a signal has stopped it and it has drained."""

    async def run() -> None:
        on_stop_signal(service.stop)
        terminal.write_lines(sys.stdout, greeting)  # Printed once Ctrl-C stops it cleanly.
        await service.run()
        _schedule_forced_exit()

    gc.freeze()  # Loaded modules live until exit, so the collector need not scan them again.
    uvloop.run(run())
