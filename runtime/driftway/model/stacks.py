"""Where each task of a run is waiting, as a worker reports it."""

from datetime import datetime
from typing import Final

from msgspec import Struct

from driftway.model.status import Block

STACK_QUERY: Final = "driftway:stack"
"""The name of the built-in query that returns a `Stack`."""


class StackFrame(Struct, frozen=True):
    """One call in the workflow's own code."""

    location: str
    """`file:line`."""
    function: str
    source: str
    """The lines of the expression at which it waits. Empty if the worker has no source."""


class TaskStack(Struct, frozen=True):
    """The body of a run, a running handler, or a task that one of them created."""

    name: str
    waiting_for: str
    frames: list[StackFrame]
    """The outermost first."""
    times_out_at: datetime | None = None
    """The earliest deadline of the timeouts around the wait."""


class Stack(Struct, frozen=True):
    """What `Run.stack` returns. A run that has closed, or has had no turn, has no tasks.

    ```python
    for task in (await run.stack()).tasks:
        print(task.name, task.waiting_for, task.frames[-1].location)
    ```
    """

    tasks: list[TaskStack] = []
    omitted: int = 0
    """How many more tasks there are, beyond the limit."""
    block: Block | None = None
    """Why the run is blocked, or why no worker can replay its history."""
    replayed: bool = True
    """False if `block` stopped the replay, so that the tasks are as they were at that point."""
    versions: dict[str, int | None] = {}
    """The run's version of each change in the worker's code, or None if it has not reached it."""
