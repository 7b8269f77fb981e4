"""Messages and progress that some builds know and others do not."""

import asyncio
from dataclasses import dataclass

import pytest

from driftway.client import RunFailedError, SignalRefusedError, UpdateRefusedError
from driftway.testing import WorkflowEnvironment
from driftway.workflow import (
    Retry,
    Workflow,
    activity,
    current_activity,
    query,
    signal,
    wait_condition,
)
from tests.space import until

OLD = """
from dataclasses import dataclass
from driftway.workflow import Workflow, signal, update, wait_condition

@dataclass
class Item:
    name: str

class Parcel(Workflow):
    def __init__(self):
        self.log = []

    @signal
    def note(self, text: str):
        self.log.append(text)

    @signal
    def pack(self, item: Item):
        self.log.append(getattr(item, "gift", None))

    async def handle(self):
        await wait_condition(lambda: "ship" in self.log)
        return self.log
"""
NEW = (
    OLD.replace("name: str", "name: str\n    gift: bool = False")
    + """
    @signal
    def redirect(self, to: str):
        self.log.append(to)

    @update
    def size(self) -> int:
        return len(self.log)
"""
)


class Old(Workflow, name="Parcel"):
    def __init__(self):
        self.log = []

    @signal
    def note(self, text: str):
        self.log.append(text)

    @query
    def notes(self) -> list[str]:
        return self.log

    async def handle(self):
        await wait_condition(lambda: "ship" in self.log)
        return self.log


class New(Old, name="Parcel"):
    @signal
    def redirect(self, to: str):
        self.log.append(to)


@pytest.fixture
async def env(shared_servers):
    async with WorkflowEnvironment(Old, servers=shared_servers) as env:
        yield env


async def test_in_a_rolling_restart_the_build_that_knows_the_most_takes_the_turn(space, client):
    runs = [await client.start("Parcel") for _ in range(12)]
    for run in runs:
        await run.signal("stray")  # No worker has loaded the type, so nothing can refuse this.
    await space.spawn(space.write("new", NEW))
    await space.spawn(space.write("old", OLD))
    late = [await client.start("Parcel") for _ in range(12)]

    async def send(run):
        await run.signal("redirect", "home")
        await run.signal("pack", {"name": "lamp", "gift": True})
        assert await run.update("size") == 2
        await run.signal("note", "ship")
        return await run.result()

    assert await asyncio.gather(*map(send, runs + late)) == [["home", True, "ship"]] * 24


async def test_a_run_waits_in_order_for_a_build_that_has_the_handler(env):
    run, cancelled = [await env.client.start(Old) for _ in range(2)]
    for each in (run, cancelled):
        await each.signal(New.redirect, "home")
    await run.signal(Old.note, "ship")
    await env.sleep(60)
    found = await run.describe()
    assert "no signal named 'redirect'" in found.block.message
    assert [message.name for message in found.unread_messages] == ["redirect", "note"]
    await cancelled.cancel()
    with pytest.raises(RunFailedError, match="cancelled"):
        await cancelled.result()
    await env.deploy(New)
    assert await run.result() == ["home", "ship"]


async def test_after_the_wait_a_signal_is_set_aside_until_its_build_arrives(env):
    run, closed = runs = [await env.client.start(Old) for _ in range(2)]
    await env.sleep(0)  # The resets below count on the start having a turn of its own.
    for each in runs:
        await each.signal(New.redirect, "home")
    await env.sleep(0)
    await env.sleep(601)

    async def set_aside(run, limit=None):
        found = await run.describe(limit=limit)
        return [message.args for message in found.rejected_messages if message.set_aside]

    for each in runs:
        await until(lambda: set_aside(each))  # noqa: B023
    await run.signal(New.redirect, "office")
    await run.signal(Old.note, "later")
    await closed.signal(Old.note, "ship")
    assert await run.query(Old.notes) == ["later"]
    assert await closed.result() == ["ship"]
    assert await set_aside(run, 5) == [["home"], ["office"]]

    await env.deploy(New)
    await env.sleep(0)
    assert await run.query(Old.notes) == ["later", "home", "office"]
    assert await set_aside(run) == await set_aside(run, 5) == []
    for turn in (2, 1):
        await run.reset(turn)
        await env.sleep(0)
        assert await run.query(Old.notes) == ["home", "office", "later"]
    await closed.reset(1)
    assert await closed.result() == ["home", "ship"]


async def test_what_no_known_build_accepts_is_refused_to_its_sender(env):
    client = env.client
    run = await client.start(Old)
    with pytest.raises(SignalRefusedError, match="Did you mean 'note'"):
        await run.signal("Note", "a")
    with pytest.raises(SignalRefusedError, match=r"note\(text\): the argument text is not str"):
        await run.signal("note", 1)
    with pytest.raises(UpdateRefusedError, match="no update named 'note'"):
        await run.update("note", "a")
    with pytest.raises(SignalRefusedError, match="text is missing"):
        await (await client.select(type="Parcel")).signal("note")
    with pytest.raises(SignalRefusedError, match="deploy it first"):
        await client.signal_with_start("Parcel", id="p", signal="redirect", signal_args=["a"])
    assert len(await client.list()) == 1
    early = await client.signal_with_start(New, id="p", signal="redirect", signal_args=["ship"])
    await env.deploy(New)
    await asyncio.gather(run.signal("redirect", "home"), run.signal(Old.note, "ship"))
    assert await run.result() == ["home", "ship"]
    assert await early.result() == ["ship"]


@dataclass
class Cursor:
    page: int


@activity(retry=Retry(max_attempts=2))
async def export() -> int:
    if (cursor := current_activity().progress(Cursor)) is None:
        current_activity().heartbeat(7)
        raise OSError
    return cursor.page


class Export(Workflow):
    async def handle(self):
        return await export()


async def test_progress_that_does_not_decode_uses_up_no_attempt(env):
    await env.deploy(Export)
    run = await env.client.start(Export)
    await env.sleep(20)
    [task] = (await run.describe()).pending_activities
    assert task.attempt == 2
    assert "The progress of export" in task.last_failure.message
    env.replace(export, lambda: current_activity().progress(int))
    assert await run.result() == 7
