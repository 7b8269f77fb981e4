"""Move open runs to this build's compatibility marker, each only if it passes the check."""

from collections.abc import AsyncIterator, Container, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from driftway.client import Client
from driftway.client.client import connector_of
from driftway.client.errors import retired
from driftway.model.blob_references import BlobError
from driftway.model.errors import UsageError
from driftway.model.events import WorkflowUpgraded
from driftway.model.names import check_marker, check_queue, listed
from driftway.model.operators import operator_of
from driftway.model.status import OPEN
from driftway.release import stored_runs
from driftway.release.acceptance import log_accepted, parse_ids
from driftway.release.findings import Finding, Findings, Problem
from driftway.release.rollouts import RefusedError
from driftway.release.run_checker import RunChecker
from driftway.release.services import other_services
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
_LOCK_ATTEMPTS = 50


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
    unmatched: list[str]
    """The accepted ids that match no finding."""
    unserved: dict[str, int]
    """After a move: counts of the new build's runs and activities that no worker serves, by queue.
    """


class _Checked(Struct, frozen=True):
    """A run that was checked as it stood after turn `seq`."""

    id: str
    workflow_id: str
    seq: int
    problems: list[Problem]
    reason: str | None
    """Why it cannot move, or None if it can."""


class _Mover:
    """Checks and moves the pages of runs that `upgrade` reads, and owns the running totals.

    A parent reads its children's results, so a family of open runs moves whole or not at all.
    """

    def __init__(
        self,
        checker: RunChecker,
        event: WorkflowUpgraded,
        findings: Findings,
        queues: Sequence[str],
        dry_run: bool,
    ) -> None:
        self._checker = checker
        self._event = event
        self._findings = findings
        self._queues = queues
        self._dry_run = dry_run
        self.moved = 0
        self.stayed = 0
        self.reasons: dict[str, str] = {}
        self.settled: set[str] = set()
        """The runs that need no second look: those that stayed, and the members of families."""

    async def move_page(
        self, database: Database, page: Sequence[StoredRun]
    ) -> AsyncIterator[list[Notification]]:
        """Move what can be moved, and yield the notifications to publish after each commit."""
        rows = [row for row in page if row.id not in self.settled]
        # Asked after the page was read, so a child that starts later fails its parent's fence.
        related = await histories.with_relatives(database, [row.id for row in rows])
        checked = self._check(database, [row for row in rows if row.id not in related])
        notifications, moved = await self._move(database, [c for c in checked if not c.reason])
        yield notifications
        raced = []
        for run in checked:
            if run.reason or run.id in moved:
                self._count(run, run.reason)
            else:
                raced.append(run.id)
        if raced:
            notifications, new_parents = await self._move_raced(database, raced)
            related |= new_parents
            yield notifications
        for row in rows:
            if row.id in related and row.id not in self.settled:
                yield await self._move_family(database, row)

    async def _move_raced(
        self, database: Database, ids: list[str]
    ) -> tuple[list[Notification], set[str]]:
        """Check again, under a lock, the runs that took a turn after their check, and move them.

        One transaction holds them all, or steady traffic would outpace the upgrade. Also returns
        the runs that have started a child since, which must move as a family.
        """
        async with database.transaction() as transaction:
            await histories.lock_runs(transaction, ids)
            related = await histories.with_relatives(transaction, ids)
            checked = await self._read_and_check(transaction, set(ids) - related)
            notifications, _ = await self._move(transaction, [c for c in checked if not c.reason])
        for run in checked:
            self._count(run, run.reason)
        return notifications, related

    async def _read_and_check(self, database: Database, ids: set[str]) -> list[_Checked]:
        checked, unread = [], sorted(ids)
        while unread:
            rows, taken = await histories.read(database, unread[: histories.PAGE_RUNS])
            del unread[:taken]
            async for group in stored_runs.with_blobs(database, rows):
                checked += self._check(database, group)
        return checked

    async def _move_family(self, database: Database, member: StoredRun) -> list[Notification]:
        previous = self._event.previous
        for _ in range(_LOCK_ATTEMPTS):
            ids = await histories.family(database, member.id, previous)
            async with database.transaction() as transaction:
                if not self._dry_run:
                    # Locking newcomers separately could deadlock with a worker, so start over.
                    await histories.lock_runs(transaction, list(ids))
                    locked, ids = ids, await histories.family(transaction, member.id, previous)
                    if not ids <= locked:
                        continue
                checked = await self._read_and_check(transaction, ids)
                blocker = next((run for run in checked if run.reason), None)
                notifications, _moved = await self._move(transaction, [] if blocker else checked)
            held = None
            if blocker is not None:
                held = f"Parents and children move together, and {blocker.workflow_id} cannot move."
            for run in checked:
                self._count(run, run.reason or held)
            self.settled |= ids
            return notifications
        reason = "Its family kept starting children during the upgrade. Run the upgrade again."
        self._count(_Checked(member.id, member.workflow_id, member.seq, [], reason), reason)
        return []

    def _check(self, database: Database, rows: Sequence[StoredRun]) -> list[_Checked]:
        checked = []
        with WATCHDOG:
            for row in rows:
                if row.status not in OPEN or row.marker != self._event.previous:
                    continue
                if isinstance(row.error, BlobError):
                    found = stored_runs.unreadable(row.type, row.error)
                    checked.append(_Checked(row.id, row.workflow_id, row.seq, [found], found.cause))
                    continue
                run = stored_runs.export_of(row, self._checker.lineage, database.envelope)
                if self._checker.others.own(run):
                    self.settled.add(row.id)
                    continue
                run = replace(run, compatibility=self._event.compatibility)
                problems, reason = self._checker.problems(run), None
                if faults := self._findings.faults(problems):
                    reason = ": ".join(filter(None, (faults[0].location, faults[0].cause)))
                elif self._queues and row.queue not in self._queues:
                    reason = f"It is on the queue {row.queue}. Name that queue too."
                checked.append(_Checked(row.id, row.workflow_id, row.seq, problems, reason))
        return checked

    async def _move(
        self, database: Database, runs: Sequence[_Checked]
    ) -> tuple[list[Notification], Container[str]]:
        """Move the runs that have taken no turn since their check, and return their ids."""
        ids = [run.id for run in runs]
        if self._dry_run or not runs:
            return [], set(ids)
        result = await rollouts.upgrade(database, ids, [run.seq for run in runs], self._event)
        if isinstance(result, MarkerRetired):
            raise retired(self._event.compatibility)
        return result.notifications, result.runs

    def _count(self, run: _Checked, reason: str | None) -> None:
        self._findings.add(run.workflow_id, run.problems)
        if reason is None:
            self.moved += 1
        else:
            self.stayed += 1
            self.reasons[run.workflow_id] = reason
            self.settled.add(run.id)


