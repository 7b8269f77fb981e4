import asyncio
import os
import subprocess
import sys
from datetime import datetime, timedelta
from unittest.mock import AsyncMock

import pytest

from driftway.client import RunFailedError, SyncClient, UsageError
from driftway.testing import WorkflowEnvironment
from driftway.workflow import Retry, Workflow, activity, current_activity, now, query, sleep
from tests.worker import flows

MONTH = timedelta(days=30)


@activity(retry=Retry(initial_delay=timedelta(hours=6), max_delay=timedelta(days=1)))
async def charge(month: int) -> int:
    raise OSError("tests must not reach the bank")


class Year(Workflow):
    def __init__(self):
        self.charged = []

    @query
    def months(self) -> int:
        return len(self.charged)

    async def handle(self) -> list[datetime]:
        for month in range(12):
            await sleep(MONTH)
            await charge.options(queue="bank")(month)
            self.charged.append(now())
        return self.charged


@pytest.fixture
async def env(shared_servers):
    fake = {charge: lambda month: month}
    async with WorkflowEnvironment(Year, flows, replace=fake, servers=shared_servers) as env:
        yield env


def about(gap, expected):
    return expected <= gap < expected + timedelta(minutes=1)


async def test_waiting_for_a_result_skips_from_timer_to_timer(env):
    began = await env.now()
    charged = await (await env.client.start(Year)).result(timeout=30)
    assert [about(at - began, MONTH * n) for n, at in enumerate(charged, 1)] == [True] * 12


async def test_sleep_does_what_is_due_and_no_more(env):
    run = await env.client.start(Year)
    await env.sleep(MONTH * 3 - timedelta(hours=1))
    assert await run.query(Year.months) == 2
    await env.sleep(timedelta(hours=2))
    assert await run.query(Year.months) == 3


async def test_a_seven_day_wait_with_no_signal_times_out(env):
    run = await env.client.start(flows.Inbox, 7 * 86400)
    with pytest.raises(RunFailedError, match="TimeoutError"):
        await run.result(timeout=30)


async def test_time_is_not_skipped_while_the_test_does_other_things(env):
    began = await env.now()
    run = await env.client.start(flows.Inbox, 7 * 86400)
    assert await run.update(flows.Inbox.add, 1) == 1
    for _ in range(10):
        assert await (await env.client.start(flows.Chain, 2)).result() == 2
    await asyncio.sleep(0.1)
    await run.signal(flows.Inbox.close)
    assert await run.result() == [2]
    assert about(await env.now() - began, timedelta(0))


async def test_retry_delays_and_run_timeouts_are_skipped_too(env):
    async def flaky_bank(month):
        if current_activity().attempt < 3:
            raise OSError("closed")
        return month

    env.replace("charge", flaky_bank)
    began = await env.now()
    run = await env.client.start(Year, timeout=timedelta(days=45))
    with pytest.raises(RunFailedError, match="timed out"):
        await run.result(timeout=30)
    [done] = [item for item in await run.history() if item.type == "ActivityCompleted"]
    assert about(done.at - began, MONTH + timedelta(hours=18))


async def test_a_mock_replaces_an_activity_and_an_unknown_name_is_refused(env):
    env.replace(charge, bank := AsyncMock(return_value=0))
    await env.client.start(Year)
    await env.sleep(MONTH * 2.5)
    assert [call.args for call in bank.await_args_list] == [(0,), (1,)]
    with pytest.raises(UsageError, match=r"These are: .*charge"):
        env.replace("chrage", bank)


async def test_waiting_for_a_workflow_that_is_not_served_fails_at_once(env):
    with pytest.raises(UsageError, match="No workflow named 'Yaer'"):
        await (await env.client.start("Yaer")).result(timeout=30)


APPLICATIONS_CLIENT = SyncClient()


@activity
def signal_inbox() -> None:
    APPLICATIONS_CLIENT.run("inbox").signal("close")


class SignalsInbox(Workflow):
    async def handle(self) -> None:
        await signal_inbox()


async def test_the_applications_own_client_reaches_each_environment(shared_servers, monkeypatch):
    monkeypatch.setenv("DW_DATABASE_URL", real := "postgresql:///real?host=/nowhere")
    for _ in range(2):
        async with WorkflowEnvironment(SignalsInbox, flows, servers=shared_servers) as env:
            inbox = await env.client.start(flows.Inbox, id="inbox")
            await (await env.client.start(SignalsInbox)).result(timeout=30)
            assert await inbox.result(timeout=30) == []
    assert (os.environ["DW_DATABASE_URL"], os.environ.get("DW_NAMESPACE")) == (real, None)


async def test_an_environment_leaves_nothing_on_the_servers(space):
    async with WorkflowEnvironment(flows, servers=space.servers) as env:
        await (await env.client.start(flows.Chain, 1)).result()
    namespace = env.client.settings.namespace
    assert await space.sql("SELECT FROM pg_namespace WHERE nspname = $1", namespace) == []
    with space.redis() as server:
        assert server.keys(f"{namespace}:*") == []


async def test_an_environment_refuses_another_event_loop(shared_servers):
    async with WorkflowEnvironment(servers=shared_servers) as env:
        with pytest.raises(UsageError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, env.deploy(flows))


@pytest.mark.parametrize("mark", ["anyio", "asyncio"])
def test_the_plugin_gives_a_users_project_its_fixtures_and_spares_its_real_servers(space, mark):
    space.write(
        "test_nap",
        f"""
        import pytest
        from driftway.workflow import Workflow, sleep

        class Nap(Workflow):
            async def handle(self) -> str:
                await sleep(86400)
                return "rested"

        @pytest.mark.{mark}
        async def test_nap(workflow_env):
            await workflow_env.deploy(Nap)
            assert await (await workflow_env.client.start(Nap)).result() == "rested"
        """,
    )
    env = space.env() | {
        "DW_DATABASE_URL": "postgresql:///nothing?host=/nowhere",
        "DW_TEST_DATABASE_URL": space.servers.database_url,
        "DW_TEST_REDIS_URL": space.servers.redis_url,
    }
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=space.folder, env=env, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
