"""Approving a publication: hold a slot, wait for a decision, and publish.

To try it, save this as approval.py, run `dw dev approval`, and in another terminal:

    dw workflow:start ApprovePublication '{"id": "pub-1", "title": "Tide tables"}' --id pub-1
    dw workflow:signal pub-1 decide '{"approved": true}'
    dw workflow:result pub-1
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from driftway.workflow import (
    ApplicationError,
    Retry,
    Saga,
    Workflow,
    activity,
    query,
    signal,
    wait_condition,
)

TIME_TO_DECIDE = timedelta(days=7)


@dataclass
class Submission:
    id: str
    title: str


@dataclass
class Decision:
    approved: bool


# Activities are where your own systems are called. Each may run more than once.


@activity(retry=Retry(max_attempts=5), timeout=30)
async def reserve_slot(submission: Submission) -> str:
    return f"slot-{submission.id}"


@activity
async def release_slot(submission_id: str) -> str:
    return f"released slot-{submission_id}"


@activity
async def publish(submission: Submission, slot: str) -> str:
    return f"published in {slot}"


class ApprovePublication(Workflow):
    def __init__(self) -> None:
        self.decision: Decision | None = None

    @signal
    def decide(self, decision: Decision) -> None:
        self.decision = decision

    @query
    def status(self) -> str:
        return "waiting" if self.decision is None else "decided"

    async def handle(self, submission: Submission) -> str:
        async with Saga() as saga:
            saga.undo(release_slot, submission.id)  # Runs on a failure, a timeout or a cancel.
            slot = await reserve_slot(submission)
            async with asyncio.timeout(TIME_TO_DECIDE.total_seconds()):
                await wait_condition(lambda: self.decision is not None)
            if self.decision != Decision(approved=True):
                raise ApplicationError("The submission was turned down.")
            return await publish(submission, slot)
