"""Async activities behind wrappers that hide that they are async."""

import asyncio
import functools
import threading
from collections.abc import Awaitable
from contextvars import ContextVar
from datetime import date

import pytest

from driftway.client import RunFailedError
from driftway.model.interceptors import Interceptor
from driftway.workflow import Retry, Workflow, activity, current_activity
from tests.space import until

DAY = date(2020, 2, 29)
TENANT = ContextVar("tenant")
HEARD = []


def decorated(call):
    def decorate(function):
        return functools.wraps(function)(lambda *args: call(function, *args))

    return decorate


passing = decorated(lambda function, *args: function(*args))


async def echo(day: date) -> date:
    await asyncio.sleep(0)
    current_activity().heartbeat()
    return day


async def shifted(years: int, day: date) -> date:
    return day.replace(year=day.year + years)


def returns_awaitable(day: date) -> Awaitable[date]:
    return echo(day)


class Echo:
    async def __call__(self, day: date) -> date:
        return day


def as_tenant(function, *args):
    TENANT.set("acme")
    return function(*args)


@decorated(as_tenant)
async def for_tenant(day: date) -> date:
    assert TENANT.get() == "acme" and threading.current_thread() is threading.main_thread()
    return day


KINDS = [
    activity(name="passing")(passing(passing(echo))),
    activity(name="blocking")(decorated(lambda f, *args: asyncio.run(f(*args)))(echo)),
    activity(name="task")(
        decorated(lambda f, *a: asyncio.get_running_loop().create_task(f(*a)))(echo)
    ),
    activity(functools.partial(shifted, 0)),
    activity(returns_awaitable),
    activity(Echo()),
    activity(for_tenant),
]


class EveryKind(Workflow):
    async def handle(self) -> list[int]:
        return [(await kind(DAY)).day for kind in KINDS * 2]


@activity(retry=Retry(max_attempts=1))
@passing
async def hangs() -> None:
    HEARD.append("began")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        HEARD.append("cancelled")
        raise


class Hangs(Workflow):
    async def handle(self, timeout: float | None) -> None:
        await hangs.options(timeout=timeout)()


@pytest.mark.parametrize("kind", KINDS, ids=repr)
async def test_called_outside_a_workflow_a_wrapped_activity_returns_its_result(kind):
    assert await kind(DAY) == DAY


class Passes(Interceptor):
    async def activity(self, call, proceed):
        return await proceed()


@pytest.mark.parametrize("interceptors", [(), [Passes()]], ids=["bare", "intercepted"])
async def test_a_wrapped_activity_runs_and_is_stopped_by_a_cancel_or_a_timeout(
    space, client, interceptors
):
    HEARD.clear()
    async with space.worker(EveryKind, Hangs, *KINDS, interceptors=interceptors):
        assert await (await client.start(EveryKind)).result() == [29] * len(KINDS) * 2

        run = await client.start(Hangs, None)
        await until(lambda: HEARD)
        await run.cancel()
        await until(lambda: HEARD == ["began", "cancelled"])

        with pytest.raises(RunFailedError, match="timeout"):
            await (await client.start(Hangs, 0.05)).result()
        await until(lambda: HEARD.count("began") == HEARD.count("cancelled"))
