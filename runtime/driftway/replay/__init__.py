"""(definition, history, inputs) -> commands. No I/O and no clock."""

from driftway.replay.execution import CancelMissed, Execution
from driftway.replay.faults import Blocked
from driftway.replay.versions import Deployment

__all__ = ["Blocked", "CancelMissed", "Deployment", "Execution"]
