"""Count the work that needs a worker, with the SQL function that autoscalers call."""

from typing import Final, Literal

from msgspec import Struct

from driftway.store.database import Database

COUNT_LIMIT: Final = 100_000
"""Where callers that poll stop counting one workflow's or activity's backlog."""


class Demand(Struct, frozen=True):
    """The open work of one workflow or activity, on one queue and compatibility marker."""

    queue: str
    marker: str
    kind: Literal["workflow", "activity"]
    name: str
    ready: int
    running: int
    soon: int
    """Timers, ticks, retries and timeouts that are due within a minute."""
    total: int
    blocked: int
    age: float
    """Seconds for which the oldest ready work has been overdue."""


_DEMAND = """
SELECT queue, marker, kind, name, ready, running, soon, total, blocked, age
FROM driftway.demand(_most => $1)
"""


async def read(database: Database, limit: int | None = None) -> list[Demand]:
    return [Demand(*row) for row in await database.fetch(_DEMAND, limit)]
