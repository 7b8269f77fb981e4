"""Code changes under open runs, with real worker processes."""

import itertools

import pytest

from driftway.client import NoWorkerError, RunBlockedError, RunFailedError
from tests.space import until

APPROVAL = """
import asyncio
from driftway.workflow import *

@activity
async def validate_submission(title: str) -> None:
    if not title:
        raise ApplicationError("A submission needs a title", retryable=False)

@activity
async def reserve_slot(title: str) -> None: ...

@activity
async def release_slot(title: str) -> None: ...

@activity
def publish(title: str) -> str:
    return f"published {{title}}"

class Approve(Workflow):
    def __init__(self):
        self.decided, self.version = False, None

    @signal
    def decide(self) -> None:
        self.decided = True

    @query
    def branch(self) -> int | None:
        return self.version

    async def handle(self, title: str) -> str:
        {first}
        async with Saga() as saga:
            saga.undo(release_slot, title)
            await reserve_slot(title)
            async with asyncio.timeout(7 * 86400):
                await wait_condition(lambda: self.decided)
            {later}
            return await publish(title)

class Batch(Workflow):
    async def handle(self, again: bool) -> str:
        if again:
            continue_as_new(False)
        return await child(Approve, "part", id=info().id + "-part")
"""
PATCH = 'if patched("validate-submission-v1"): await validate_submission(title)'
UNGUARDED = "await validate_submission(title)"
OLD, NEW = ["reserve_slot", "publish"], ["validate_submission", "reserve_slot", "publish"]


def asks(low, high):
    return f'self.version = get_version("review", {low}, {high})'


@pytest.fixture
def deploy(space):
    """Start a worker on a build, in place of those before it unless `beside` them."""
    numbers, running = itertools.count(), []

    async def deploy(first="pass", later="pass", *, beside=False, **settings):
        while running and not beside:
            await running.pop().stop()
        app = space.write(f"build{next(numbers)}", APPROVAL.format(first=first, later=later))
        running.append(await space.spawn(app, **settings))
        return running[-1]

    return deploy


async def waiting(client, title="a title", **options):
    run = await client.start("Approve", title, **options)
    await until(lambda: has(run, "TimerStarted"))
    return run


async def has(run, kind):
    return [item.event for item in await run.history() if item.type == kind]


async def finish(run):
    """The activities that the run took, and the versions that it recorded."""
    await run.signal("decide")
    assert (await run.result(timeout=30)).startswith("published")
    activities = [event.name for event in await has(run, "ActivityScheduled")]
    return activities, (await run.describe()).versions


async def blocked(run):
    with pytest.raises(RunBlockedError) as raised:
        await run.result(timeout=30)
    return raised.value.block


async def test_old_runs_keep_their_branch_and_new_runs_take_the_patch(client, deploy):
    await deploy()
    old = await waiting(client)
    await deploy(PATCH)
    new, invalid = await waiting(client), await client.start("Approve", "")

    assert (await old.describe()).workflow_definition_matches_current is False
    assert (await new.describe()).workflow_definition_matches_current is True
    assert await finish(old) == (OLD, {})
    assert await finish(new) == (NEW, {"validate-submission-v1": 1})
    assert [item.type for item in await new.history()][1] == "VersionMarkerRecorded"
    [entry] = [e for e in (await new.describe()).timeline if e.version_change_id]
    assert (entry.version, entry.version_min_supported, entry.version_max_supported) == (1, -1, 1)

    with pytest.raises(RunFailedError, match="needs a title"):
        await invalid.result()
    assert [event.name for event in await has(invalid, "ActivityScheduled")] == NEW[:1]
    assert [event.attempt for event in await has(invalid, "ActivityFailed")] == [1]

    on_branch = await client.list(change="validate-submission-v1", version=-1)
    assert [run.id for run in on_branch] == [old.id]


async def test_an_unguarded_edit_blocks_the_run_and_a_rollback_finishes_it(client, deploy):
    await deploy()
    run = await waiting(client)
    before = await run.history()
    await deploy(UNGUARDED)
    await run.signal("decide")

    block = await blocked(run)
    assert block.error == "NondeterminismError" and block.location.startswith("build1.py:")
    assert "reserve_slot" in block.message and "validate_submission" in block.message
    assert len(await run.history()) == len(before)
    assert [found.id for found in await client.list(status="blocked")] == [run.id]

    assert await run.repair()
    assert await blocked(run) == block
    await deploy()
    assert await run.result(timeout=30) == "published a title"


