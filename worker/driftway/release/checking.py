"""The pre-deploy check: replay stored runs to learn whether a build can take them over."""

import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from driftway.client import Client
from driftway.client.client import connector_of
from driftway.definition import App
from driftway.model.blob_references import BlobError
from driftway.model.config.settings import load_markers
from driftway.model.envelopes import PayloadEnvelope, SealedError
from driftway.model.errors import UsageError
from driftway.model.exports import Export, read_exports
from driftway.model.names import NO_MARKER, check_name, listed
from driftway.model.operators import operator_of
from driftway.release import stored_runs
from driftway.release.acceptance import log_accepted, parse_ids
from driftway.release.contracts.checker import ContractChecker
from driftway.release.contracts.stubs import stub_problems
from driftway.release.findings import Findings, Problem, Report
from driftway.release.lineage import Lineage
from driftway.release.lookahead.futures import OldBuild
from driftway.release.lookahead.search import Expected, LookAhead
from driftway.release.outside_runs import schedule_problems, task_problems
from driftway.release.run_checker import RunChecker
from driftway.release.services import other_services
from driftway.release.stored_runs import Progress
from driftway.store.database import Database
from driftway.store.reads import builds, histories
from driftway.store.reads.histories import RunScope, StoredRun
from driftway.store.writes import workers
from driftway.worker.worker import Served, app_of, queues_of
from driftway.worker.workflows.watchdog import WATCHDOG

Names = Iterable[str] | str

_CLOSED_RUNS = 50
"""How many closed runs the look-ahead reads, for each workflow and status."""


class ReportBuilder:
    """Checks runs as they are added, and collects the counts and findings of a `Report`."""

    def __init__(
        self,
        checker: RunChecker,
        strict: bool,
        accept: Names = (),
        operator: str | None = None,
        ahead: LookAhead | None = None,
    ) -> None:
        self._ahead = ahead
        self._checker = checker
        self._operator = operator_of(operator)
        self._findings = Findings(strict, parse_ids(accept))
        self._seen = self._replayed = 0
        self._failed: set[str | None] = set()
        self._findings.add(None, checker.definition_problems())

    def add(self, runs: Iterable[Export]) -> None:
        ahead = self._ahead
        observer = None if ahead is None else ahead.observe
        with WATCHDOG:
            for run in runs:
                self._seen += not (self._checker.app.workflows and self._checker.others.own(run))
                self._replayed += run.type in self._checker.app.workflows
                if problems := self._checker.problems(run, observer):
                    self.add_problems(run.workflow_id, problems)
                    # An accepted finding must not hide what lies ahead of the run.
                    faults = self._findings.faults(problems)
                    if ahead is not None and any(fault.fails(False) for fault in faults):
                        ahead.exclude(run)

    def add_stored(self, rows: list[StoredRun], envelope: PayloadEnvelope) -> None:
        readable = []
        for row in rows:
            if isinstance(row.error, BlobError):
                self._seen += 1
                self.add_problems(row.workflow_id, [stored_runs.unreadable(row.type, row.error)])
            else:
                readable.append(row)
        self.add(stored_runs.export_of(row, self._checker.lineage, envelope) for row in readable)

    def add_problems(self, workflow_id: str | None, problems: list[Problem]) -> None:
        """Add the problems of a run, or with no id those of a schedule or a stub."""
        if self._findings.add(workflow_id, problems):
            self._failed.add(workflow_id)

    def report(self, allow_empty: bool, skipped: dict[str, int]) -> Report:
        if self._ahead is not None:
            for id, found in self._ahead.problems(self._checker.contracts):
                self.add_problems(id, [found])
        findings = self._findings.worst_first()
        return Report(
            ok=not self._findings.failing and (self._seen > 0 or allow_empty),
            replayed=self._replayed,
            failed=len(self._failed - {None}),
            skipped=skipped,
            findings=findings,
            look_ahead=None if self._ahead is None else self._ahead.coverage(),
            unmatched=self._findings.unmatched(),
            accepted_by=self._operator if any(found.accepted for found in findings) else None,
        )


async def _dropped_queues(
    database: Database, app: App, queues: list[str]
) -> frozenset[tuple[str, str]]:
    """Return the (type, queue) pairs that an earlier build declared and this one does not serve.

    A workflow type counts as this app's if this build has it, or if a live worker has it together
    with one of this build's types.
    """
    types = set(app.definitions)
    for worker in await workers.live(database):
        if not app.workflows.keys().isdisjoint(worker.workflows):
            types.update(worker.workflows)
    declared = await histories.declared_queues(database, list(types))
    return frozenset((type, queue) for type, queue in declared if queue not in queues)


async def _validate_types(database: Database, app: App, types: Names) -> list[str]:
    """Validate the workflow names. A misspelt one would leave its runs unchecked."""
    names = [check_name(t, "workflow name") for t in listed(types)]
    stored = {definition.type for definition in await builds.definitions(database, names)}
    unknown = set(names) - stored - app.definitions.keys()
    # If every name is unknown, the check finds no runs and fails anyway.
    if unknown and unknown != set(names):
        raise UsageError(
            f"No build has had a workflow named {min(unknown)!r}. "
            f"This one has: {', '.join(app.workflows) or 'none'}."
        )
    return names


