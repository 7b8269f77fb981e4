import asyncio
import traceback
from datetime import timedelta

import pytest

from driftway.cli.reports import description_lines
from driftway.client import RunFailedError, UsageError
from driftway.testing import WorkflowEnvironment
from driftway.worker import Worker
from driftway.workflow import (
    ApplicationError,
    Retry,
    Workflow,
    activity,
    child,
    current_activity,
    now,
)

FAULTY_LINE = 'return parcel["carrier"]'


@activity(retry=Retry(max_attempts=2, initial_delay=3600))
def book(parcel: dict[str, str]) -> str:
    return parcel["carrier"]


class Ship(Workflow):
    async def handle(self, depth: int) -> str:
        return await (child(Ship, depth - 1) if depth else book({}))


@activity(retry=Retry(max_attempts=3, max_delay=1))
async def throttled() -> None:
    raise ApplicationError("Slow down", retry_after=timedelta(hours=1))


@activity(retry=Retry(max_attempts=2, initial_delay=36_000, jitter=0.5))
async def flaky() -> None:
    if current_activity().attempt == 1:
        raise OSError("down")


class Timed(Workflow):
    async def handle(self) -> list[float]:
        async def hours(call):
            started = now()
            await asyncio.gather(call, return_exceptions=True)
            return (now() - started) / timedelta(hours=1)

        calls = [throttled(), throttled.options(total_timeout=600)(), flaky(), flaky(), flaky()]
        return await asyncio.gather(*map(hours, calls))


@pytest.fixture
async def env(shared_servers):
    async with WorkflowEnvironment(Ship, Timed, servers=shared_servers) as env:
        yield env


async def test_an_activitys_traceback_reaches_the_log_describe_and_the_client(env, caplog):
    retrying = await env.client.start(Ship, 0)
    await env.sleep(1)
    assert FAULTY_LINE in "\n".join(description_lines(await retrying.describe()))
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [KeyError]

    nested = await env.client.start(Ship, 7)
    with pytest.raises(RunFailedError) as raised:
        await nested.result()
    assert raised.value.failure.origin.type == "KeyError"
    assert "".join(traceback.format_exception(raised.value)).count(FAULTY_LINE) == 1
    assert "\n".join(description_lines(await nested.describe())).count(FAULTY_LINE) == 1


async def test_retry_after_replaces_the_delay_and_jitter_spreads_it(env):
    asked, past_the_deadline, *jittered = await (await env.client.start(Timed, id="t")).result()
    assert asked == pytest.approx(2, abs=0.05)
    assert past_the_deadline == pytest.approx(0, abs=0.05)
    assert all(5 <= hours <= 10.05 for hours in jittered)
    assert max(jittered) - min(jittered) > 0.5


def test_jitter_repeats_for_one_call_and_spreads_calls_even_at_the_longest_delay():
    policy = Retry(max_attempts=None, max_delay=100, jitter=0.25).policy()
    delays = [policy.delay_after(50, str(call)) for call in range(200)]
    assert delays == [policy.delay_after(50, str(call)) for call in range(200)]
    assert 75 <= min(delays) < 77 < 98 < max(delays) <= 100


def test_bad_delays_are_refused_and_one_that_has_passed_is_zero():
    with pytest.raises(UsageError, match="jitter"):
        Retry(jitter=2)
    with pytest.raises(UsageError, match="retry_after"):
        ApplicationError(retry_after=float("nan"))
    assert ApplicationError(retry_after=timedelta(seconds=-3)).retry_after == 0


@pytest.mark.parametrize("drain", [0, 60])
async def test_an_activity_hears_of_the_drain_and_its_result_is_kept(shared_servers, drain):
    started = asyncio.Event()

    @activity
    async def collect() -> list[bool]:
        this = current_activity()
        before = this.draining
        started.set()
        await this.wait_for_drain()
        return [before, this.draining]

    async with WorkflowEnvironment(servers=shared_servers) as env:
        async with Worker(collect, drain=drain, **env.client.settings.keywords()):
            run = await env.client.start(collect)
            await started.wait()
        await env.deploy(collect, replace={collect: list})
        assert await run.result() == [False, True]
