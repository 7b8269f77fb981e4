import asyncio
import json
import threading
from dataclasses import dataclass
from datetime import date

import asyncpg
import pytest

from driftway.client import AlreadyStartedError, RunBlockedError, RunFailedError, SyncClient
from driftway.model.errors import PayloadError, UsageError
from driftway.testing import WorkflowEnvironment
from driftway.workflow import ApplicationError, Retry, Workflow, activity, current_activity
from tests.space import until


@dataclass
class Invoice:
    number: int
    due: date


@activity
async def bill(number: int, *, year: int = 2030) -> Invoice:
    return Invoice(number, date(year, 1, 1))


@activity(retry=Retry(max_attempts=3, initial_delay=0), queue="mail", aliases=["post"])
def send(succeed_on: int) -> int:
    if (attempt := current_activity().attempt) < succeed_on:
        raise ApplicationError("Mailbox full", type="Bounce", details={"attempt": attempt})
    return attempt


@activity
async def hang() -> None:
    await asyncio.Event().wait()


@activity
def where() -> tuple[int, str]:
    return threading.get_ident(), current_activity().name


class Billing(Workflow):
    async def handle(self, number: int) -> Invoice:
        return await bill(number)


async def result_of(starting):
    return await (await starting).result(timeout=30)


async def test_an_activity_runs_as_an_ordinary_run(space, client, cache):
    async with space.worker(bill, send, hang, cache=cache):
        run = await client.start(bill, 7, id="b", kwargs={"year": 2031}, attributes={"to": "ada"})
        assert await run.result() == Invoice(7, date(2031, 1, 1))
        assert await client.run("b", bill).result() == Invoice(7, date(2031, 1, 1))
        described = await run.describe()
        assert (described.args, described.kwargs) == ([7], {"year": 2031})
        [listed] = await client.list(type="bill", attributes={"to": "ada"})
        assert (listed.id, listed.status) == ("b", "completed")
        with pytest.raises(AlreadyStartedError):
            await client.start(bill, 7, id="b")

        # A name finds the queue and the retry policy that the worker's code declares.
        assert await result_of(client.start("send", 3)) == 3
        assert await result_of(client.start("post", 2)) == 2
        by_name = await result_of(client.start("bill", 1, kwargs={"year": 2040}))
        assert by_name == {"number": 1, "due": "2040-01-01"}

        with pytest.raises(RunFailedError) as failed:
            await result_of(client.start(send, 4))
        assert (failed.value.cause.type, failed.value.cause.details) == ("Bounce", {"attempt": 3})
        patient = send.options(retry=Retry(max_attempts=4, initial_delay=0))
        assert await result_of(client.start(patient, 4)) == 4

        hung = await client.start(hang)

        async def running():
            return [each.state for each in (await hung.describe()).pending_activities] == [
                "running"
            ]

        await until(running)
        assert (await hung.describe()).waiting_for_compatible_worker is False
        await hung.cancel("No longer needed")
        with pytest.raises(RunFailedError, match="No longer needed"):
            await hung.result()


async def test_a_waiting_task_asks_for_a_worker_that_has_activities(space, client, dw_in):
    async with space.worker(bill):
        made = await asyncio.to_thread(
            dw_in, space, "schedule:create", "s", "bill", "1", "--every=1d"
        )
        assert (made.status, made.err) == (0, "")
        done = await asyncio.to_thread(
            dw_in, space, "workflow:start", "bill", "4", '--kwargs={"year": 2033}', "--wait"
        )
        assert json.loads(done.out) == {"number": 4, "due": "2033-01-01"}
    await client.start(bill, 1)
    demand = await space.sql("SELECT kind, name, ready FROM driftway.demand()")
    assert demand == [("activity", "bill", 1)]


async def test_a_bad_start_is_refused_at_once(client):
    with pytest.raises(PayloadError, match="do not fit bill"):
        await client.start(bill)
    with pytest.raises(PayloadError, match="unexpected keyword argument 'month'"):
        await client.start(bill, 1, kwargs={"month": 2})
    with pytest.raises(UsageError, match="Only an activity takes kwargs"):
        await client.start(Billing, kwargs={"number": 1})
    with pytest.raises(UsageError, match="Mark it with @activity"):
        await client.start(bill.fn, 1)
    assert await client.list() == []


def test_a_call_in_the_style_of_celery_is_told_what_replaces_it():
    with pytest.raises(AttributeError, match=r"client\.start\(bill"):
        bill.delay(1)


async def test_workers_that_split_an_app_run_its_tasks_and_its_workflows(space, client):
    async with space.worker(Billing, only="workflows"), space.worker(Billing, only="activities"):
        runs = [await client.start(each, n) for n in range(5) for each in (bill, Billing)]
        assert [(await run.result(timeout=30)).number for run in runs] == sorted([*range(5)] * 2)
        with SyncClient(**space.options) as sync:
            invoice = await asyncio.to_thread(lambda: sync.start(bill, 9).result())
        assert invoice.number == 9


async def test_delays_schedules_and_fakes_work_in_the_test_kit(shared_servers):
    async with WorkflowEnvironment(bill, send, servers=shared_servers) as env:
        env.replace(send, lambda succeed_on: -succeed_on)
        before = await env.now()
        assert await (await env.client.start(send, 5, delay=86400)).result() == -5
        assert (await env.now() - before).days == 1

        await env.client.schedules.create("bills", bill, 3, kwargs={"year": 2050}, every=3600)
        assert (await env.client.schedules.describe("bills")).kwargs == {"year": 2050}
        await env.sleep(2.5 * 3600)
        ticks = await env.client.list(type="bill")
        results = [await env.client.run(tick.id, bill).result() for tick in ticks]
        assert results == [Invoice(3, date(2050, 1, 1))] * 2


def test_sync_code_runs_a_plain_activity_in_its_own_thread():
    assert where() == (threading.get_ident(), "where")
    with pytest.raises(RuntimeError):
        current_activity()
    assert asyncio.run(bill(1)).number == 1


class Bill(Workflow, name="bill"):
    async def handle(self, number: int) -> str:
        return "workflow"


async def test_a_workflow_and_an_activity_with_one_name_never_run_in_each_others_place(
    space, client
):
    async with space.worker(Bill):
        task = await client.start(bill, 1)
        with pytest.raises(RunBlockedError, match="started as the activity bill"):
            await task.result(timeout=30)
    async with space.worker(bill):
        runs = [await client.start(each, 1) for each in (Bill, "bill")]
        for run in runs:
            with pytest.raises(RunBlockedError, match="only an activity of that name"):
                await run.result(timeout=30)


class Reversed:
    def encode(self, data):
        return data[::-1]

    decode = encode


async def test_a_task_started_in_a_transaction_is_encoded_and_can_be_reset(space):
    codec = Reversed()
    async with space.worker(bill, payload_codec=codec), space.client(payload_codec=codec) as client:
        connection = await asyncpg.connect(space.servers.database_url)
        async with connection.transaction():
            run = await client.start(bill, 1, id="b", kwargs={"year": 2077}, connection=connection)
        await connection.close()
        assert (await run.result(timeout=30)).due.year == 2077
        assert await space.sql("""SELECT FROM driftway.history WHERE events ~ '"year"'""") == []
        await run.reset(0)
        assert (await client.run("b", bill).result(timeout=30)).due.year == 2077
