"""Everything that workflow and activity code imports.

```python
from driftway.workflow import Workflow, activity


@activity
async def greet(name: str) -> str:
    return f"Hello, {name}"


class Greet(Workflow):
    async def handle(self, name: str) -> str:
        return await greet(name)
```
"""

from driftway.model.changes import DEFAULT_VERSION
from driftway.model.errors import NondeterminismError, VersionNotSupportedError
from driftway.model.failures import ActivityError, ApplicationError, ChildError, SendError
from driftway.model.payloads.converters import register_converter
from driftway.model.payloads.upcasts import upcast
from driftway.model.retry import Retry
from driftway.workflow.activities import Activity, activity
from driftway.workflow.attempt import Attempt, current_activity
from driftway.workflow.blobs import Blob
from driftway.workflow.calls import (
    child,
    continue_as_new,
    emit,
    info,
    now,
    random,
    set_attributes,
    side_effect,
    sleep,
    uuid4,
    wait_condition,
)
from driftway.workflow.declare import Workflow, query, signal, update
from driftway.workflow.logs import logger
from driftway.workflow.resources import Lifespan, lifespan
from driftway.workflow.runtime import Info
from driftway.workflow.saga import Saga
from driftway.workflow.sending import cancel_run, signal_run
from driftway.workflow.versions import deprecate_patch, get_version, patched

__all__ = [
    "DEFAULT_VERSION",
    "Activity",
    "ActivityError",
    "ApplicationError",
    "Attempt",
    "Blob",
    "ChildError",
    "Info",
    "Lifespan",
    "NondeterminismError",
    "Retry",
    "Saga",
    "SendError",
    "VersionNotSupportedError",
    "Workflow",
    "activity",
    "cancel_run",
    "child",
    "continue_as_new",
    "current_activity",
    "deprecate_patch",
    "emit",
    "get_version",
    "info",
    "lifespan",
    "logger",
    "now",
    "patched",
    "query",
    "random",
    "register_converter",
    "set_attributes",
    "side_effect",
    "signal",
    "signal_run",
    "sleep",
    "upcast",
    "update",
    "uuid4",
    "wait_condition",
]
