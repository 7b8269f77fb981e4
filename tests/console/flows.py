"""The workflows that the console's tests look at."""

import asyncio

from driftway.workflow import (
    ApplicationError,
    Retry,
    Workflow,
    activity,
    child,
    continue_as_new,
    current_activity,
    emit,
    get_version,
    query,
    signal,
    wait_condition,
)


@activity
async def echo(value: object) -> object:
    return value


@activity(retry=Retry(max_attempts=1))
async def refuse(text: str) -> None:
    raise ApplicationError(text, details={"text": text}, type=text)


class Approval(Workflow):
    def __init__(self) -> None:
        self.notes: list[object] = []
        self.decision: object = None

    @signal
    def note(self, note: object) -> None:
        self.notes.append(note)

    @signal
    def decide(self, decision: object) -> None:
        self.decision = decision

    @query
    def noted(self) -> list[object]:
        return self.notes

    async def handle(self, subject: object) -> object:
        if get_version("fraud-check", -1, 2) == 2:
            await echo(subject)
        async with asyncio.timeout(7 * 86400):
            await wait_condition(lambda: self.decision is not None)
        return self.decision


class Failing(Workflow):
    async def handle(self, text: str) -> None:
        await refuse(text)


class Retrying(Workflow):
    async def handle(self, text: str) -> None:
        await refuse.options(retry=Retry(initial_delay=3600))(text)


class Buggy(Workflow):
    async def handle(self, text: str) -> None:
        raise KeyError(text)


class Family(Workflow):
    async def handle(self, again: bool) -> str:
        if again:
            await child(Steps, 1, 0)
            continue_as_new(False)
        return "last"


class Steps(Workflow):
    async def handle(self, in_turn: int, at_once: int) -> None:
        for number in range(in_turn):
            await echo(number)
        await asyncio.gather(*map(echo, range(at_once)))


@activity(retry=Retry(initial_delay=0.01))
async def dictate(text: str) -> None:
    attempt = current_activity()
    for word in text.split():
        attempt.emit(f"{word} ")
        if attempt.attempt == 1:
            raise ConnectionError


class Dictation(Workflow):
    text = ""

    @signal
    def say(self, text: str) -> None:
        self.text = text

    async def handle(self, earlier: int) -> None:
        for n in range(earlier):
            emit({"n": n})
        await wait_condition(lambda: self.text)
        await dictate(self.text)
        emit("Done")
