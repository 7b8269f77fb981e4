import asyncio

import pytest
from msgspec.structs import replace

from driftway.client import UsageError
from driftway.workflow import Workflow, activity, child, sleep, wait_condition
from tests.space import signal_unchecked, until


@activity(queue="unserved")
async def stranded(number: int) -> None: ...


class Idle(Workflow):
    async def handle(self) -> None:
        await wait_condition(lambda: False)


class Crowded(Workflow):
    async def handle(self) -> None:
        steps = [sleep(3600 * hours) for hours in (3, 2, 1)]
        steps += [stranded(number) for number in range(3)]
        await asyncio.gather(*steps, *(child(Idle) for _ in range(3)))


async def test_a_limit_shortens_the_lists_and_changes_nothing_else(space):
    async with space.worker(Crowded, Idle, queues=["default"]), space.client() as client:
        run = await client.start(Crowded)
        for number in range(3):
            await signal_unchecked(client, run.id, "unknown", number)

        async def all_rejected():
            return len((await run.describe()).rejected_messages) == 3

        await until(all_rejected)
        whole, roomy, short = [await run.describe(limit=limit) for limit in (None, 2**63 - 1, 2)]
        with pytest.raises(UsageError, match="1 or more"):
            await run.describe(limit=0)

    soonest = whole.pending_timers[::-1]
    assert len(soonest) == len(whole.pending_activities) == len(whole.pending_children) == 3
    assert whole.truncated == [] and whole.waiting_for_compatible_worker
    assert sorted(roomy.waiting_for) == sorted(whole.waiting_for)
    assert roomy == replace(whole, pending_timers=soonest, waiting_for=roomy.waiting_for)
    shortened = {
        "pending_activities": whole.pending_activities[:2],
        "pending_children": whole.pending_children[:2],
        "pending_timers": soonest[:2],
        "rejected_messages": whole.rejected_messages[-2:],
        "timeline": whole.timeline[-2:],
    }
    assert short.waiting_for[-1] == "more"
    assert short == replace(
        whole, **shortened, truncated=list(shortened), waiting_for=short.waiting_for
    )
