"""Loading runs from Postgres, together with everything else that their replay needs."""

import time
from collections.abc import Iterable, Mapping, Sequence

from driftway.definition import Definition
from driftway.model.blob_references import BlobError
from driftway.model.blobs.recent import RecentValues
from driftway.model.envelopes import SealedError
from driftway.replay import Execution
from driftway.store.database import Database
from driftway.store.writes import turns
from driftway.store.writes.turns import LoadedRun, LoadRequest
from driftway.worker.clock import Clock
from driftway.worker.workflows.cache import CachedRun
from driftway.worker.workflows.known_changes import KnownChanges


def request_for(
    run: str, known: CachedRun | None, *, forced: bool, entries: int | None
) -> LoadRequest:
    if known is None:
        return LoadRequest(run, 0, forced, entries)
    return known.request(forced=forced, entries=entries)


class RunLoader:
    """Does all the I/O that comes before a replay, for `WorkflowProcessor` and `QueryExecutor`.

    That includes the change points of other builds, which the version rule compares with the loaded
    code.
    """

    def __init__(
        self,
        workflows: Mapping[str, Definition],
        database: Database,
        clock: Clock,
        compatibility: str | None,
        worker_id: str,
        blob_cache_bytes: int,
    ) -> None:
        self.definitions = workflows
        self._database = database
        self._clock = clock
        self._deltas = RecentValues(blob_cache_bytes)
        self._worker_id = worker_id
        self.changes = KnownChanges(workflows, database, compatibility)

    async def load(self, requests: Sequence[LoadRequest], max_bytes: int) -> list[LoadedRun]:
        """Load runs. If the last row is `truncated`, ask again for those that are missing."""
        asked_at = time.monotonic()
        rows = await turns.load(self._database, requests, max_bytes, self._worker_id)
        if rows:
            self._clock.observe(rows[0].now, asked_at)
        await self.changes.learn(rows)
        return rows

    async def load_blobs(self, cached: CachedRun, ids: Iterable[str]) -> None:
        """Load blobs for a run's next turns. One that cannot be read blocks the run's replay."""
        large = cached.large_values()
        try:
            await large.load(self._database, ids, self._deltas)
        except (BlobError, SealedError) as error:
            large.error = error

    def cached_run_for(self, row: LoadedRun, known: CachedRun | None) -> CachedRun:
        """Return `known` if the row's page of history continues it, or else a new execution."""
        if known is not None:
            if row.continues:
                return known
            known.discard()
        return CachedRun(Execution(self.definitions[row.type], self.changes.deployment), row)
