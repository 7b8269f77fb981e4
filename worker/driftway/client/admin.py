"""`client.admin`: the operator's calls, on which `dw` and the console are built."""

from contextlib import suppress
from typing import Unpack
from uuid import UUID

from driftway.client.choices import check_policy
from driftway.client.connector import Connector
from driftway.client.errors import RunNotFoundError, not_found
from driftway.client.filters import Filters, cursor_of, filter_of
from driftway.client.run import Run
from driftway.client.snapshot import RunSnapshot
from driftway.client.views import RunPage, check_limit, summary_of
from driftway.model.admin import (
    LoadedDefinition,
    OpenRunCount,
    PlaintextPolicy,
    TrafficInterval,
    WorkerStatus,
)
from driftway.model.errors import UsageError
from driftway.model.names import Duration, check_duration, check_name
from driftway.model.payloads.serializer import UNTYPED
from driftway.routing.queue_status import QueueStatus, queue_statuses
from driftway.store import plaintext, schema
from driftway.store.reads import health, lists, run_rows, stats
from driftway.store.reads.history_pages import HistoryReader
from driftway.store.writes import retention, workers

_SHORTEST_RETENTION_SECONDS = 60
_MAX_INTERVALS = 10_000


class Admin:
    """Inspect and maintain a namespace. Get it as `client.admin`.

    ```python
    await client.admin.migrate()
    await client.admin.set_retention(timedelta(days=30))
    for worker in await client.admin.workers():
        print(worker.name, worker.state)
    ```
    """

    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    async def migrate(self) -> list[str]:
        """Create or update the schema, and return the names of the migrations that were applied."""
        return await self._connector.connection().migrate()

    async def check_schema(self) -> None:
        """Raise `SchemaError` unless this release can use the namespace's tables."""
        await schema.check(await self._connector.database())

    async def prune(self, older_than: Duration) -> int:
        """Delete the runs that closed longer ago than this, and return how many were deleted."""
        seconds = check_duration(older_than, "age", allow_zero=True)
        return await retention.prune(await self._connector.database(), seconds)

    async def retention(self) -> float | None:
        """Return the seconds for which workers keep a closed run. None means for ever."""
        return await retention.policy(await self._connector.database())

    async def set_retention(self, duration: Duration | None) -> None:
        """Have workers delete each run this long after it closes. None keeps runs for ever."""
        seconds = None
        if duration is not None:
            seconds = check_duration(duration, "retention", allow_zero=True)
            if seconds < _SHORTEST_RETENTION_SECONDS:
                raise UsageError(
                    "Keep closed runs for a minute at least, so that callers can read their "
                    "results. To keep them for ever, give off (in Python, None)."
                )
        await retention.set_policy(await self._connector.database(), seconds)

    async def plaintext_policy(self) -> PlaintextPolicy:
        """Return whether a process with no payload codec may write payloads."""
        return await plaintext.policy(await self._connector.database())

    async def set_plaintext_policy(self, policy: PlaintextPolicy) -> list[str]:
        """Set the policy, and return the names of the workers that it stops for having no codec."""
        policy = check_policy(policy, "plaintext", PlaintextPolicy)
        database = await self._connector.database()
        await plaintext.set_policy(database, policy)
        return await workers.evict_without_codec(database)

    async def workers(self) -> list[WorkerStatus]:
        """List every worker process, including those that are draining or have lost their lease."""
        return await health.workers(await self._connector.database())

    async def queues(self, *, count_up_to: int | None = None) -> list[QueueStatus]:
        """List the demand and the workers on each queue and compatibility marker.

        `count_up_to` stops counting each workflow's or activity's backlog at that number.
        """
        return await queue_statuses(await self._connector.database(), count_up_to)

    async def definitions(self, type: str | None = None) -> list[LoadedDefinition]:
        """List the definitions that workers have loaded, by type, the last to be loaded first."""
        type = None if type is None else check_name(type, "workflow name")
        return await stats.definitions(await self._connector.database(), type)

    async def traffic(self, interval: Duration, count: int) -> list[TrafficInterval]:
        """Count starts, completions and failures in each of the last `count` intervals."""
        seconds = check_duration(interval, "interval")
        if not 1 <= count <= _MAX_INTERVALS:
            raise UsageError(f"The count is {count}. Give 1 to {_MAX_INTERVALS:,} intervals.")
        database = await self._connector.database()
        since = (await workers.now(database) // seconds - count + 1) * seconds
        return await stats.traffic(database, since, seconds, count)

    async def open_run_counts(self) -> list[OpenRunCount]:
        """Count the open runs by definition and recorded versions. This reads every open run."""
        return await stats.open_run_counts(await self._connector.database())

    async def closed_since_rollout(self) -> dict[tuple[str, str | None], int]:
        """Count the runs that have closed since their queue's rollout policy last changed.

        Each key is a queue and a compatibility marker.
        """
        return await stats.closed_since_rollout(await self._connector.database())

    async def search(
        self,
        *,
        within: Duration,
        limit: int = 100,
        before: str | None = None,
        **filters: Unpack[Filters],
    ) -> RunPage:
        """List runs like `Client.list`, but return what has been found after about `within`.

        ```python
        page = await client.admin.search(within=0.1, type="Order")
        while page.next:
            page = await client.admin.search(within=0.1, type="Order", before=page.next)
        ```
        """
        limit = check_limit(limit, "runs")
        seconds = check_duration(within, "time limit", allow_zero=True)
        by, before = filter_of(**filters), cursor_of(before)
        found = await lists.search(await self._connector.database(), by, before, limit, seconds)
        return RunPage([summary_of(row) for row in found.runs], found.resume_at)

    async def find(self, text: str, *, limit: int = 100) -> RunPage:
        """List the runs that had this workflow id, latest first, or the one with this run id."""
        found = await self.search(within=0, limit=limit, id=text)
        if not found.runs:
            with suppress(UsageError, RunNotFoundError):  # The text need not be a run id.
                database = await self._connector.database()
                if last := await run_rows.find(database, "", _parse_run_id(text)[0]):
                    return RunPage([(await self.snapshot(last.workflow_id, text)).summary], None)
        return found

    async def snapshot(self, id: str, run_id: str | None = None) -> RunSnapshot:
        """Find the latest run with this workflow id, or the one with `run_id`, to read in pages."""
        id = check_name(id, "workflow id")
        chain, generation = (None, None) if run_id is None else _parse_run_id(run_id)
        database = await self._connector.database()
        run = last = await run_rows.find(database, id, chain)
        if last is not None and generation is not None and generation != last.generation:
            run = None
            if 0 <= generation < last.generation:
                run = await run_rows.find_archived(database, id, last.chain, generation)
        if run is None or last is None or run.workflow_id != id:
            raise not_found(id)
        return RunSnapshot(
            HistoryReader(database, run),
            Run(self._connector, id, UNTYPED, run.chain),
            last.generation,
            self._connector.settings.compatibility,
        )


def _parse_run_id(run_id: str) -> tuple[str, int]:
    """Split a run id into its chain and its generation."""
    chain, _, generation = run_id.strip().partition(".")
    try:
        return str(UUID(chain)), int(generation or 0)
    except ValueError:
        raise UsageError(
            f"{run_id!r:.80} is not a run id. Leave it out to get the latest run."
        ) from None
