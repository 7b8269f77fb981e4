import asyncio
from decimal import Decimal

import pytest

from driftway.client import RunFailedError
from driftway.workflow import current_activity
from examples import order_saga
from examples.order_saga import Order, PlaceOrder

ORDER = Order("o-1", Decimal(30), "1 Quay")
UNDONE = ["reserve_stock", "charge", "ship", "refund", "release_stock"]


@pytest.fixture
async def env(workflow_env):
    await workflow_env.deploy(order_saga)
    return workflow_env


async def steps_of(run):
    return [item.event.name for item in await run.history() if item.type == "ActivityScheduled"]


async def test_an_order_that_ships_undoes_nothing(env):
    run = await env.client.start(PlaceOrder, ORDER)
    assert await run.result() == "parcel-o-1"
    assert await steps_of(run) == ["reserve_stock", "charge", "ship"]


async def test_a_failure_is_undone_newest_first_however_long_the_refund_takes(env):
    def slow_refund(order):
        if current_activity().attempt < 8:
            raise OSError("The bank is closed")

    env.replace(order_saga.refund, slow_refund)
    run = await env.client.start(PlaceOrder, Order("o-2", Decimal(45), " "))
    with pytest.raises(RunFailedError, match="no address"):
        await run.result()
    assert await steps_of(run) == UNDONE
    assert (await run.describe()).undo_failures == []


async def test_an_order_that_is_cancelled_while_it_ships_is_undone(env):
    shipping = asyncio.Event()

    async def stuck(order):
        shipping.set()
        await asyncio.Event().wait()

    env.replace(order_saga.ship, stuck)
    run = await env.client.start(PlaceOrder, ORDER)
    await shipping.wait()
    await run.cancel("Ordered by mistake")
    with pytest.raises(RunFailedError, match="cancelled: Ordered by mistake"):
        await run.result()
    assert await steps_of(run) == UNDONE
