"""Runs and tasks that were caught in two crashes, and their trials."""

from typing import Literal

from msgspec import Struct

from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.database import Database

CRASHES = CRASH_THRESHOLD
"""As the routines and their indexes have it."""


class PoisonCandidate(Struct, frozen=True):
    kind: Literal["run", "task"]
    key: str
    crashes: int
    struck: bool
    """A worker has died while trying it."""


_CLAIM = "SELECT * FROM driftway.claim_poison_candidate($1, $2)"
_TRY = "UPDATE driftway.workers SET trial = $2, alone = $3 WHERE id = $1"


async def claim(database: Database, worker: str, seconds: float) -> PoisonCandidate | None:
    rows = await database.fetch(_CLAIM, worker, seconds)
    return PoisonCandidate(*rows[0]) if rows else None


async def set_trial(database: Database, worker: str, key: str | None, alone: bool = False) -> None:
    """Say whom to blame if this worker dies."""
    await database.fetch(_TRY, worker, key, alone)
