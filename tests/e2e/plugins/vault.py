"""Workflows that put their argument in every place that can hold a user's data."""

import asyncio

from driftway.workflow import (
    ActivityError,
    ApplicationError,
    ChildError,
    Retry,
    Workflow,
    activity,
    child,
    continue_as_new,
    current_activity,
    query,
    side_effect,
    signal,
    update,
    wait_condition,
)


@activity
async def echo(text: str, *, also: str = "") -> str:
    return text


@activity
def header(name: str) -> str | None:
    return current_activity().headers.get(name)


@activity(retry=Retry(max_attempts=2, initial_delay=0.01))
async def stumble(text: str) -> str:
    attempt = current_activity()
    if attempt.attempt == 1:
        attempt.heartbeat(text)
        raise OSError(text)
    raise ApplicationError(text, details=attempt.progress()) from KeyError(text)


@activity
async def linger(text: str) -> None:
    current_activity().heartbeat(text)
    await asyncio.Event().wait()


TOKENS = []


@activity
async def ask_outside() -> str:
    TOKENS.append(current_activity().token())
    current_activity().complete_later()


class Echo(Workflow):
    async def handle(self, text: str, again: bool = False) -> str:
        text = await echo(text, also=text)
        if again:
            continue_as_new(text)
        return text


class Fails(Workflow):
    async def handle(self, text: str) -> None:
        raise ApplicationError(text, details=[text])


class Buggy(Workflow):
    async def handle(self, text: str) -> None:
        raise RuntimeError(text)


class Lingers(Workflow):
    async def handle(self, text: str) -> None:
        await linger(text)


class Parent(Workflow):
    async def handle(self, text: str) -> str:
        try:
            await child(Lingers, text, id="lingering-child")
        except ChildError as error:
            return str(error.cause)
        return ""


class Remote(Workflow):
    async def handle(self, text: str) -> str:
        retry = Retry(max_attempts=2, initial_delay=60)
        try:
            return await stumble.options(queue="remote", retry=retry)(text)
        except ActivityError as error:
            return f"{error.cause.details} on attempt {error.attempts}"


class Asks(Workflow):
    async def handle(self) -> str:
        return await ask_outside()


class Tour(Workflow):
    async def handle(self, text: str) -> list[str]:
        seen = [side_effect(lambda: text), await child(Echo, text, True)]
        try:
            await stumble(text)
        except ActivityError as error:
            seen.append(error.cause.details)
        try:
            await child(Fails, text)
        except ChildError as error:
            seen.append(error.cause.details[0])
        return seen


class Box(Workflow):
    def __init__(self):
        self.items = []

    @signal
    def put(self, item: str) -> None:
        self.items.append(item)

    @update
    def swap(self, item: str, fail: bool = False) -> str:
        if fail:
            raise ApplicationError(item)
        return item

    @query
    def peek(self, item: str, fail: bool = False) -> list[str]:
        if fail:
            raise KeyError(item)
        return [*self.items, item]

    async def handle(self, first: str) -> list[str]:
        self.items.insert(0, await echo(first))
        await wait_condition(lambda: "end" in self.items)
        return self.items


class Branch(Workflow):
    async def handle(self, again: bool) -> list[str | None]:
        found = await header("tenant")
        if again:
            continue_as_new(False)
        return [found]


class Tree(Workflow):
    def __init__(self):
        self.going = False

    @signal
    def go(self) -> None:
        self.going = True

    async def handle(self) -> list[str | None]:
        found = [await header("tenant"), await header.options(queue="remote")("tenant")]
        await wait_condition(lambda: self.going)
        return [*found, *await child(Branch, True)]
