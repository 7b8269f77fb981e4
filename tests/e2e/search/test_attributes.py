from datetime import UTC, datetime, timedelta, timezone

import pytest

from driftway.client import RunBlockedError, SyncClient, Tally, UsageError, selection
from driftway.client.client import connector_of
from driftway.store.reads import lists
from driftway.store.writes import retention
from driftway.testing import WorkflowEnvironment, replay
from driftway.workflow import (
    Workflow,
    continue_as_new,
    info,
    query,
    set_attributes,
    signal,
    wait_condition,
)


class Case(Workflow):
    def __init__(self):
        self.order = None

    @signal
    def tag(self, changes: dict) -> None:
        set_attributes(changes)

    @signal
    def go(self, order: str) -> None:
        self.order = order

    @query
    def misbehave(self) -> None:
        set_attributes(stage="queried")

    async def handle(self) -> dict:
        await wait_condition(lambda: self.order)
        if self.order == "continue":
            set_attributes(stage="continued")
            continue_as_new()
        return dict(info().attributes)


class TaggedCase(Case, name="Case"):
    async def handle(self) -> dict:
        set_attributes(added=True)
        return await super().handle()


class Other(Workflow):
    async def handle(self) -> None: ...


@pytest.fixture
async def env(shared_servers):
    async with WorkflowEnvironment(Case, servers=shared_servers) as env:
        yield env


async def tag(env, run, **changes):
    await run.signal(Case.tag, changes)
    await env.sleep(0)
    return (await run.describe()).attributes


async def test_attributes_are_set_removed_inherited_and_reset(env):
    run = await env.client.start(Case, attributes={"tenant": "acme", "draft": True})
    await env.sleep(0)
    assert await tag(env, run, draft=None, stage="a") == {"tenant": "acme", "stage": "a"}
    await run.signal(Case.go, "continue")
    await env.sleep(0)
    inherited = {"tenant": "acme", "stage": "continued"}
    assert await tag(env, run, stage="b") == {"tenant": "acme", "stage": "b"}
    assert await tag(env, run, stage="c", n=1) == {"tenant": "acme", "stage": "c", "n": 1}
    assert (await run.describe(generation=0)).attributes == inherited

    await env.deploy(Other)  # So that the later signals stay unread.
    await run.reset(2)
    assert (await run.describe()).attributes == {"tenant": "acme", "stage": "b"}
    assert (await run.describe(generation=1)).attributes == {"tenant": "acme", "stage": "c", "n": 1}
    await run.reset(0)
    assert (await run.describe()).attributes == inherited

    await env.deploy(Case)
    await run.signal(Case.go, "end")
    assert await run.result() == inherited
    assert (await run.describe()).attributes == {"tenant": "acme", "stage": "c", "n": 1}
    assert [replay(await run.export(generation=n), Case) for n in (0, 3)] == [1, 1]


async def test_the_call_can_be_added_and_removed_under_an_open_run(env):
    run = await env.client.start(Case)
    await env.sleep(0)
    await env.deploy(TaggedCase)
    assert await tag(env, run) == {"added": True}
    await env.deploy(TaggedCase)
    await tag(env, run)
    assert [event.type for event in await run.history()].count("AttributesSet") == 1
    await env.deploy(Case)
    assert await tag(env, run, added=1) == {"added": 1}
    assert (await run.describe()).attributes["added"] is not True
    with pytest.raises(Exception, match="may only read"):
        await run.query(Case.misbehave)


async def test_too_many_attributes_block_the_run_and_a_repair_by_filter_retries_it(env):
    client = env.client
    run = await client.start(Case, attributes={f"a{n}": n for n in range(100)})
    await client.start(Case, attributes={"a0": 0})
    await run.signal(Case.tag, {"more": 1})
    with pytest.raises(RunBlockedError, match="the limit is 100"):
        await run.result()
    assert await (await client.select(attributes={"a0": 0})).repair() == Tally(done=1, skipped=1)


