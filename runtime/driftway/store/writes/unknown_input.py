"""Runs with input that a build does not know, such as a signal for which it has no handler."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.store.database import Database
from driftway.store.results import Notification, call, call_for_notifications, columns, runs_of
from driftway.store.writes.workers import WorkerInfo

_ALLOW = "SELECT * FROM driftway.allow_skipping_input($1, $2, $3, $4, $5, $6)"
_END_WAITS = "SELECT * FROM driftway.end_build_waits($1)"
_SET_ASIDE = """
SELECT u.run_id::text FROM driftway.unknown_input u
WHERE u.set_aside AND u.run_id > $1
  AND (SELECT r.status = 'running' AND r.queue = ANY ($2) AND r.type = ANY ($3)
              AND driftway.serves_marker($4, r.marker)
       FROM driftway.runs r WHERE r.id = u.run_id)
ORDER BY u.run_id LIMIT 1000
"""


class SkipRequest(Struct, frozen=True):
    """A worker asks to take the turn after `seq` without `count` inputs that it does not know."""

    run: str
    seq: int
    count: int
    wait: float
    """The seconds for which the run must first wait for a build that is not live."""
    sets_aside: bool
    """Whether a signal would be set aside, so that later builds must be offered the run."""


async def allow_skipping(
    database: Database, code: str, requests: Sequence[SkipRequest]
) -> set[str]:
    """Return the runs that have waited long enough, and that no other live build knows better."""
    batch = columns(requests, "run", "seq", "count", "wait", "sets_aside")
    rows, _ = await call(database, _ALLOW, code, *batch, may_split=True)
    return runs_of(rows, "accepted")


async def end_waits(database: Database, runs: Sequence[str]) -> list[Notification]:
    """Unblock runs that have waited long enough for a build that knows their input."""
    return await call_for_notifications(database, _END_WAITS, runs, may_split=True)


async def runs_to_offer(database: Database, worker: WorkerInfo, after: str) -> list[str]:
    """Return a page of the runs that this worker serves, in which a signal was set aside."""
    args = (after, worker.queues, worker.workflows, worker.markers)
    return [run for (run,) in await database.fetch(_SET_ASIDE, *args)]
