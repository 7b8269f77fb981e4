from datetime import timedelta
from decimal import Decimal
from unittest.mock import AsyncMock

from examples import subscription
from examples.subscription import PERIOD, Account, Subscription

HALF = PERIOD / 2


async def test_it_renews_for_years_and_each_run_has_a_short_history(workflow_env):
    await workflow_env.deploy(subscription)
    run = await workflow_env.client.start(Subscription, Account("c-1", Decimal(10)))
    await workflow_env.sleep(11 * PERIOD + HALF)
    await run.signal(Subscription.change_price, Decimal(12))
    await workflow_env.sleep(13 * PERIOD)
    expected = Account("c-1", Decimal(12), periods=25, paid=Decimal(12 * 10 + 13 * 12))
    assert await run.query(Subscription.statement) == expected
    await run.signal(Subscription.unsubscribe)
    assert await run.result() == expected
    assert (await run.describe()).generation == 2
    assert [item.type for item in await run.history()].count("TimerStarted") == 1


async def test_a_card_that_fails_on_four_days_ends_it(workflow_env):
    charge = AsyncMock(side_effect=["receipt", *[OSError("Declined")] * 4])
    close = AsyncMock(return_value=None)
    fakes = {"take_payment": charge, "close_account": close}
    await workflow_env.deploy(subscription, replace=fakes)
    began = await workflow_env.now()
    run = await workflow_env.client.start(Subscription, Account("c-1", Decimal(10)))
    assert (await run.result()).paid == 10
    close.assert_awaited_once_with("c-1", "the payment failed")
    assert (await workflow_env.now() - began).days == (PERIOD + timedelta(days=3)).days
