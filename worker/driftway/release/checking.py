"""The gate: can this build take over the runs that it would serve?"""

import os
from collections.abc import Iterable

from driftway.client import Client
from driftway.definition import App
from driftway.model.config.settings import load_markers
from driftway.model.errors import UsageError
from driftway.model.exports import Export, read_exports
from driftway.model.names import NO_MARKER, check_name, listed
from driftway.release import stored_runs
from driftway.release.findings import Findings, Report
from driftway.release.lineage import Lineage
from driftway.release.run_checker import RunChecker
from driftway.release.stored_runs import Progress
from driftway.store.database import Database
from driftway.store.reads import histories
from driftway.store.reads.histories import Scope
from driftway.store.writes import workers
from driftway.worker.worker import Served, app_of, queues_of
from driftway.worker.workflows.watchdog import WATCHDOG

Names = Iterable[str] | str


class ReportBuilder:
    def __init__(self, judge: RunChecker, strict: bool) -> None:
        self._judge = judge
        self._strict = strict
        self._findings = Findings()
        self._seen = self._replayed = self._failed = 0
        self._misuses = judge.definition_problems()
        self._findings.add(None, self._misuses)

    def add(self, runs: Iterable[Export]) -> None:
        with WATCHDOG:
            for run in runs:
                self._seen += 1
                self._replayed += run.type in self._judge.app.workflows
                if problems := self._judge.problems(run):
                    self._findings.add(run.workflow_id, problems)
                    self._failed += any(problem.fails(self._strict) for problem in problems)

    def report(self, allow_empty: bool, skipped: dict[str, int]) -> Report:
        return Report(
            ok=not self._failed and not self._misuses and (self._seen > 0 or allow_empty),
            replayed=self._replayed,
            failed=self._failed,
            skipped=skipped,
            findings=self._findings.worst_first(),
        )


async def _dropped(database: Database, app: App, queues: list[str]) -> frozenset[tuple[str, str]]:
    """A type was an earlier build's if this one has it, or a live worker has it beside its own."""
    types = set(app.workflows)
    for member in await workers.live(database):
        if not app.workflows.keys().isdisjoint(member.workflows):
            types.update(member.workflows)
    declared = await histories.declared_queues(database, list(types))
    return frozenset((type, queue) for type, queue in declared if queue not in queues)


async def _known(database: Database, app: App, types: Names) -> list[str]:
    """A misspelt name would leave its runs unchecked, and the rest could still pass."""
    names = [check_name(t, "workflow name") for t in listed(types)]
    stored = {definition.type for definition in await histories.definitions(database, names)}
    unknown = set(names) - stored - app.workflows.keys()
    if unknown and unknown != set(names):  # With no other name, the check finds nothing and fails.
        raise UsageError(
            f"No build has had a workflow named {min(unknown)!r}. "
            f"This one has: {', '.join(app.workflows) or 'none'}."
        )
    return names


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
    progress: Progress | None = None,
) -> Report:
    """Replay the open runs that a worker with this code and the client's settings would serve.

    `markers` adds the runs of other markers, or of all with `*`, and `closed` adds closed runs.
    `types` and `sample` narrow it. No activity runs, and nothing is written.

        report = await check(client, orders, markers="build-a")
        assert report.ok, report.findings
    """
    if sample is not None and sample < 1:
        raise UsageError(f"The sample is {sample}. Give a number of runs, 1 or more.")
    app, settings = app_of(served), client.settings
    database = await client.connection().database()
    lineage = await stored_runs.lineage_of(database, list(app.workflows))
    own_queues = queues_of(app, queues)
    # Whoever names the queues has left the others to other workers.
    dropped = frozenset() if queues else await _dropped(database, app, own_queues)
    judge = RunChecker(app, settings.compatibility, frozenset(own_queues), lineage, dropped)
    tally = ReportBuilder(judge, strict)
    named = [NO_MARKER, settings.compatibility or NO_MARKER, *settings.supported]
    named += load_markers("", markers)[1]
    scope = Scope(
        markers=named,
        types=[*app.workflows, *(type for type, _ in dropped)],
        queues=own_queues,
        only=await _known(database, app, types),
        closed=closed,
        strangers=bool(app.workflows),
        activities=True,
    )
    selection = await histories.select(database, scope, sample)
    async for page in stored_runs.pages(database, selection, progress):
        tally.add(stored_runs.export_of(row, lineage, database.seals) for row in page)
    return tally.report(allow_empty, await histories.left_out(database, scope))


def check_histories(
    histories: str | os.PathLike[str] | Iterable[Export],
    *served: Served,
    compatibility: str | None = None,
    strict: bool = False,
) -> Report:
    """`check` for a file from `dw workflow:export`, or a folder of them. It needs no server."""
    app, marker = app_of(served), load_markers(compatibility, ())[0]
    tally = ReportBuilder(RunChecker(app, marker, None, Lineage()), strict)
    for run in read_exports(histories) if isinstance(histories, str | os.PathLike) else histories:
        tally.add([run])
    return tally.report(False, {})
