"""What both builds serve. Every activity writes to a log outside the engine."""

import asyncio
import contextlib
import functools
import os
import secrets
import time
from pathlib import Path

import msgspec

from driftway.model.limits import BLOB_BYTES
from driftway.workflow import (
    ApplicationError,
    Blob,
    Retry,
    Saga,
    Workflow,
    activity,
    child,
    continue_as_new,
    current_activity,
    emit,
    query,
    signal,
    update,
    wait_condition,
)

FAR = "far"
TOKEN_LENGTH = 12
BY_REFERENCE = ("stash", "measure")
"""These activities have no effect to log. The run's result shows whether they worked."""
EMITTING = ("slow", "plain", "flaky", "reserve")
"""These activities emit their token, one character at a time."""


class Effect(msgspec.Struct, array_like=True, gc=False):
    key: str
    name: str
    given: str
    token: str
    """Unique to each execution, so history shows which one it recorded."""
    at: float
    worker: str


@functools.cache
def _log():
    file = Path(os.environ["EFFECTS"], f"effects-{os.getpid()}.jsonl")
    return file.open("ab", buffering=0)


def _take_effect(given):
    attempt, token = current_activity(), secrets.token_hex(TOKEN_LENGTH // 2)
    worker = os.environ["WORKER"]
    effect = Effect(attempt.idempotency_key, attempt.name, given, token, time.time(), worker)
    _log().write(msgspec.json.encode(effect) + b"\n")
    if attempt.name in EMITTING:
        for character in token:
            attempt.emit(character)
    return token


@activity
async def quick(given: str) -> str:
    return _take_effect(given)


@activity
async def slow(given: str) -> str:
    token = _take_effect(given)
    await asyncio.sleep(0.2)
    return token


@activity
def plain(given: str) -> str:
    return _take_effect(given)


@activity(retry=Retry(initial_delay=0.05))
async def flaky(given: str) -> str:
    token = _take_effect(given)
    if current_activity().attempt == 1:
        raise ConnectionError("Try again.")
    return token


@activity
async def decline(given: str) -> str:
    _take_effect(given)
    raise ApplicationError("Declined.", retryable=False)


@activity
async def reserve(given: str) -> str:
    return _take_effect(given)


@activity
async def release(given: str) -> str:
    return _take_effect(given)


@activity
async def carry(given: str) -> str:
    return _take_effect(given) + given


async def _step(kind: str, given: str) -> str:
    if kind == "timer":
        await asyncio.sleep(0.1)
        return given
    if kind == "far":
        return await quick.options(queue=FAR)(given)
    return await {"quick": quick, "slow": slow, "plain": plain, "flaky": flaky}[kind](given)


class Chain(Workflow):
    """Each step is given the token of the one before."""

    async def handle(self, steps: list[str]) -> int:
        token = ""
        for kind in steps:
            token = await _step(kind, token)
        return len(steps)


class Fan(Workflow):
    async def handle(self, steps: list[str]) -> int:
        tokens = await asyncio.gather(*(_step(kind, kind) for kind in steps))
        await quick("".join(tokens))
        return len(tokens)


class Parent(Workflow):
    async def handle(self, steps: list[str]) -> int:
        return sum(await asyncio.gather(*(child(Chain, [kind]) for kind in steps)))


class Bulk(Workflow):
    """Passes a large payload through its start, an activity's call and result, and its result."""

    async def handle(self, payload: str) -> str:
        return (await carry(payload))[TOKEN_LENGTH:]


@activity
async def stash(text: str) -> Blob[str]:
    return await Blob.put(text)


@activity
def measure(blob: Blob[str]) -> int:
    return len(blob.get_sync())


class Scroll(Workflow):
    """Each step is given a large text that grows, and the last gets it by reference."""

    async def handle(self, steps: list[str]) -> int:
        text = "." * BLOB_BYTES
        for kind in steps:
            text += await _step("quick" if kind == "timer" else kind, text)
        return (await measure(await stash(text)) - BLOB_BYTES) // TOKEN_LENGTH


class Booking(Workflow):
    async def handle(self, declined: bool) -> int:
        async with Saga() as saga:
            saga.undo(release, "")
            token = await reserve("")
            await (decline if declined else slow)(token)
        return 1


class Recipient(Workflow):
    def __init__(self) -> None:
        self.received: list[str] = []

    @signal
    def put(self, message: str) -> None:
        self.received.append(message)
        emit(message)

    @update
    def echo(self, message: str) -> list[str]:
        """The reply puts this worker's copy of the run's state in history, for the checker."""
        self.received.append(message)
        emit(message)
        return list(self.received)


class Mailbox(Recipient):
    """It continues as new, and closes, whether or not its senders have finished."""

    async def handle(self, earlier: list[str], rounds: int) -> list[str]:
        with contextlib.suppress(TimeoutError):
            await wait_condition(lambda: len(self.received) >= 2, timeout=1)
        if rounds:
            continue_as_new(earlier + self.received, rounds - 1)
        return earlier + self.received


class Ledger(Recipient):
    """It stays open, and so stays in the workers' caches, until it is told to end."""

    async def handle(self, earlier: list[str]) -> list[str]:
        await wait_condition(lambda: "end" in self.received)
        return earlier + self.received


class Gate(Workflow):
    def __init__(self) -> None:
        self.approved = False

    @signal
    def approve(self) -> None:
        self.approved = True

    @query
    def is_approved(self) -> bool:
        return self.approved
