"""pydantic-ai's own suite for durable engines, on a real worker, with the harness's cases too."""

from contextlib import AsyncExitStack
from typing import ClassVar

import pytest
from pydantic_ai import UserError
from pydantic_ai.durable_exec.conformance import EngineRun, Support
from pydantic_ai_harness.conformance import HarnessDurableEngineSuite

from driftway.extras.pydantic_ai import AgentWorkflow, Durability
from driftway.model.events import ActivityCompleted, ActivityFailed, ActivityScheduled
from driftway.workflow import sleep
from tests.agents.support import result_of

pytestmark = pytest.mark.long


def workflow_of(agent):
    class RunAgent(AgentWorkflow):
        async def handle(self, prompt: str) -> tuple[bool, str]:
            try:
                outcome = True, (await agent.run(prompt)).output
            except UserError as error:
                outcome = False, str(error)
            await sleep(0.001)  # One more turn, so that a reset can keep all of the agent's work.
            return outcome

    return RunAgent


class Engine:
    """Recovers a run by resetting it: a new run then replays the kept turns from the start."""

    name = "Driftway"

    def __init__(self, space, client, stack, stream):
        self.stream = stream
        self.space, self.client, self.stack = space, client, stack

    def durability(self):
        return Durability(stream=self.stream)

    async def run(self, agent, prompt):
        workflow = workflow_of(agent)
        await self.stack.enter_async_context(self.space.worker(workflow))
        self.started = await self.client.start(workflow, prompt)
        return await self._record()

    async def recover(self, run, *, after=None):
        await self.started.reset(self.last_turn - 1 if after is None else self.turns[after - 1])
        return await self._record()

    async def _record(self):
        answered, text = await result_of(self.started)
        record = EngineRun(self.started.id, text if answered else UserError(text))
        names, self.turns = {}, []
        turns = (await self.started.export()).turns
        self.last_turn = len(turns)
        for number, turn in enumerate(turns, 1):
            for event in turn.events:
                if isinstance(event, ActivityScheduled):
                    names[event.step] = event.name.partition("__")[2]
                elif isinstance(event, ActivityCompleted):
                    record.units.append(names[event.step])
                    self.turns.append(number)
                elif isinstance(event, ActivityFailed):
                    record.failed.append(names[event.step])
        return record


class TestDriftway(HarnessDurableEngineSuite):
    # These capabilities refuse every engine whose steps may run in another process, Temporal too.
    support: ClassVar = {
        name: Support("refused", "it keeps live state", match="does not support durable execution")
        for name in ("IPythonCodeMode", "Timers")
    }

    def expected_requests(self, name):
        # It looks for mail before each of its three model requests, and once at the end.
        return {"peers.take": 4, "peers.send": 1} if name == "Peers" else None

    @pytest.fixture
    async def engine(self, request, space, client):
        stream = "concurrent_units" not in request.node.name  # That cell's model cannot stream.
        async with AsyncExitStack() as stack:
            yield Engine(space, client, stack, stream)
