"""Generate the locked form of a workflow or an activity, the same on every machine."""

import ast
import hashlib
import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.definition import App, Definition
from driftway.model import events as e
from driftway.model.changes import DEFAULT_VERSION, ChangePoint
from driftway.model.failures import Failure
from driftway.model.locations import format_location
from driftway.model.names import DEFAULT_QUEUE
from driftway.model.status import Block
from driftway.release.lockfile.format import START_TIME, History, LockedBuild
from driftway.release.lockfile.placeholders import with_placeholders
from driftway.release.lookahead.explorer import Explorer, Line, Reached, new_run
from driftway.release.lookahead.inputs import Doubt
from driftway.release.lookahead.places import project_source
from driftway.release.samples import MOST, sample_calls

_LOCKED = "locked"
"""Replaces the fingerprint and the revision, which change with any edit or installed package."""
_ID_LENGTH = 10


class Wait(Struct, frozen=True):
    """An `await` in workflow code that no generated history reaches."""

    workflow: str
    location: str
    """`file:line`."""
    source: str


class Generated(Struct, frozen=True):
    build: LockedBuild
    older: list[LockedBuild] = []
    """Stand-ins for the builds from before each change point, whose runs take the old branches."""
    unreached: list[Wait] = []


def generate(app: App) -> list[Generated]:
    """Return each workflow, and each activity that none of the app's workflows calls."""
    called = {name for found in app.workflows.values() for name in found.contract.activities}
    return [
        *(_workflow(definition) for definition in app.workflows.values()),
        *(Generated(_activity(app, name)) for name in app.activities if name not in called),
    ]


def _activity(app: App, name: str) -> LockedBuild:
    activity = app.activities[name]
    queue = activity.queue or DEFAULT_QUEUE
    tasks = (
        e.ActivityScheduled(1, name, call.args, call.keywords, queue)
        for call in sample_calls(activity.signature)
    )
    return LockedBuild(
        kind="activity",
        name=name,
        number=1,
        queue=queue,
        contract=app.activity_contracts[name],
        histories=tuple(History(id=_id(None, [task]), events=[task]) for task in tasks),
    )


def _workflow(definition: Definition) -> Generated:
    points = {id: replace(p, location="") for id, p in sorted(definition.change_points.items())}
    searches = [_Search(definition, born_with) for born_with in (*_older_points(points), points)]
    unreached = _unreached(definition, {line for search in searches for line in search.lines})
    builds = (
        LockedBuild(
            kind="workflow",
            name=definition.name,
            number=1,
            queue=definition.queue or DEFAULT_QUEUE,
            change_points=tuple(search.born_with.values()),
            contract=definition.contract,
            blocks=search.blocks(),
            histories=tuple(search.histories()),
        )
        for search in searches
    )
    source = project_source(definition)
    *older, build = (with_placeholders(each, source) for each in builds)
    sources = tuple(sorted(wait.source for wait in unreached))
    return Generated(replace(build, unreached=sources), older, unreached)


def _older_points(points: Mapping[str, ChangePoint]) -> list[dict[str, ChangePoint]]:
    """Return change points that give each older version that the code still supports.

    The source does not say which change came first, so they are all undone, and then each alone.
    """

    def undone(versions: Mapping[str, int]) -> dict[str, ChangePoint]:
        return {
            id: replace(point, max_supported=versions.get(id, point.max_supported))
            for id, point in points.items()
            if versions.get(id) != DEFAULT_VERSION
        }

    older = {
        id: [version for version in range(p.min_supported, p.max_supported) if version != 0]
        for id, p in points.items()
        if not p.in_flight
    }
    oldest = {id: versions[0] for id, versions in older.items() if versions}
    alone = [{id: version} for id, versions in older.items() for version in versions]
    return [undone(versions) for versions in [oldest] * (len(oldest) > 1) + alone]


def block_label(block: Block) -> str:
    """Name an error by its type and source line. Its message differs between Python versions."""
    file, _, line = block.location.rpartition(":")
    return (
        f"{block.error} at: {linecache.getline(str(Path(file).absolute()), int(line or 0)).strip()}"
    )


