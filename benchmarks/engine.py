"""What an engine must offer to be timed, and how its worker is started."""

import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol

Order = dict[str, Any]
Goal = Literal["throughput", "latency"]
"""What an engine is tuned for. Driftway runs on its defaults for both."""

ORDER: Order = {"n": 0, "customer": "c-12345", "amount": 19.99, "tags": ["a", "b"]}


def count_up(order: Order) -> Order:
    """The work of every activity."""
    return {**order, "n": order["n"] + 1}


class Engine(Protocol):
    """Each call starts one workflow, waits for it, and gives a count that the caller checks."""

    async def in_sequence(self, steps: int) -> int: ...

    async def at_once(self, width: int) -> int: ...

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        """Start a workflow that waits. The returned call signals it and gives its result."""


@contextmanager
def worker(*arguments: str, **variables: str) -> Iterator[None]:
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield
        finally:
            process.terminate()
