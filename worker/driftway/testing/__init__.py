"""Test workflows on the real engine with time skipping, or replay exported histories.

```python
async def test_order(workflow_env):
    await workflow_env.deploy(orders)
    run = await workflow_env.client.start(orders.Order, "o-1")
    assert await run.result() == "shipped"
```
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftway.testing.environment import WorkflowEnvironment
    from driftway.testing.replaying import replay

__all__ = ["WorkflowEnvironment", "replay"]

_MODULES = {"WorkflowEnvironment": "environment", "replay": "replaying"}


def __getattr__(name: str) -> object:
    # Import on first use: pytest imports this package in every project, to load its plugin.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
