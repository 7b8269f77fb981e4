"""Find and claim poison candidates, record which are in isolation, and take blame back."""

from collections.abc import Sequence
from typing import Literal

import anyio
from msgspec import Struct

from driftway.store.database import Database
from driftway.store.results import call

_RETRACT_TRIES = 20
_RETRACT_PAUSE_SECONDS = 0.05


class PoisonCandidate(Struct, frozen=True):
    """A run or task that has been through at least `CRASH_THRESHOLD` worker crashes."""

    kind: Literal["run", "task"]
    key: str
    """The run's id, or the task's key."""
    queue: str
    name: str
    """The workflow type, or the activity's name."""
    crashes: int
    crashed_by_itself: bool
    """Whether a worker has died while this was the only candidate in isolation."""
    crash_group: int | None
    """The size of the last group in which it was isolated when its worker died."""


_CANDIDATES = "SELECT * FROM driftway.poison_candidates($1, $2)"
_CLAIM_TASKS = "SELECT * FROM driftway.claim_poison_tasks($1, $2)"
_CLAIM_RUNS = "SELECT * FROM driftway.claim_poison_runs($1, $2)"
_BEGIN = """
UPDATE driftway.workers
SET isolated = $2, alone = $3,
    trial = CASE WHEN cardinality($2::text[]) = 1 THEN ($2::text[])[1] END
WHERE id = $1
"""
_END = "SELECT driftway.end_isolation($1, $2)"
_CLEAR = "SELECT driftway.clear_suspicion($1, $2)"
_RETRACT = "SELECT * FROM driftway.retract_crash($1)"


async def candidates(database: Database, worker: str, count: int) -> list[PoisonCandidate]:
    """Return up to `count` due runs that the worker serves, and as many tasks of each queue."""
    return [PoisonCandidate(*row) for row in await database.fetch(_CANDIDATES, worker, count)]


async def claim_tasks(database: Database, worker: str, keys: Sequence[str]) -> list[str]:
    """Lease those of the candidates that are free and within their limits. Return their keys."""
    return [key for (key,) in await database.fetch(_CLAIM_TASKS, worker, keys)]


async def claim_runs(database: Database, runs: Sequence[str], seconds: float) -> list[str]:
    """Hide the candidates from other workers for `seconds`. Return those that were still free."""
    return [run for (run,) in await database.fetch(_CLAIM_RUNS, runs, seconds)]


async def begin_isolation(
    database: Database, worker: str, keys: Sequence[str], alone: bool
) -> None:
    """Record which candidates are at fault if the worker dies, and whether they run alone."""
    await database.fetch(_BEGIN, worker, keys, alone)


async def end_isolation(database: Database, worker: str, runs: Sequence[str]) -> None:
    """Record that the worker has survived its group. `runs` are the runs in that group."""
    await database.fetch(_END, worker, runs)


async def clear_suspicion(database: Database, worker: str, keys: Sequence[str]) -> None:
    """Forget the crashes that these tasks of the worker have been through."""
    await database.fetch(_CLEAR, worker, keys)


async def retract_crash(database: Database, worker: str) -> None:
    """Take back the blame for an expired lease, since its worker is alive. Sweeps do the rest."""
    for _ in range(_RETRACT_TRIES):
        rows, _ = await call(database, _RETRACT, worker)
        if not rows:
            return
        await anyio.sleep(_RETRACT_PAUSE_SECONDS)