class _Search:
    """Explores the runs that start with some change points, and keeps those that differ."""

    def __init__(self, definition: Definition, born_with: Mapping[str, ChangePoint]) -> None:
        self.born_with = born_with
        self.lines: set[Line] = set()
        """The lines of the user's code that ran."""
        self._children: dict[str | None, dict[str, History]] = {}
        self._seen: set[object] = set()
        self._blocks: dict[str, Doubt] = {}
        run = replace(new_run(definition), fingerprint=_LOCKED, change_points=born_with)
        # Every value here is made up, so each sample must be able to get as far as its branch.
        for reached in Explorer(definition, detours=MOST).explore([run]):
            self.lines |= reached.lines
            if reached.crash is not None:
                label = block_label(reached.crash.block)
                self._blocks[label] = min(reached.doubt, self._blocks.get(label, reached.doubt))
            elif reached.run.turns and self._shows_more(reached):
                self._keep(reached.run.turns, closes=reached.place is None)

    def blocks(self) -> tuple[str, ...]:
        return tuple(sorted(label for label, doubt in self._blocks.items() if doubt > Doubt.NONE))

    def histories(self) -> Iterator[History]:
        """Yield each history before those that continue it, in an order that edits keep."""
        pending: list[History] = []
        after: str | None = None
        while True:
            children = self._children.get(after, {}).values()
            pending += sorted(children, key=lambda history: history.id, reverse=True)
            if not pending:
                return
            yield pending[-1]
            after = pending.pop().id

    def _shows_more(self, reached: Reached) -> bool:
        """Return whether the run has a state, a sequence of steps or an input that is new."""
        turns = reached.run.turns
        names = {
            event.step: event.name
            for turn in turns
            for event in turn.events
            if isinstance(event, e.StepCommand)
        }

        def name(event: Any) -> object:
            return type(event), getattr(event, "name", names.get(getattr(event, "step", 0)))

        inputs = [event for event in turns[-1].events if isinstance(event, e.Input)]
        traits: set[object] = {(name(event), _payload(event)) for event in inputs}
        new_state = False
        if (place := reached.place) is not None:
            traits.add(place)
            if _has_commands(turns[-1]):
                traits.add((place, *map(name, turns[-1].events)))
            # Each further message, and each variation of a cancelled run, would add only bulk.
            new_state = reached.new and not place.cancelled and any(map(_has_commands, turns[-3:]))
        new = new_state or not traits <= self._seen
        self._seen |= traits
        return new

    def _keep(self, turns: Sequence[e.Turn], closes: bool) -> None:
        after: str | None = None
        for turn in turns:
            inputs: list[e.Event] = [event for event in turn.events if isinstance(event, e.Input)]
            id, siblings = _id(after, inputs), self._children.setdefault(after, {})
            if id not in siblings:
                last = closes and turn is turns[-1]
                events = [_portable(event) for event in (inputs if last else turn.events)]
                at = turn.at - START_TIME
                siblings[id] = History(id=id, after=after, at=at or 0, closes=last, events=events)
            after = id


def _has_commands(turn: e.Turn) -> bool:
    return any(isinstance(event, e.Command | e.WorkflowStarted) for event in turn.events)


def _payload(event: Any) -> bytes:
    outcome = getattr(event, "outcome", event)
    return bytes(getattr(outcome, "args", getattr(outcome, "result", Raw())))


def _id(after: str | None, inputs: Iterable[e.Event]) -> str:
    """Return an id that depends only on what the run was given, so that edits keep it."""
    return hashlib.sha256(msgspec.json.encode([after, *inputs])).hexdigest()[:_ID_LENGTH]


def _portable(event: Any) -> Any:
    """Return the event without what depends on the machine."""
    if origin := getattr(event, "origin", ""):
        return replace(event, origin=" ".join([_LOCKED, *origin.split(" ")[1:]]))
    if isinstance(event, e.UpdateFailed):
        return replace(event, failure=_without_traceback(event.failure))
    return event


def _without_traceback(failure: Failure) -> Failure:
    return replace(failure, traceback="", cause=failure.cause and _without_traceback(failure.cause))


def _unreached(definition: Definition, ran: set[Line]) -> list[Wait]:
    missed: set[Line] = set()
    for unit in definition.covered:
        file, calls = unit.context.source.filename, set(unit.calls)
        for function in ast.walk(unit.node):
            # The scanner leaves out the calls in an activity's body.
            if isinstance(function, ast.AsyncFunctionDef) and not calls.isdisjoint(
                node for statement in function.body for node in ast.walk(statement)
            ):
                waits = (node for node in ast.walk(function) if isinstance(node, ast.Await))
                missed |= {(file, node.lineno) for node in waits} - ran
    return [
        Wait(definition.name, format_location(file, line), linecache.getline(file, line).strip())
        for file, line in sorted(missed)
    ]
