"""Durable pydantic-ai agents: in a workflow, model requests and tool calls are activities.

```python
agent = Agent("openai:gpt-5", name="support", capabilities=[Durability()])


class Support(AgentWorkflow):
    async def handle(self, question: str) -> str:
        return (await agent.run(question)).output
```
"""

from importlib.util import find_spec

from driftway.model.errors import UsageError

if find_spec("pydantic_ai") is None:
    raise UsageError("Durable agents need pydantic-ai. Install driftway[pydantic-ai].")

from driftway.extras.pydantic_ai.durability import Durability
from driftway.extras.pydantic_ai.waits import AgentWorkflow, Approval

__all__ = ["AgentWorkflow", "Approval", "Durability"]
