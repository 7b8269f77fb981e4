"""Slot accounting for tasks from every source, with no servers."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec import Raw

from driftway.model.config.settings import load_settings
from driftway.model.events import ActivityScheduled
from driftway.store.database import Database
from driftway.store.writes.tasks import LeasedTask
from driftway.store.writes.turns import NewTask
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.activities.worker import ActivityWorker
from driftway.worker.clock import Clock
from driftway.worker.memory_budget import MemoryBudget
from driftway.worker.status import SessionStatus
from driftway.workflow import activity, current_activity

CALL = ActivityScheduled(1, "job", Raw(b"[]"))


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
async def kit():
    """A worker with two slots. `job` runs until `finish` is released, and nothing is committed."""
    started, delivered, finish, status = [], [], asyncio.Semaphore(0), SessionStatus()

    @activity(name="job")
    async def job() -> None:
        started.append(current_activity().idempotency_key)
        await finish.acquire()

    settings = load_settings(database_url="postgresql:///unused", redis_url="unix:///unused")
    worker = ActivityWorker(
        activities={"job": job},
        worker=WorkerInfo("id", "w", "code", "", [""], ["q"], [], [], ["job"]),
        database=Database(settings, retry_seconds=0),
        dispatcher=None,
        status=status,
        clock=Clock(),
        interceptors=None,
        meter=None,
        token_secret=b"secret",
        processes=None,
        process_slots=1,
        resources=None,
        async_slots=2,
        thread_slots=1,
        queue_slots={},
        memory=MemoryBudget.of(None),
    )
    admission = worker.admission
    [pool] = admission.pools

    def reserve(key, queue="q"):
        new = NewTask("run", key, 0, 1, queue, "", "job", "{}", None, False)
        return admission.reserve(new, CALL, "workflow", delivered.append)

    def claim(key):
        lease = LeasedTask(key, "run", "workflow", 1, "{}", None, None)
        admission.start(admission.admit(pool, lease, CALL))

    yield SimpleNamespace(
        worker=worker,
        admission=admission,
        pool=pool,
        status=status,
        reserve=reserve,
        claim=claim,
        started=started,
        delivered=delivered,
        finish=finish,
    )
    await worker.stop(grace_seconds=10)


async def test_a_local_task_starts_only_after_its_commit_and_is_held_until_the_next(kit):
    task = kit.reserve("a")
    await settle()
    assert kit.started == [] and kit.pool.capacity.free == 1
    kit.admission.committed([], [task])
    kit.finish.release()
    await settle()
    assert kit.delivered == [task] and kit.pool.capacity.free == 2 and not kit.worker.idle
    kit.admission.committed([task], [])
    assert kit.worker.idle


async def test_a_failed_commit_returns_its_slots(kit):
    reserved = [kit.reserve("a"), kit.reserve("b")]
    assert kit.reserve("c") is None
    kit.admission.unreserve(reserved)
    await settle()
    assert kit.started == [] and kit.pool.capacity.free == 2 and kit.worker.idle


async def test_tasks_leased_from_two_sources_never_exceed_the_slots(kit):
    kit.admission.committed([], [kit.reserve("a"), kit.reserve("b")])
    kit.claim("c")
    kit.claim("d")
    await settle()
    assert kit.started == ["a", "b"]
    kit.finish.release()
    await settle()
    assert kit.started == ["a", "b", "c"] and kit.worker.slot_usage()[0].used == 2


async def test_nothing_is_reserved_for_another_queue_or_while_paused_or_draining(kit):
    assert kit.reserve("a", queue="other") is None
    with kit.admission.paused():
        assert kit.reserve("a") is None
    assert kit.reserve("a") is not None
    kit.status.start_draining()
    assert kit.reserve("b") is None


async def test_a_worker_with_no_free_slot_reads_no_offers(kit):
    first, _ = kit.reserve("a"), kit.reserve("b")
    waiting = asyncio.create_task(kit.worker.claimer.wait_for_capacity("q"))
    await settle()
    assert not waiting.done()
    kit.admission.unreserve([first])
    assert await waiting == 1
