"""Claim poison candidates, and record which one a worker is running in isolation."""

from typing import Literal

from msgspec import Struct

from driftway.store.database import Database


class PoisonCandidate(Struct, frozen=True):
    """A run or task that has been through at least `CRASH_THRESHOLD` worker crashes."""

    kind: Literal["run", "task"]
    key: str
    """The run's id, or the task's key."""
    crashes: int
    crashed_in_isolation: bool


_CLAIM = "SELECT * FROM driftway.claim_poison_candidate($1, $2)"
_SET_ISOLATED = "UPDATE driftway.workers SET trial = $2, alone = $3 WHERE id = $1"


async def claim(database: Database, worker: str, seconds: float) -> PoisonCandidate | None:
    """Claim one candidate. A task is leased; a run is hidden from other workers for `seconds`."""
    rows = await database.fetch(_CLAIM, worker, seconds)
    return PoisonCandidate(*rows[0]) if rows else None


async def begin_isolation(database: Database, worker: str, key: str, alone: bool) -> None:
    """Record which candidate is at fault if the worker dies, and whether it runs alone."""
    await database.fetch(_SET_ISOLATED, worker, key, alone)


async def end_isolation(database: Database, worker: str) -> None:
    await database.fetch(_SET_ISOLATED, worker, None, False)
