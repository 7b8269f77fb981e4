"""How much work wants a worker. Autoscalers call the same SQL function."""

from typing import Final, Literal

from msgspec import Struct

from driftway.store.database import Database

COUNTED: Final = 100_000
"""For callers that ask all the time: how far one workflow's or activity's backlog is counted."""


class Demand(Struct, frozen=True):
    """One workflow or activity that has open work on one queue and marker."""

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


async def read(database: Database, most: int | None = None) -> list[Demand]:
    return [Demand(*row) for row in await database.fetch(_DEMAND, most)]
