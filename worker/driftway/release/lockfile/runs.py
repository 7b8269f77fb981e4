"""Turn a locked build into the runs that the check would have found in a database."""

from collections.abc import Iterator

from msgspec.structs import replace

from driftway.model import events as e
from driftway.model.contracts import StoredContract
from driftway.model.exports import FORMAT, Export
from driftway.release.lockfile.format import START_TIME, LockedBuild

_OTHER_SERVICE = "another service"


def fingerprint_of(build: LockedBuild) -> str:
    """Return a fingerprint that no code has, so that the check treats every build as an edit."""
    return f"locked:{build.label}"


def contract_of(build: LockedBuild) -> StoredContract:
    return StoredContract(
        kind=build.kind,
        name=build.name,
        fingerprint=fingerprint_of(build),
        marker="",
        first_loaded_at=0,
        loaded_at=0,
        contract=build.contract,
    )


def runs_of(build: LockedBuild) -> Iterator[Export]:
    """Yield each history twice: with its last inputs still unread, and after their turn."""
    is_workflow = build.kind == "workflow"
    fingerprint = fingerprint_of(build)
    blank = Export(
        format=FORMAT,
        workflow_id="",
        run_id="00000000-0000-7000-8000-000000000000",
        type=build.name if is_workflow else _OTHER_SERVICE,
        queue=build.queue if is_workflow else "",
        compatibility=None,
        status="running",
        fingerprint=fingerprint,
        change_points={point.change_id: point for point in build.change_points},
        start=None,
        unread=[],
        turns=[],
        contracts=(contract_of(build),),
    )
    turns: dict[str | None, list[e.Turn]] = {None: []}
    for history in build.histories:
        run = replace(blank, workflow_id=f"{build.label}/{history.id}", turns=turns[history.after])
        events = list(history.events)
        if events and isinstance(started := events[0], e.WorkflowStarted):
            events[0] = replace(started, workflow_definition_fingerprint=fingerprint)
            yield replace(run, start=e.Start(started.args), fingerprint=None, change_points={})
        elif unread := [event for event in events if isinstance(event, e.Delivery)]:
            yield replace(run, unread=unread)
        if not history.closes:
            turns[history.id] = [*run.turns, e.Turn(START_TIME + history.at, events)]
            yield replace(run, turns=turns[history.id])