async def test_a_worker_that_cannot_replay_a_run_leaves_it_to_one_that_can(client, deploy):
    await deploy(PATCH, marker="one")
    runs = [await waiting(client) for _ in range(12)]
    old_code = await deploy(marker="one", beside=True)
    assert [await run.query("branch") for run in runs] == [None] * 12
    for run in runs:
        assert await finish(run) == (NEW, {"validate-submission-v1": 1})
    assert "leaving it to other builds" in old_code.log and "is blocked" not in old_code.log


@pytest.mark.long
async def test_each_run_keeps_its_version_until_the_code_drops_it(client, deploy):
    await deploy()
    oldest = await waiting(client)
    await deploy(asks(-1, 1))
    middle = await waiting(client)
    await deploy(asks(-1, 2))
    runs = [oldest, middle, await waiting(client)]
    assert [await run.query("branch") for run in runs] == [-1, 1, 2]

    await deploy(asks(1, 2))
    await oldest.signal("decide")
    assert (await blocked(oldest)).error == "VersionNotSupportedError"
    assert [(await finish(run))[1] for run in runs[1:]] == [{"review": 1}, {"review": 2}]


@pytest.mark.long
async def test_a_run_on_another_marker_gets_the_version_that_its_own_build_has(client, deploy):
    await deploy(later=asks(-1, 1), marker="build-a")
    born = await waiting(client)
    await deploy(later=asks(-1, 2), marker="build-b", supported="build-a,unknown")
    started = [await waiting(client, compatibility=marker) for marker in ("build-a", "unknown")]
    runs = [born, *started]
    assert [(await finish(run))[1] for run in runs] == [{"review": 1}, {"review": 1}, {}]
    await deploy(later=asks(-1, 1), marker="build-a", supported="unknown")
    assert [await run.query("branch") for run in runs] == [1, 1, -1]


@pytest.mark.long
async def test_the_stored_definition_decides_for_a_run_born_with_the_change(space, client, deploy):
    await deploy(later=asks(-1, 2))
    edited, rolled_back, unknown = [await waiting(client) for _ in range(3)]
    await deploy("title += ''", asks(-1, 2))
    assert await finish(edited) == (OLD, {"review": 2})
    await deploy(later=asks(-1, 1))
    assert await finish(rolled_back) == (OLD, {"review": 1})

    await space.sql("UPDATE driftway.runs SET fingerprint = NULL")
    await space.sql(
        "UPDATE driftway.history SET events = regexp_replace(events, $1, 'null')", '"sha256:\\w+"'
    )
    await deploy(later=asks(-1, 2))
    assert await finish(unknown) == (OLD, {})


@pytest.mark.long
async def test_a_patch_is_deprecated_and_removed_under_open_runs(client, deploy):
    await deploy(PATCH)
    patched = await waiting(client)
    await deploy(f'deprecate_patch("validate-submission-v1"); {UNGUARDED}')
    deprecated = await waiting(client)
    assert (await finish(patched))[0] == NEW
    await deploy(UNGUARDED)
    assert (await finish(deprecated))[0] == NEW


async def test_a_run_only_meets_workers_that_serve_its_marker(space, client, deploy):
    await deploy(marker="build-a")
    adopted = await waiting(client)
    async with space.client(compatibility="build-c") as starter:
        await starter.start("Approve", "a title", id="early")
    early = client.run("early")
    await deploy(UNGUARDED, marker="build-b")
    await adopted.signal("decide")
    with space.redis() as server:  # The stream that a run came from proves nothing.
        [stream] = await until(lambda: server.keys(f"{space.namespace}:*:runs:build-b"))
        server.xadd(stream, {"e": f'[["{adopted.id}"]]'})
    assert (await finish(await waiting(client)))[0] == NEW

    for run, marker in ((adopted, "build-a"), (early, "build-c")):
        seen = await run.describe()
        assert (seen.status, seen.compatibility) == ("running", marker)
        assert seen.waiting_for_compatible_worker
    with pytest.raises(NoWorkerError, match="build-a"):
        await adopted.query("branch")

    await deploy(marker="build-d", supported="*")
    late = await waiting(client, compatibility="build-e")
    assert await adopted.result(timeout=30) == "published a title"
    assert (await finish(early))[0] == (await finish(late))[0] == OLD


async def test_children_and_continuations_inherit_the_marker(client, deploy):
    await deploy(marker="build-b", supported="build-a")
    await client.start("Batch", True, id="batch", compatibility="build-a")
    await until(lambda: client.list(id="batch-part"))
    assert [run.compatibility for run in await client.list()] == ["build-a"] * 3