def look_ahead_of(
    app: App,
    marker: str | None,
    enabled: bool,
    against: str | os.PathLike[str] | None,
    expected: Expected | None = None,
) -> LookAhead | None:
    if against is None:
        return LookAhead(app, marker, None, expected) if enabled else None
    if not enabled:
        raise UsageError("Comparing with another build needs the look-ahead. Leave it on.")
    return LookAhead(app, marker, OldBuild.of(against, app), expected)


async def _add_closed_runs(
    ahead: LookAhead, database: Database, lineage: Lineage, markers: list[str]
) -> None:
    selection = await histories.recently_closed(database, markers, ahead.types, _CLOSED_RUNS)
    async for page in stored_runs.pages(database, selection):
        for row in page:
            with suppress(BlobError, SealedError):  # Only open runs need their keys and blobs.
                run = stored_runs.export_of(row, lineage, database.envelope)
                ahead.add_closed(run, lineage.is_live(run.fingerprint))


async def check(
    client: Client,
    *served: Served,
    markers: Names = (),
    queues: Names | None = None,
    types: Names = (),
    closed: bool = False,
    sample: int | None = None,
    strict: bool = False,
    allow_empty: bool = False,
    accept: Names = (),
    operator: str | None = None,
    look_ahead: bool = True,
    against: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Replay the open runs that a worker with this code and the client's settings would serve.

    No activity runs, and nothing is written but the log of accepted findings.

    - `markers` adds the runs of other compatibility markers, or of all with `*`.
    - `queues` names the queues to check, in place of those that the code declares.
    - `types` limits the check to some workflows, and `sample` to that many runs.
    - `closed` adds closed runs.
    - `strict` makes warnings fail the check.
    - `allow_empty` lets a check pass when it finds no runs.
    - `accept` gives the ids of findings that must not fail the check. Each is logged under
      `operator`, if the role can write.
    - `look_ahead` drives waiting runs forward in memory, to find what would block them later.
    - `against` is the folder or git commit of the deployed build, to compare those futures with.
    - `progress` is called with the number of runs done and the total.

    ```python
    report = await check(client, orders, markers="build-a")
    assert report.ok, report.findings
    ```
    """
    if sample is not None and sample < 1:
        raise UsageError(f"The sample is {sample}. Give a number of runs, 1 or more.")
    app, settings = app_of(served), client.settings
    database = await connector_of(client).database()
    lineage = await stored_runs.lineage_of(database, list(app.workflows))
    own_queues = queues_of(app, queues)
    # A caller who names the queues has left the others to other workers on purpose.
    dropped = frozenset() if queues else await _dropped_queues(database, app, own_queues)
    others = await other_services(database, app)
    contracts = await stored_runs.contracts_of(database, app, own_queues)
    checker = RunChecker(
        app, settings.compatibility, frozenset(own_queues), lineage, contracts, dropped, others
    )
    ahead = look_ahead_of(app, settings.compatibility, look_ahead, against)
    builder = ReportBuilder(checker, strict, accept, operator, ahead)
    served_markers = [NO_MARKER, settings.compatibility or NO_MARKER, *settings.supported]
    served_markers += load_markers("", markers)[1]
    scope = RunScope(
        markers=served_markers,
        types=[*app.definitions, *(type for type, _ in dropped)],
        queues=own_queues,
        only=await _validate_types(database, app, types),
        closed=closed,
        other_types=bool(app.workflows),
        activities=True,
    )
    selection = await histories.select(database, scope, sample)
    async for page in stored_runs.pages(database, selection, progress):
        builder.add_stored(page, database.envelope)
    async for workflow_id, problems in task_problems(database, checker, scope):
        builder.add_problems(workflow_id, problems)
    marker = settings.compatibility or NO_MARKER
    async for problems in schedule_problems(database, checker, scope.only, marker):
        builder.add_problems(None, problems)
    builder.add_problems(None, [problem async for problem in stub_problems(database, app)])
    if ahead is not None:
        await _add_closed_runs(ahead, database, lineage, served_markers)
    report = builder.report(allow_empty, await histories.excluded_by_marker(database, scope))
    logged = await log_accepted(database, report.findings, operator_of(operator))
    return replace(report, logged=logged)


def check_histories(
    histories: str | os.PathLike[str] | Iterable[Export],
    *served: Served,
    compatibility: str | None = None,
    strict: bool = False,
    accept: Names = (),
    operator: str | None = None,
    look_ahead: bool = True,
    against: str | os.PathLike[str] | None = None,
) -> Report:
    """Run `check` on a file from `dw workflow:export`, or a folder of them. It needs no server.

    ```python
    report = check_histories("tests/histories", orders)
    assert report.ok, report.findings
    ```
    """
    app, marker = app_of(served), load_markers(compatibility, ())[0]
    ahead = look_ahead_of(app, marker, look_ahead, against)
    builder = ReportBuilder(
        RunChecker(app, marker, None, Lineage(), ContractChecker(app)),
        strict,
        accept,
        operator,
        ahead,
    )
    for run in read_exports(histories) if isinstance(histories, str | os.PathLike) else histories:
        builder.add([run])
    return builder.report(False, {})
