"""An expense waits for a decision, with a reminder every two days, and expires after a week.

Run one expense, with time skipped:

    python examples/approval.py

Or serve it with `dw dev examples/approval.py`, and in another terminal:

    dw workflow:start ApproveExpense '{"owner": "sales", "amount": "420.50"}' --id exp-1
    dw workflow:query exp-1 status
    dw workflow:update exp-1 decide '{"by": "finance", "approved": true}'
    dw workflow:result exp-1
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from driftway.workflow import Workflow, activity, query, sleep, update, wait_condition

REMIND_EVERY = timedelta(days=2)
TIME_TO_DECIDE = timedelta(days=7)

Status = Literal["waiting", "approved", "rejected", "expired"]


@dataclass
class Expense:
    owner: str
    amount: Decimal


@dataclass
class Decision:
    by: str
    approved: bool


@activity
async def ask_approvers(expense: Expense) -> None:
    print(f"Please decide on {expense.amount} for {expense.owner}")


@activity
async def reimburse(expense: Expense) -> None:
    print(f"Paid {expense.amount} to {expense.owner}")


class ApproveExpense(Workflow):
    def __init__(self) -> None:
        self.owner = ""
        self.state: Status = "waiting"

    @query
    def status(self) -> Status:
        return self.state

    # This is an update, not a signal, so the approver learns whether the decision was accepted.
    @update
    def decide(self, decision: Decision) -> Status:
        self.state = "approved" if decision.approved else "rejected"
        return self.state

    @decide.validator
    def check_decision(self, decision: Decision) -> None:
        if self.state != "waiting":
            raise ValueError(f"The expense is already {self.state}.")
        if decision.by == self.owner:
            raise ValueError("Nobody may decide on their own expense.")

    async def handle(self, expense: Expense) -> Status:
        self.owner = expense.owner
        asking = asyncio.create_task(self.keep_asking(expense))
        try:
            await wait_condition(lambda: self.state != "waiting", timeout=TIME_TO_DECIDE)
        except TimeoutError:
            self.state = "expired"
        asking.cancel()
        if self.state == "approved":
            await reimburse(expense)
        return self.state

    async def keep_asking(self, expense: Expense) -> None:
        while True:
            await ask_approvers(expense)
            await sleep(REMIND_EVERY)


async def main() -> None:
    from driftway.testing import WorkflowEnvironment

    async with WorkflowEnvironment(ApproveExpense) as env:
        run = await env.client.start(ApproveExpense, Expense("sales", Decimal("420.50")))
        await env.sleep(timedelta(days=3))
        await run.update(ApproveExpense.decide, Decision(by="finance", approved=True))
        print("The expense was", await run.result())


if __name__ == "__main__":
    asyncio.run(main())
