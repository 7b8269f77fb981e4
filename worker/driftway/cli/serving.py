"""Giving this process over to a worker: loading its app, and stopping on a signal."""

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
from typing import TYPE_CHECKING, Protocol

import uvloop

from driftway.cli import output, seeding
from driftway.cli.log_sources import SOURCES
from driftway.model.errors import DefinitionError, UsageError
from driftway.model.log import log

if TYPE_CHECKING:
    from driftway.definition import App

# A wrapper such as `uv run` passes on a signal that its process group has already had.
_ECHO_SECONDS = 0.1
_LINGER_SECONDS = 3


class Service(Protocol):
    async def run(self) -> None: ...
    def stop(self) -> None: ...


def load(spec: str, need: seeding.Need = "required") -> "App":
    """The user's app, under the namespace's hash seed. For that, the process may start again.

    If importing the app raises, the user's traceback is shown.
    """
    with seeding.loading_app(need):
        from driftway.definition import AppImportError, HazardsError, load_app

        SOURCES.expect(spec)
        try:
            app = load_app(spec)
        except AppImportError as error:
            output.note(*output.block(error.user_traceback, ""))
            raise UsageError(str(error)) from None
        except HazardsError as error:
            output.note(*error.lines)
            raise DefinitionError(error.summary) from None
    SOURCES.learn(app)
    return app


def exit_on_sigterm() -> None:
    """Until there is work to drain. With no handler, a container's first process ignores it."""
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(0))


def on_stop_signal(stop: Callable[[], None]) -> None:
    """Call `stop` in the running loop on SIGTERM or SIGINT. A second one ends the process."""
    loop = asyncio.get_running_loop()
    first: float | None = None

    def begin(name: str) -> None:
        log().info("Stopping; a second signal exits at once", signal=name)
        stop()

    # Not the loop's own handlers: the second signal must work while an activity blocks the loop.
    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            if not loop.is_closed():
                loop.call_soon_threadsafe(begin, signal.Signals(number).name, context=Context())
        elif time.monotonic() - first > _ECHO_SECONDS:
            os._exit(128 + number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)


def _leave_threads_behind() -> None:
    """Python would wait at exit for an abandoned activity's `asyncio.to_thread`, however long."""

    def leave() -> None:
        try:
            sys.stdout.flush()
        finally:
            os._exit(0)

    timer = threading.Timer(_LINGER_SECONDS, leave)
    timer.daemon = True
    timer.start()


def serve(service: Service, *greeting: str) -> None:
    """Run a worker, or the like, until a signal has stopped it and it has drained."""

    async def run() -> None:
        on_stop_signal(service.stop)
        output.say_all(greeting)  # Only now is Ctrl-C a clean stop.
        await service.run()
        _leave_threads_behind()

    gc.freeze()  # What has been loaded stays, so no collection need look at it again.
    uvloop.run(run())