async def upgrade(
    client: Client,
    *served: Served,
    from_marker: str,
    to: str | None = None,
    queues: Iterable[str] | str = (),
    strict: bool = False,
    dry_run: bool = False,
    accept: Iterable[str] | str = (),
    operator: str | None = None,
    progress: Progress | None = None,
) -> Upgrade:
    """Move the open runs of one compatibility marker to `to`, which defaults to the client's own.

    Each run is replayed first, and stays where it is if it fails the check. A parent and its open
    children move together or not at all. `accept` works as in `check`. This is safe under traffic.
    If it is interrupted, run it again.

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
    lineage = await stored_runs.lineage_of(database, list(app.workflows))
    contracts = await stored_runs.contracts_of(database, app)
    checker = RunChecker(
        app, to, None, lineage, contracts, others=await other_services(database, app)
    )
    findings, definition_problems = (
        Findings(strict, parse_ids(accept)),
        checker.definition_problems(),
    )
    if findings.add(None, definition_problems):
        misuses = findings.faults(definition_problems)
        raise RefusedError(f"{misuses[0].location}: {misuses[0].cause} {misuses[0].cure}")
    event = WorkflowUpgraded(previous, to, operator_of(operator))
    named = [check_queue(queue) for queue in listed(queues)]
    mover = _Mover(checker, event, findings, named, dry_run)
    scope = RunScope(markers=[previous], queues=named, everything=not named)
    calls = 0
    try:
        for number in range(1 if dry_run else _PASSES):
            selection = (await histories.select(database, scope)).without(mover.settled)
            if not selection:
                break
            async for page in stored_runs.pages(database, selection, None if number else progress):
                async for notifications in mover.move_page(database, page):
                    connection.notify(notifications)
        if not dry_run:
            calls = await rollouts.upgrade_tasks_of_other_services(
                database, event, list(app.activities), named
            )
    finally:
        if (mover.moved or calls) and not dry_run:
            detail = f"{mover.moved:,} runs moved from {previous}, and {mover.stayed:,} stayed"
            if calls:
                detail += f"; {calls:,} activity calls from other services moved"
            await rollouts.record(database, event.operator, "upgrade", None, to, detail)
            await log_accepted(database, findings.worst_first(), event.operator)
    after = await waves(database) if mover.moved and not dry_run else []
    return Upgrade(
        previous=previous,
        compatibility=to,
        dry_run=dry_run,
        moved=mover.moved,
        stayed=mover.stayed,
        reasons=mover.reasons,
        findings=findings.worst_first(),
        unmatched=findings.unmatched(),
        unserved={w.queue: w.unserved for w in after if w.marker == to and w.unserved},
    )
