"""An approval with a reminder, an escalation and a deadline."""

from dataclasses import dataclass

from benchmarks.edits.world import effect
from driftway.workflow import Workflow, activity, query, signal, sleep, wait_condition

AUTOMATIC_LIMIT = 50


@dataclass
class Claim:
    employee: str
    amount: int
    manager: str = "duty-manager"
    memo: str | None = None


@dataclass
class Decision:
    approved: bool = False
    by: str = ""
    comment: str | None = None


@activity
async def notify(person: str, text: str) -> None:
    await effect("notify", person, text)


@activity
async def reimburse(employee: str, amount: int, method: str = "payroll") -> None:
    await effect("reimburse", employee, amount, method)


class ExpenseApproval(Workflow):
    def __init__(self) -> None:
        self.decision: Decision | None = None
        self.stage = "new"

    @signal
    def decide(self, decision: Decision) -> None:
        self.decision = decision

    @query
    def progress(self) -> str:
        return self.stage

    async def handle(self, claim: Claim) -> str:
        if claim.amount <= AUTOMATIC_LIMIT:
            await sleep(43200)
            await reimburse(claim.employee, claim.amount)
            return "automatic"
        await notify(claim.manager, f"Please review the claim of {claim.employee}")
        self.stage = "review"
        try:
            await wait_condition(lambda: self.decision is not None, timeout=172800)
        except TimeoutError:
            self.stage = "escalated"
            await notify("director", "A claim has waited for too long")
            try:
                await wait_condition(lambda: self.decision is not None, timeout=432000)
            except TimeoutError:
                await notify(claim.employee, "Your claim has expired")
                return "expired"
        decision = self.decision
        if not decision.approved:
            await notify(claim.employee, f"Your claim was declined: {decision.comment}")
            return "declined"
        await reimburse(claim.employee, claim.amount)
        await notify(claim.employee, f"Your claim was approved by {decision.by}")
        return "paid"
