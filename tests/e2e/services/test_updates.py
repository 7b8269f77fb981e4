import asyncio

import pytest

from driftway.client import (
    RunClosedError,
    RunNotFoundError,
    SyncClient,
    UpdateFailedError,
    UpdateNotFoundError,
    UpdateRefusedError,
)
from driftway.testing import WorkflowEnvironment
from driftway.workflow import ApplicationError, Workflow, signal, sleep, update, wait_condition


class Refunds(Workflow):
    def __init__(self) -> None:
        self.approved: set[int] = set()

    @update
    async def refund(self, amount: int) -> tuple[int, str]:
        if amount > 100:
            raise ApplicationError("Too much")
        await wait_condition(lambda: amount in self.approved)
        return amount, "EUR"

    @refund.validator
    def check(self, amount: int) -> None:
        if amount < 1:
            raise ValueError("Too little")

    @update
    async def cool_off(self) -> str:
        await sleep(86400)
        return "done"

    @signal
    def approve(self, amount: int) -> None:
        self.approved.add(amount)

    async def handle(self) -> None:
        await wait_condition(lambda: False)


async def test_an_update_is_accepted_first_and_its_result_fetched_later(space, client):
    run = await client.start(Refunds, id="order")
    with pytest.raises(TimeoutError, match="message id 'a'"):  # Stored is not yet accepted.
        await run.start_update(Refunds.refund, 5, message_id="a", timeout=0.05)
    async with space.worker(Refunds), space.client() as other:
        first = await run.start_update(Refunds.refund, 5, message_id="a")
        second = await run.start_update("refund", 6)
        with pytest.raises(TimeoutError, match="no answer yet"):
            await first.result(timeout=0.05)
        waiting = asyncio.create_task(other.run("order").get_update("a", Refunds.refund).result())
        await run.signal(Refunds.approve, 5, message_id="a signal")
        assert await waiting == await first.result() == (5, "EUR")

        with pytest.raises(UpdateRefusedError, match="Too little"):
            await run.start_update(Refunds.refund, 0)
        failing = await run.start_update(Refunds.refund, 101)
        with pytest.raises(UpdateFailedError, match="'refund' failed"):
            await failing.result()
        for id in "unknown", "a signal":
            with pytest.raises(UpdateNotFoundError):
                await run.get_update(id).result()
        with pytest.raises(RunNotFoundError):
            await client.run("other").get_update("a").result()

        await run.terminate()
        with pytest.raises(RunClosedError):
            await second.result()
    with SyncClient(**space.options) as sync:
        again = sync.run("order").start_update("refund", 5, message_id="a")
        assert again.result() == sync.run("order").get_update("a").result() == [5, "EUR"]


async def test_the_test_kit_skips_time_for_a_result_but_not_for_acceptance(shared_servers):
    async with WorkflowEnvironment(Refunds, servers=shared_servers) as env:
        run, before = await env.client.start(Refunds), await env.now()
        update = await run.start_update(Refunds.cool_off)
        assert (await env.now() - before).days == 0
        assert await update.result() == "done"