@pytest.mark.parametrize(
    "max_candidates", [lists.MAX_CANDIDATES, 1], ids=["by index", "by scanning"]
)
async def test_lists_filter_by_attributes(client, monkeypatch, max_candidates):
    monkeypatch.setattr(lists, "MAX_CANDIDATES", max_candidates)
    monkeypatch.setattr(lists, "SCAN_BATCH", 2)
    oslo = timezone(timedelta(hours=1))
    for id, attributes in {
        "a": {"tenant": "acme", "n": 9, "due": datetime(2031, 1, 1, 0, 30, tzinfo=oslo)},
        "b": {"tenant": " acme\r\n", "n": 10.5, "due": datetime(2031, 1, 1, 0, 0, tzinfo=UTC)},
        "c": {"tenant": "o'; --{0}", "n": "9", "vip": True},
        "d": {"tenant": "acme", "n": "09", "vip": 1},
        "e": None,
    }.items():
        await client.start(Case, id=id, attributes=attributes)

    async def found(attributes, **more):
        return "".join(run.id for run in await client.list(attributes=attributes, **more))

    assert await found({"tenant": "acme"}) == "dba"
    assert await found({"tenant": "o'; --{0}"}) == "c"
    assert await found({"n": 9}) == await found({"n": "9"}) == "ca"
    assert await found({"n": "09"}) == "d"
    assert await found({"n>": 9}) == await found({"n": "10.50"}) == "b"
    assert await found({"n <= ": "10.5", "tenant": "acme"}) == "ba"
    assert await found({"vip": "True"}) == "c"
    assert (
        await found({"due<": "2031-01-01"}) == await found({"due<": "2031-01-01 01:00+01"}) == "a"
    )
    assert await found({"tenant": "acme"}, id="b") == "b"
    [_, second] = await client.list(attributes={"tenant": "acme"}, limit=2)
    assert await found({"tenant": "acme"}, before=second.cursor) == "a"


async def test_bad_attributes_start_nothing(client):
    for attributes, cause in [
        ({"a b": 1}, "only letters"),
        ({"a": [1]}, "is a list"),
        ({"a": float("nan")}, "finite number"),
        ({"a": 2**64}, "64 bits"),
        ({"a": "x" * 256}, "The limit is 255"),
        ({"a": "\x00"}, "Remove it"),
        ({"a": datetime.now(UTC).replace(tzinfo=None)}, "no time zone"),
        (["a"], "dict of names and values"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await client.start(Case, attributes=attributes)
    assert await client.list() == []


async def test_a_selection_reaches_only_the_runs_that_it_counted(space, client, monkeypatch):
    acme = {"tenant": "acme"}
    runs = {id: await client.start(Case, id=id, attributes=acme) for id in "abcd"}
    await client.start(Case, id="other", attributes={"tenant": "other"})
    await runs["a"].terminate()
    chosen = await client.select(attributes=acme)
    assert [run.id for run in chosen.runs] == ["d", "c", "b"]
    await runs["b"].terminate()
    await client.start(Case, id="b", reuse="always", attributes=acme)

    for _ in range(2):
        assert await chosen.signal(Case.go, "end", message_id="once") == Tally(done=2, skipped=1)
    with SyncClient(**space.options) as sync:
        assert sync.select(id="c").cancel("Gone") == Tally(done=1, skipped=0)
    unread = {
        id: [message.kind for message in (await client.run(id).describe()).unread_messages]
        for id in ("b", "c", "d", "other")
    }
    assert unread == {"b": [], "c": ["signal", "cancel"], "d": ["signal"], "other": []}

    monkeypatch.setattr("driftway.client.messages.UNREAD_MESSAGES", 2)
    assert await chosen.signal("go", "end") == Tally(done=1, skipped=1, full=["c"])
    monkeypatch.setattr(selection, "SELECTED_RUNS", 2)
    for filters, cause in [
        ({"attributes": {}}, "at least one filter"),
        ({"tenant": "acme"}, "no filter 'tenant'"),
        ({"status": "completed"}, "Only open runs"),
        ({"attributes": acme}, "Narrow the filter"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await client.select(**filters)

    assert await retention.prune(await connector_of(client).database(), 0) == 2
    assert await space.sql("SELECT count(*) FROM driftway.attributes") == [(4,)]
