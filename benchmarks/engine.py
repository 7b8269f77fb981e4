"""The interface that each benchmarked engine implements, and helpers to start its processes."""

import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Protocol

Order = dict[str, Any]
Process = subprocess.Popen[bytes]
Goal = Literal["throughput", "latency", "routing"]
"""What an engine is set up for: with "routing", a second worker runs every activity.

Driftway runs on its defaults for all three.
"""

ORDER: Order = {"n": 0, "customer": "c-12345", "amount": 19.99, "tags": ["a", "b"]}
_STOP_SECONDS = 10


def count_up(order: Order) -> Order:
    """The work of every activity."""
    return {**order, "n": order["n"] + 1}


class Engine(Protocol):
    """Each call starts one workflow, waits for it, and returns a count that the caller checks."""

    pids: dict[str, int]
    """The process ids of its "worker", and of its "server" if it has its own."""

    async def in_sequence(self, steps: int) -> int: ...

    async def at_once(self, width: int) -> int: ...

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        """Start a workflow that waits. The returned call signals it and gives its result."""


class Replaying(Engine, Protocol):
    async def recorded(self, steps: int) -> Callable[[], Awaitable[int]]:
        """Finish a workflow. The returned call replays its history and counts the activities."""


def result_pause(goal: Goal, steps: int) -> float:
    """Return how often a client may poll for a result without slowing its worker, in seconds."""
    if goal == "throughput":
        return 0.02
    return 0.001 if steps < 100 else 0.01


@contextmanager
def process(*command: str | Path, **variables: str) -> Iterator[Process]:
    """Run a program until the block ends."""
    with subprocess.Popen(
        command, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as child:
        try:
            yield child
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_STOP_SECONDS)
            child.kill()


def worker(*arguments: str, **variables: str) -> AbstractContextManager[Process]:
    return process(sys.executable, "-m", *arguments, **variables)


def clear_settings() -> None:
    """Remove DW_* variables, so that Driftway is timed on its defaults."""
    for name in [name for name in os.environ if name.startswith("DW_")]:
        del os.environ[name]
