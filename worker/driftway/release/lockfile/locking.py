"""Write the lock file, and check a build against it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from driftway.definition import App
from driftway.model.errors import UsageError
from driftway.model.names import listed
from driftway.release.checking import Names, ReportBuilder, look_ahead_of
from driftway.release.contracts.checker import ContractChecker
from driftway.release.findings import Findings, Problem, Report
from driftway.release.lineage import Lineage
from driftway.release.lockfile.format import (
    DEFAULT_PATH,
    FORMAT,
    Lock,
    LockedBuild,
    read_lock,
    write_lock,
)
from driftway.release.lockfile.generating import Wait, block_label, generate
from driftway.release.lockfile.placeholders import with_values
from driftway.release.lockfile.runs import fingerprint_of, runs_of
from driftway.release.lockfile.updating import updated, without
from driftway.release.run_checker import RunChecker
from driftway.store.reads.builds import BuiltDefinition
from driftway.worker.worker import Served, app_of, queues_of


class Locked(Struct, frozen=True, kw_only=True):
    """The result of `lock`.

    ```python
    locked = lock(orders)
    assert locked.ok, locked.report.findings
    ```
    """

    ok: bool
    """False if the code breaks runs of a locked build. The file is then left as it was."""
    changed: bool
    report: Report
    """The check of the code against the builds that the file already had."""
    builds: dict[str, int]
    """The number of histories of each build in the file, by a label such as `Order@2`."""
    unreached: list[Wait] = []
    """The waits that no history reaches, so that a change there goes unchecked."""
    blocks: list[str] = []
    """The errors that the code raises on made-up values. `check_lock` does not report them."""


def lock(
    *served: Served,
    path: str | os.PathLike[str] = DEFAULT_PATH,
    drop: Names = (),
    accept: Names = (),
    operator: str | None = None,
) -> Locked:
    """Write or update the lock file, unless the code breaks a build that is in it.

    It needs no server, and runs no activity or side effect.

    - `drop` removes builds that have no open runs left: `Order@1`, or `Order` for all of them.
    - `accept` gives the ids of findings that must not prevent the update.

    ```python
    locked = lock(orders, drop="Order@1")
    print(locked.builds, locked.unreached)
    ```
    """
    app, file = app_of(served), Path(path).expanduser()
    before = read_lock(file).builds if file.exists() else ()
    kept = without(before, listed(drop))
    report = _check(app, kept, False, accept, operator)
    if not report.ok:
        return Locked(ok=False, changed=False, report=report, builds=_sizes(before))
    generated = generate(app)
    builds = updated(before, kept, generated)
    if builds != before:
        write_lock(file, Lock(FORMAT, builds))
    return Locked(
        ok=True,
        changed=builds != before,
        report=report,
        builds=_sizes(builds),
        unreached=[wait for today in generated for wait in today.unreached],
        blocks=[f"{t.build.name}: {block}" for t in generated for block in t.build.blocks],
    )


def check_lock(
    *served: Served,
    path: str | os.PathLike[str] = DEFAULT_PATH,
    strict: bool = False,
    accept: Names = (),
    operator: str | None = None,
    look_ahead: bool = True,
    against: str | os.PathLike[str] | None = None,
) -> Report:
    """Run `check` on the generated runs of a lock file. It needs no server and no settings.

    The options are those of `check`. A lock file that is behind the code gives a warning,
    which fails a strict check.

    ```python
    report = check_lock(orders)
    assert report.ok, report.findings
    ```
    """
    app, builds = app_of(served), read_lock(Path(path).expanduser()).builds
    if not any(build.histories for build in builds):
        raise UsageError(f"{path} has no history to replay. Run `dw lock APP` to see why.")
    report = _check(app, builds, strict, accept, operator, look_ahead, against)
    if not report.ok:
        return report
    stale = Findings(strict)
    stale.add(None, _stale(builds, updated(builds, builds, generate(app))))
    return replace(report, ok=not stale.failing, findings=[*stale.worst_first(), *report.findings])


def _check(
    app: App,
    builds: Sequence[LockedBuild],
    strict: bool,
    accept: Names,
    operator: str | None,
    look_ahead: bool = True,
    against: str | os.PathLike[str] | None = None,
) -> Report:
    workflows = [build for build in builds if build.kind == "workflow"]
    # With their old queues included, the tasks of activities that are gone are checked too.
    queues = {*queues_of(app, None), *(b.queue for b in builds if b.kind == "activity")}
    dropped = {(build.name, build.queue) for build in workflows if build.queue not in queues}
    lineage = Lineage(
        BuiltDefinition(b.name, fingerprint_of(b), {p.change_id: p for p in b.change_points})
        for b in workflows
    )
    contracts = ContractChecker(app, queues=queues_of(app, None))
    checker = RunChecker(app, None, frozenset(queues), lineage, contracts, frozenset(dropped))
    known = {(build.name, block) for build in builds for block in build.blocks}
    ahead = look_ahead_of(
        app, None, look_ahead, against, lambda type, block: (type, block_label(block)) in known
    )
    builder = ReportBuilder(checker, strict, accept, operator, ahead)
    for build in builds:
        builder.add(runs_of(with_values(build)))
    return builder.report(True, {})


def _stale(locked: Iterable[LockedBuild], wanted: Iterable[LockedBuild]) -> list[Problem]:
    have = list(map(_essence, locked))
    cause = "The lock file is behind the code, so the next build will not be checked against this."
    cure = "Run `dw lock APP`, and commit the file."
    names = dict.fromkeys(build.name for build in wanted if _essence(build) not in have)
    return [Problem("stale lock file", name, "", cause, cure) for name in names]


def _essence(build: LockedBuild) -> LockedBuild:
    """Return the build without what a rename or a reformat can change."""
    histories = tuple(
        replace(
            history,
            events=[
                replace(event, origin="") if hasattr(event, "origin") else event
                for event in history.events
            ],
        )
        for history in build.histories
    )
    return replace(build, histories=histories, unreached=(), blocks=())


def _sizes(builds: Iterable[LockedBuild]) -> dict[str, int]:
    return {build.label: len(build.histories) for build in builds}
