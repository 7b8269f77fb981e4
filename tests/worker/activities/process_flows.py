"""An app for the tests of `executor="process"`."""

import asyncio
import ctypes
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from driftway.workflow import ApplicationError, Retry, activity, current_activity, lifespan

ONCE = Retry(max_attempts=1)


class Meter:
    def __init__(self):
        self.pid = os.getpid()

    @activity(executor="process")
    async def opened_in(self) -> tuple[int, int]:
        await asyncio.sleep(0)
        return self.pid, os.getpid()


@lifespan
async def resources():
    yield Meter()


@activity(executor="process")
def report(word: str, *, times: int = 1) -> tuple[str, int, str | None]:
    logging.getLogger("shop").warning("Saw %s", word, extra={"times": times})
    return word * times, current_activity().deps.pid, current_activity().workflow_id


@activity(executor="process", retry=Retry(max_attempts=2, initial_delay=0.01))
def crash_then_resume() -> int:
    attempt = current_activity()
    if attempt.attempt == 1:
        attempt.heartbeat(41)
        os._exit(7)
    return attempt.progress(int) + 1


@activity(executor="process", retry=Retry(max_attempts=2, initial_delay=3600))
def throttled() -> int:
    if current_activity().attempt == 1:
        raise ApplicationError("Too many requests", retry_after=0)
    return current_activity().attempt


@activity(executor="process", retry=ONCE)
def segfault() -> None:
    ctypes.string_at(0)


@activity(executor="process", retry=Retry(non_retryable=[LookupError]))
def look_up(declined: bool) -> None:
    if declined:
        raise ApplicationError("Declined", retryable=False, details={"code": 51})
    raise KeyError("sku")


@activity(executor="process", retry=ONCE)
def spin(file: str) -> None:
    """Start a daemon, note both process ids, and then hold the GIL for ever."""
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    daemon = subprocess.Popen(sleeper, start_new_session=True)
    Path(f"{file}.new").write_text(f"{os.getpid()} {daemon.pid}")
    Path(f"{file}.new").rename(file)
    ctypes.PyDLL(None).sleep(600)


@activity(executor="process")
async def current_span() -> int:
    from opentelemetry import trace

    return trace.get_current_span().get_span_context().span_id


@activity(executor="process", retry=ONCE, heartbeat_timeout=0.2)
def falls_silent() -> None:
    current_activity().heartbeat()
    time.sleep(600)


@activity(executor="process")
def hand_off(value: int) -> int:
    attempt = current_activity()
    attempt.sync_client.complete_activity(attempt.token(), value)
    attempt.complete_later()


@activity(executor="process")
def until_drain(file: str) -> str:
    Path(file).touch()
    while not current_activity().draining:
        current_activity().heartbeat()
        time.sleep(0.01)
    return "drained"
