"""The build that is live at first."""

from driftway.workflow import wait_condition
from tests.e2e.faults.flows import *  # noqa: F403
from tests.e2e.faults.flows import Gate, quick


class Approval(Gate):
    async def handle(self, wait: bool) -> int:
        token = await quick("")
        await wait_condition(lambda: self.approved or not wait)
        await quick(token)
        return 1
