"""A subscription renews every 30 days for years. It continues as new every twelve renewals.

Run three years of renewals, with time skipped:

    python examples/subscription.py

Or serve it with `dw dev examples/subscription.py`, and in another terminal:

    dw workflow:start Subscription '{"customer": "c-1", "price": "9.90"}' --id sub-c-1
    dw workflow:signal sub-c-1 change_price '"12.50"'
    dw workflow:query sub-c-1 statement
    dw workflow:signal sub-c-1 unsubscribe
"""

import asyncio
import contextlib
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from driftway.workflow import (
    ActivityError,
    Retry,
    Workflow,
    activity,
    continue_as_new,
    current_activity,
    query,
    signal,
    wait_condition,
)

PERIOD = timedelta(days=30)
PERIODS_PER_RUN = 12


@dataclass
class Account:
    """The state that each run passes to the next when it continues as new."""

    customer: str
    price: Decimal
    periods: int = 0
    paid: Decimal = Decimal(0)


@activity(retry=Retry(max_attempts=4, initial_delay=timedelta(days=1), backoff=1), timeout=30)
async def take_payment(customer: str, price: Decimal) -> str:
    # Give this key to the payment service, so that an attempt that runs twice charges once.
    return f"receipt-{current_activity().idempotency_key}"


@activity
async def close_account(customer: str, reason: str) -> None:
    print(f"Closed {customer}: {reason}")


class Subscription(Workflow):
    account: Account

    def __init__(self) -> None:
        self.leaving = False

    @signal
    def change_price(self, price: Decimal) -> None:
        self.account.price = price

    @signal
    def unsubscribe(self) -> None:
        self.leaving = True

    @query
    def statement(self) -> Account:
        return self.account

    async def handle(self, account: Account) -> Account:
        self.account = account
        for _ in range(PERIODS_PER_RUN):
            price = account.price  # A signal may change it while the charge is under way.
            try:
                await take_payment(account.customer, price)
            except ActivityError:
                return await self.close("the payment failed")
            account.periods += 1
            account.paid += price
            with contextlib.suppress(TimeoutError):
                await wait_condition(lambda: self.leaving, timeout=PERIOD)
            if self.leaving:
                return await self.close("unsubscribed")
        return continue_as_new(account)

    async def close(self, reason: str) -> Account:
        await close_account(self.account.customer, reason)
        return self.account


async def main() -> None:
    from driftway.testing import WorkflowEnvironment

    async with WorkflowEnvironment(Subscription) as env:
        run = await env.client.start(Subscription, Account("c-1", Decimal("9.90")))
        await env.sleep(timedelta(days=365))
        await run.signal(Subscription.change_price, Decimal("12.50"))
        await env.sleep(timedelta(days=2 * 365))
        await run.signal(Subscription.unsubscribe)
        account = await run.result()
        runs = (await run.describe()).generation + 1
        print(f"Paid {account.paid} for {account.periods} periods, over {runs} runs")


if __name__ == "__main__":
    asyncio.run(main())
