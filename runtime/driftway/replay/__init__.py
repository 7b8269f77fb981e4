"""Runs workflow code: a definition, a history and new inputs go in, and events come out.

This package does no I/O and reads no clock. Workers, queries and release checks all use it through
`Execution`. Each module below imports only those that are listed after it.

    execution        the turn function, and the package's interface
    task_stacks      where each task waits, for operators
    closing          when a run whose body has ended may close
    handlers         delivery of signals and updates
    runtime          the calls that workflow code makes
    lifecycle        a run's start, cancellation and exit
    process          patches the process when its first workflow runs, with:
      guards/          checks that stop nondeterministic calls
      asyncio_compat/  asyncio functions that behave the same on every Python
    commands/        activities, children, timers and side effects, matched against history
    loop/            the deterministic event loop
    state            the facts about a run that all of the above read
"""

from driftway.replay.blocks import Blocked
from driftway.replay.commands.arguments import show_call
from driftway.replay.commands.matching import Difference
from driftway.replay.execution import CancelMissed, Execution
from driftway.replay.loop.finalizers import is_collector_callback
from driftway.replay.versions import Deployment

__all__ = [
    "Blocked",
    "CancelMissed",
    "Deployment",
    "Difference",
    "Execution",
    "is_collector_callback",
    "show_call",
]
