"""A billing loop that continues as new, with a plan that is an enum."""

import enum
from dataclasses import dataclass

from benchmarks.edits.world import effect
from driftway.workflow import Workflow, activity, continue_as_new, signal, sleep

BASIC_CENTS = 900
TEAM_CENTS = 2900


class Plan(enum.Enum):
    BASIC = "basic"
    TEAM = "team"


@dataclass
class Account:
    customer: str
    plan: Plan = Plan.BASIC
    seats: int = 1


@activity
async def bill(customer: str, cents: int) -> int:
    await effect("bill", customer, cents)
    return cents


@activity
async def send_statement(customer: str, text: str) -> None:
    await effect("statement", customer, text)


class Subscription(Workflow):
    def __init__(self) -> None:
        self.next_plan: Plan | None = None
        self.stopped = False

    @signal
    def change_plan(self, plan: Plan) -> None:
        self.next_plan = plan

    @signal
    def stop(self) -> None:
        self.stopped = True

    async def handle(self, account: Account, paid: int = 0) -> int:
        for _ in range(2):
            price = TEAM_CENTS if account.plan is Plan.TEAM else BASIC_CENTS
            paid += await bill(account.customer, price * account.seats)
            await sleep(1296000)
            if self.next_plan is not None:
                account.plan = self.next_plan
            if self.stopped:
                await send_statement(account.customer, "We are sorry to see you go")
                return paid
        await send_statement(account.customer, "Here is your statement")
        if not self.stopped:
            continue_as_new(account, paid)
        return paid
