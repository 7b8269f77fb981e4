"""Workflows that move large values."""

import random
import zlib
from base64 import b64encode

from driftway.workflow import (
    Workflow,
    activity,
    child,
    continue_as_new,
    current_activity,
    info,
    query,
    signal,
    signal_run,
    update,
    wait_condition,
)

TOKENS = []


def noise(size, seed=0):
    """Text that compresses badly, and is the same for the same seed."""
    return b64encode(random.Random(seed).randbytes(size)).decode()[:size]


@activity
async def reverse(text: str) -> str:
    return text[::-1]


@activity(queue="far")
async def reverse_far(*, text: str) -> str:
    return text[::-1]


class Mirror(Workflow):
    async def handle(self, text: str) -> str:
        return await reverse(text)


class Relay(Workflow):
    """Passes a text through every kind of step, and ends with it reversed."""

    async def handle(self, text: str, again: bool) -> str:
        if again:
            continue_as_new(await reverse_far(text=text), False)
        return await reverse(await child(Mirror, text))


class Again(Workflow):
    async def handle(self, text: str, rounds: int) -> None:
        if rounds:
            continue_as_new(text, rounds - 1)


class Folder(Workflow):
    def __init__(self) -> None:
        self.texts: list[str] = []
        self.then = ""

    async def handle(self) -> list[int]:
        await wait_condition(lambda: bool(self.then))
        if self.then == "continue":
            continue_as_new()
        return self.sums()

    @signal
    def put(self, text: str) -> None:
        self.texts.append(text)

    @update
    def swap(self, text: str) -> str:
        self.texts[-1], text = text, self.texts[-1]
        return text

    @signal
    def finish(self, then: str) -> None:
        self.then = then

    @query
    def sums(self) -> list[int]:
        return [zlib.crc32(text.encode()) for text in self.texts]


@activity
async def answer(turn: int, transcript: list[str], size: int) -> str:
    assert len(transcript) == turn
    return noise(size, turn)


class Chat(Workflow):
    def __init__(self) -> None:
        self.transcript: list[str] = []

    async def handle(self, calls: int, size: int) -> int:
        for turn in range(calls):
            self.transcript.append(await answer(turn, self.transcript, size))
        return self.length()

    @query
    def length(self) -> int:
        return sum(map(len, self.transcript))


@activity
async def filler(size: int) -> str:
    return "x" * size


class UntilLong(Workflow):
    def __init__(self) -> None:
        self.calls = 0

    async def handle(self, text: str, size: int) -> int:
        while not info().history_is_long:
            await filler(size)
            self.calls += 1
        return self.calls

    @query
    def count(self) -> int:
        return self.calls


@activity(queue="far")
async def outsource() -> str:
    TOKENS.append(current_activity().token())
    current_activity().complete_later()


class Courier(Workflow):
    async def handle(self, folder: str) -> None:
        await signal_run(folder, Folder.put, await outsource())
