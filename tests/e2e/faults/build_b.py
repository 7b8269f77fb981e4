"""The build that is promoted midway. Build a cannot replay a run that took its patch."""

from driftway.workflow import patched, wait_condition
from tests.e2e.faults.flows import *  # noqa: F403
from tests.e2e.faults.flows import Gate, plain, quick


class Approval(Gate):
    async def handle(self, wait: bool) -> int:
        token = await quick("")
        await wait_condition(lambda: self.approved or not wait)
        if patched("second-look"):
            token = await plain(token)
        await quick(token)
        return 1
