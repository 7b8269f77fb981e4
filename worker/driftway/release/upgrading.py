"""Move open runs to this build's compatibility marker, each only if it passes the check."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from driftway.client import Client
from driftway.client.client import connector_of
from driftway.client.errors import retired
from driftway.model.errors import UsageError
from driftway.model.events import WorkflowUpgraded
from driftway.model.names import check_marker, check_queue, listed
from driftway.model.status import OPEN
from driftway.release import stored_runs
from driftway.release.findings import Finding, Findings
from driftway.release.rollouts import RefusedError, operator_of
from driftway.release.run_checker import RunChecker
from driftway.release.stored_runs import Progress
from driftway.release.waves import waves
from driftway.store.database import Database
from driftway.store.reads import histories
from driftway.store.reads.histories import RunScope, StoredRun
from driftway.store.results import MarkerRetired, Notification
from driftway.store.writes import rollouts
from driftway.worker.worker import Served, app_of
from driftway.worker.workflows.watchdog import WATCHDOG

_PASSES = 5
"""A run that has not moved yet can start children on the old build. The next pass finds those."""


class Upgrade(Struct, frozen=True, kw_only=True):
    """The result of `upgrade`.

    ```python
    done = await upgrade(client, orders, from_marker="build-a", dry_run=True)
    for workflow_id, reason in done.reasons.items():
        print(workflow_id, reason)
    ```
    """

    previous: str
    compatibility: str
    dry_run: bool
    moved: int
    """The number of runs moved or, in a dry run, that would be moved."""
    stayed: int
    reasons: dict[str, str]
    """Why each run that stayed could not be moved, by workflow id."""
    findings: list[Finding]
    unserved: dict[str, int]
    """After a move: counts of the new build's runs and activities that no worker serves, by queue.
    """


class _Mover:
    """Checks and moves the pages of runs that `upgrade` reads, and owns the running totals."""

    def __init__(
        self, checker: RunChecker, event: WorkflowUpgraded, strict: bool, dry_run: bool
    ) -> None:
        self._checker = checker
        self._event = event
        self._strict = strict
        self._dry_run = dry_run
        self.findings = Findings()
        self.moved = 0
        self.reasons: dict[str, str] = {}
        self.stayed: set[str] = set()

    async def move(
        self, database: Database, rows: Sequence[StoredRun]
    ) -> tuple[list[Notification], list[str]]:
        """Check these runs, and move those that pass.

        Returns the notifications to publish, and the ids of the runs that were not moved because
        they took a turn after their check.
        """
        event, passed, problems = self._event, [], {}
        with WATCHDOG:
            for row in rows:
                if row.status not in OPEN or row.marker != event.previous:
                    continue
                run = stored_runs.export_of(row, self._checker.lineage, database.envelope)
                problems[row.id] = self._checker.problems(
                    replace(run, compatibility=event.compatibility)
                )
                if faults := [p for p in problems[row.id] if p.fails(self._strict)]:
                    location = faults[0].location and f"{faults[0].location}: "
                    self.reasons[row.workflow_id] = location + faults[0].cause
                    self.findings.add(row.workflow_id, problems[row.id])
                    self.stayed.add(row.id)
                else:
                    passed.append(row)
        notifications, moved = [], {row.id for row in passed}
        if passed and not self._dry_run:
            ids, seqs = [row.id for row in passed], [row.seq for row in passed]
            result = await rollouts.upgrade(database, ids, seqs, event)
            if isinstance(result, MarkerRetired):
                raise retired(event.compatibility)
            notifications, moved = result.notifications, result.runs
        for row in passed:
            if row.id in moved:
                self.moved += 1
                self.findings.add(row.workflow_id, problems[row.id])
        return notifications, [row.id for row in passed if row.id not in moved]


async def upgrade(
    client: Client,
    *served: Served,
    from_marker: str,
    to: str | None = None,
    queues: Iterable[str] | str = (),
    strict: bool = False,
    dry_run: bool = False,
    operator: str | None = None,
    progress: Progress | None = None,
) -> Upgrade:
    """Move the open runs of one compatibility marker to `to`, which defaults to the client's own.

    Each run is replayed first, and stays where it is if it fails the check. This is safe under
    traffic. If it is interrupted, run it again.

    ```python
    done = await upgrade(client, orders, from_marker="build-a", to="build-b")
    ```
    """
    previous, to = check_marker(from_marker), to or client.settings.compatibility
    if to is None:
        raise UsageError(
            "There is no marker to move to. Set DW_V2_CURRENT_COMPATIBILITY, or name one."
        )
    if (to := check_marker(to)) == previous:
        raise UsageError(f"The runs of {previous} already have that marker. Name the old one.")
    app, connection = app_of(served), connector_of(client).connection()
    database = await connection.database()
    if await rollouts.retired_among(database, [to]):
        raise retired(to)
    checker = RunChecker(app, to, None, await stored_runs.lineage_of(database, list(app.workflows)))
    if misuses := checker.definition_problems():
        raise RefusedError(f"{misuses[0].location}: {misuses[0].cause} {misuses[0].cure}")
    event = WorkflowUpgraded(previous, to, operator_of(operator))
    mover = _Mover(checker, event, strict, dry_run)
    named = [check_queue(queue) for queue in listed(queues)]
    scope = RunScope(markers=[previous], queues=named, everything=not named)
    try:
        for number in range(1 if dry_run else _PASSES):
            selection = (await histories.select(database, scope)).without(mover.stayed)
            if not selection:
                break
            async for page in stored_runs.pages(database, selection, None if number else progress):
                notifications, raced = await mover.move(database, page)
                connection.notify(notifications)
                while raced:
                    # An active run could take a turn after every check, so lock it while it is
                    # checked again.
                    async with database.transaction() as transaction:
                        await histories.lock_runs(transaction, raced)
                        rows, taken = await histories.read(transaction, raced)
                        del raced[:taken]
                        notifications, _ = await mover.move(transaction, rows)
                    connection.notify(notifications)
    finally:
        if mover.moved and not dry_run:
            detail = f"{mover.moved:,} runs moved from {previous}, and {len(mover.stayed):,} stayed"
            await rollouts.record(database, event.operator, "upgrade", None, to, detail)
    after = await waves(database) if mover.moved and not dry_run else []
    return Upgrade(
        previous=previous,
        compatibility=to,
        dry_run=dry_run,
        moved=mover.moved,
        stayed=len(mover.stayed),
        reasons=mover.reasons,
        findings=mover.findings.worst_first(),
        unserved={w.queue: w.unserved for w in after if w.marker == to and w.unserved},
    )
