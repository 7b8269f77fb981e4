"""Slots, kinds of worker, and fairness between queues and markers."""

import asyncio
from collections import Counter

import pytest

from driftway.model.errors import UsageError
from driftway.routing import keys
from driftway.routing.messages import decode_entry
from driftway.store.writes import workers
from driftway.store.writes.workers import Rank
from driftway.worker.workflows.batch_queue import BatchQueue
from driftway.workflow import Workflow, activity
from tests.space import until
from tests.worker.flows import Inbox

pytestmark = pytest.mark.anyio

BACKLOG = 300
started = []
gates = {}


@pytest.fixture(autouse=True)
def _fresh():
    started.clear()
    gates.clear()


@activity
async def note(label: str) -> None:
    started.append(label)
    if label in gates:
        await gates[label].wait()
        await asyncio.sleep(0.01)  # So that a slot is seldom found free by luck.


class Fans(Workflow):
    async def handle(self, label: str, count: int) -> None:
        await asyncio.gather(*(note(label) for _ in range(count)))


async def scheduled(space, count):
    await until(lambda: space.sql(f"SELECT 1 FROM driftway.tasks HAVING count(*) = {count}"))


async def make_overdue(space):
    await space.sql("UPDATE driftway.clock SET skew = '5 seconds'")


def forget_streams(space):
    with space.redis() as server:
        server.delete(*server.keys(f"{space.namespace}:*"))


QUIET_QUEUE_OR_MARKER = pytest.mark.parametrize(
    "quiet", [{"queue": "quiet"}, {"compatibility": "quiet"}], ids=["queue", "marker"]
)
SERVING = {"queues": ["default", "quiet"], "supported": "quiet"}


@QUIET_QUEUE_OR_MARKER
@pytest.mark.parametrize("streams", [True, False], ids=["streams", "sweeps alone"])
async def test_a_backlog_of_activities_does_not_starve_a_quiet_queue_or_marker(
    space, client, quiet, streams
):
    async with space.worker(Fans, only="workflows", **SERVING):
        await client.start(Fans, "busy", BACKLOG)
        await scheduled(space, BACKLOG)
        await client.start(Fans, "quiet", 1, **quiet)
        await scheduled(space, BACKLOG + 1)
    assert started == []
    await make_overdue(space)
    if not streams:
        forget_streams(space)
    async with space.worker(Fans, only="activities", activity_slots=1, **SERVING):
        await until(lambda: "quiet" in started)
    assert started.index("quiet") < BACKLOG / 3


async def test_a_busy_stream_does_not_starve_work_that_only_a_sweep_finds(space, client):
    async with space.worker(Fans, only="workflows", **SERVING):
        await client.start(Fans, "quiet", 1, queue="quiet")
        await scheduled(space, 1)
        forget_streams(space)  # As with a retry, which is on no stream.
        await client.start(Fans, "busy", BACKLOG)
        await scheduled(space, BACKLOG + 1)
    await space.sql("UPDATE driftway.tasks SET due_at = now() + '1 hour'")
    gates["busy"] = asyncio.Event()
    async with space.worker(Fans, only="activities", activity_slots=1, **SERVING) as worker:
        await until(lambda: started)
        await space.sql("UPDATE driftway.tasks SET due_at = now() WHERE queue = 'quiet'")
        await worker.catch_up()
        gates["busy"].set()
        await until(lambda: "quiet" in started)
    assert started.index("quiet") < 10


@QUIET_QUEUE_OR_MARKER
async def test_a_backlog_of_turns_does_not_starve_a_quiet_queue_or_marker(space, client, quiet):
    await asyncio.gather(*(client.start(Fans, "busy", 0) for _ in range(30)))
    await client.start(Fans, "quiet", 0, id="quiet", **quiet)
    await make_overdue(space)
    info = workers.WorkerInfo("", "", "code", "", [], SERVING["queues"], ["Fans"], [], [])
    database = space.database()
    claimed = await workers.sweep_runs(database, info, ["", "quiet"], 10, 60)
    await database.close()
    [(id,)] = await space.sql("SELECT id::text FROM driftway.runs WHERE workflow_id = 'quiet'")
    runs = claimed.runs
    assert id in runs and 5 < len(runs) <= 10


def test_in_a_worker_begun_runs_go_first_and_new_starts_get_every_fourth_place():
    queue = BatchQueue()
    for item in "ABCD":
        queue.add(item, is_new=True)
    for item in "abcdefg":
        queue.add(item)
    assert "".join(queue.take()) == "abcAdefBgCD"


def test_in_a_worker_higher_priorities_go_first_keys_take_turns_and_nothing_starves():
    queue = BatchQueue()
    queue.add("p")
    for item in "ll":
        queue.add(item, rank=Rank(-1, ""))
    for item in "aaaaaaaabb":
        queue.add(item, rank=Rank(0, item))
    assert "".join(queue.take()) == "pababaaaalaal"
    queue.add("p")
    queue.add("U", is_new=True, rank=Rank(1, ""))
    assert "".join(queue.take()) == "Up"


async def test_a_signal_does_not_wait_in_the_stream_behind_new_starts(space, client):
    async with space.worker(Inbox):
        run = await client.start(Inbox)
        await run.query("contents")
        await until(run.history)
    await asyncio.gather(*(client.start(Inbox) for _ in range(3)))
    await run.signal("put", 1)
    [(id,)] = await space.sql("SELECT id::text FROM driftway.runs WHERE sent > 0")

    def waiting(kind):
        with space.redis() as server:
            entries = server.xrange(keys.stream(space.namespace, "default", kind, ""))
        return [id for _, fields in entries for id in decode_entry(*fields.values()).ids]

    await until(lambda: waiting("inputs"))
    assert waiting("inputs") == [id] and len(waiting("runs")) >= 3
    await space.sql("UPDATE driftway.runs SET due_at = NULL")  # So that no sweep finds it.
    async with space.worker(Inbox):
        await until(lambda: space.sql("SELECT FROM driftway.runs WHERE read > 0"))


async def test_a_queue_with_slots_of_its_own_neither_takes_nor_waits_for_others(space, client):
    gates.update(slow=asyncio.Event(), shared=asyncio.Event())
    options = {"queues": ["default", "slow"], "activity_slots": 3, "queue_slots": {"slow": 2}}
    async with space.worker(Fans, **options):
        slow = await client.start(Fans, "slow", 9, queue="slow")
        await until(lambda: len(started) == 2)
        shared = await client.start(Fans, "shared", 9)
        await until(lambda: len(started) >= 5)
        assert Counter(started) == {"slow": 2, "shared": 3}
        gates["slow"].set()
        await slow.result()
        assert Counter(started) == {"slow": 9, "shared": 3}
        gates["shared"].set()
        await shared.result()


async def test_a_worker_for_activities_takes_no_turn_and_the_two_kinds_make_a_whole(space, client):
    async with space.worker(Fans, only="activities"):
        run = await client.start(Fans, "one", 2)
        [(workflows, activities)] = await space.sql(
            "SELECT workflows, activities FROM driftway.workers"
        )
        assert (workflows, activities, await run.history()) == ([], ["note"], [])
        async with space.worker(Fans, only="workflows"):
            await run.result()
    assert started == ["one", "one"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"only": "workflows"}, "its app has none"),
        ({"only": "turns"}, '"workflows" or "activities"'),
        ({"queue_slots": {"imags": 1}}, "imags is given slots, but this worker serves default"),
        ({"queue_slots": {"default": 0}}, "1 or more"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(space, options, cause):
    with pytest.raises(UsageError, match=cause):
        space.worker(note, **options)
