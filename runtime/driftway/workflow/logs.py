"""A logger for workflow code that is silent on replay."""

import logging
from collections.abc import MutableMapping
from typing import Any

from driftway.model.log import keep_enabled
from driftway.workflow.runtime import FINALIZING, running


class _WorkflowLogger(logging.LoggerAdapter[logging.Logger]):
    def isEnabledFor(self, level: int) -> bool:
        keep_enabled(self.logger)
        runtime = running()
        silent = FINALIZING.get() if runtime is None else not runtime.live
        return not silent and super().isEnabledFor(level)

    def process(
        self, msg: Any, kwargs: MutableMapping[str, Any]
    ) -> tuple[Any, MutableMapping[str, Any]]:
        if runtime := running():
            run = runtime.info()
            about = {"workflow_id": run.id, "workflow_type": run.type}
            kwargs["extra"] = about | dict(kwargs.get("extra") or {})
        return msg, kwargs


logger: logging.LoggerAdapter[logging.Logger] = _WorkflowLogger(
    logging.getLogger("driftway.workflow")
)
"""A standard logger that is silent on replay, and adds the workflow id and type to each record.

```python
logger.info("Charged %s", order.id)
```
"""
