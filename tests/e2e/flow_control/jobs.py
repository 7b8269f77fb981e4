"""Activities that log when their code runs, to a file that every process appends to."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from driftway.workflow import Retry, Workflow, activity, current_activity


def note(log, *words):
    with Path(log).open("a") as file:
        file.write(" ".join(map(str, (time.monotonic(), os.getpid(), *words))) + "\n")


def entries(log):
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [(float(at), int(pid), *rest) for at, pid, *rest in map(str.split, lines)]


@contextlib.contextmanager
def logged(log, tenant):
    note(log, "begin", tenant)
    try:
        yield
    finally:
        note(log, "end", tenant)


@activity
async def work(log: str, tenant: str, seconds: float) -> None:
    with logged(log, tenant):
        await asyncio.sleep(seconds)


@activity
def deaf(log: str, tenant: str) -> None:
    """Ignores cancellation, and runs until a file appears."""
    with logged(log, tenant):
        give_up = time.monotonic() + 30
        while not Path(f"{log}.go").exists() and time.monotonic() < give_up:
            time.sleep(0.005)


class Batch(Workflow):
    async def handle(self, log: str, tenants: list[str], seconds: float) -> None:
        keyed = [work.options(limit_key=None if t == "-" else t)(log, t, seconds) for t in tenants]
        await asyncio.gather(*keyed)


class Deaf(Workflow):
    async def handle(self, log: str, tenant: str, timeout: float | None) -> None:
        retry, key = Retry(initial_delay=0), None if tenant == "-" else tenant
        await deaf.options(limit_key=key, timeout=timeout, retry=retry)(log, tenant)


@activity
async def ask(log: str, mode: str) -> int:
    this = current_activity()
    note(log, this.token(), this.attempt, this.progress(), this.idempotency_key)
    if mode == "stay":
        await asyncio.sleep(30)
    if mode == "race":
        while not Path(f"{log}.go").exists():
            await asyncio.sleep(0.005)
        return -1
    return this.complete_later()


class Ask(Workflow):
    async def handle(self, log: str, mode: str = "later", options: dict | None = None) -> int:
        retry = Retry(max_attempts=2, initial_delay=1)
        result = await ask.options(retry=retry, **options or {})(log, mode)
        if mode == "race":
            await asyncio.sleep(0.001)  # A turn that closed the run would read the inbox first.
        return result
