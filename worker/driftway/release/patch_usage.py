"""Count the runs on each version of each change point, and find the next safe edit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from driftway.client import Client
from driftway.client.client import connector_of
from driftway.definition import App, Definition
from driftway.model.blob_references import BlobError
from driftway.model.changes import DEFAULT_VERSION, ChangeKind, ChangePoint
from driftway.model.config.settings import load_markers
from driftway.model.envelopes import PayloadEnvelope
from driftway.model.events import VersionMarkerRecorded
from driftway.model.exports import Export
from driftway.model.names import EVERY_MARKER, NO_MARKER
from driftway.model.status import OPEN
from driftway.release import stored_runs
from driftway.release.lineage import Lineage
from driftway.release.replay import predict_version, replay_run
from driftway.release.stored_runs import Progress
from driftway.store.reads import builds, histories
from driftway.store.reads.builds import RunGroup
from driftway.store.reads.histories import RunScope, StoredRun
from driftway.store.writes import workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.worker import Served, app_of
from driftway.worker.workflows.watchdog import WATCHDOG

Step = Literal["keep", "raise_min_supported", "deprecate_patch", "remove"]

_EXAMPLES = 5


class Patch(Struct, frozen=True, kw_only=True):
    """The use of one change point by stored runs, and the next safe edit to it.

    ```python
    for patch in await patches(client, orders):
        if patch.next_step != "keep":
            print(f"{patch.location}: {patch.edit}")
    ```
    """

    workflow: str
    change_id: str
    kind: ChangeKind
    min_supported: int
    max_supported: int
    location: str
    open: dict[int, int]
    """Counts of open runs that have reached the change point, by version."""
    not_reached: dict[int, int]
    """Counts of open runs that have not reached it, by the version that they will get."""
    closed: dict[int, int]
    """Counts of closed runs that passed it, by version. A query on such a run replays it."""
    unreplayable: int
    """The number of open runs that this code cannot replay. Any of them may need an old branch."""
    next_step: Step
    """The next edit that is safe for every open run."""
    next_min_supported: int | None
    edit: str
    blocking_runs: int
    """With `keep`: the number of open runs that prevent the next edit."""
    blocking_examples: list[str]
    blocking_workers: list[str]
    """With `keep`: the live workers whose code still starts runs that would prevent it."""
    breaks_closed: int
    """The number of closed runs that could no longer be queried after the next edit."""


class _Position(Struct, frozen=True):
    """A run's state at one change point. The version is None if the run's replay failed."""

    is_open: bool
    reached: bool
    version: int | None
    needs_call: bool
    """The run's version marker allowed several versions, so replay needs the call to stay."""


class _LiveDefinition(Struct, frozen=True):
    """A live worker's definition of the same workflow, unless it has removed this change point."""

    worker: WorkerInfo
    fingerprint: str
    point: ChangePoint | None

    def version_for(self, run: Export) -> int:
        if self.point is None:
            return DEFAULT_VERSION
        return predict_version(run, self.point, self.fingerprint, self.worker.marker or None)


class _Usage:
    """The runs and live workers that depend on one change point of one workflow."""

    def __init__(
        self, definition: Definition, point: ChangePoint, peers: list[_LiveDefinition]
    ) -> None:
        self.definition = definition
        self.point = point
        self.peers = peers
        self.counts: Counter[_Position] = Counter()
        self.examples: dict[_Position, list[str]] = {}

    def add(self, position: _Position, examples: list[str], count: int = 1) -> None:
        if self.counts[position] < _EXAMPLES:
            self.examples.setdefault(position, []).extend(examples)
        self.counts[position] += count

    def _by_version(self, is_open: bool, reached: bool) -> dict[int, int]:
        counts: Counter[int] = Counter()
        for position, count in self.counts.items():
            if (position.is_open, position.reached) == (
                is_open,
                reached,
            ) and position.version is not None:
                counts[position.version] += count
        return dict(sorted(counts.items()))

    def merge(self, other: "_Usage") -> None:
        self.peers += other.peers
        self.counts += other.counts
        for position, ids in other.examples.items():
            self.examples.setdefault(position, []).extend(ids)

    def _blockers(
        self, floor: int, removing: bool
    ) -> tuple[list[_Position], list[_LiveDefinition]]:
        """Return the runs and workers that need a version below `floor`, or the removed call."""
        positions = [
            position
            for position in self.counts
            if position.version is None
            or position.version < floor
            or (removing and position.needs_call)
        ]
        peers = [
            peer
            for peer in self.peers
            if (point := peer.point) is None
            or point.max_supported < floor
            or (removing and point.min_supported != point.max_supported)
        ]
        return positions, peers

    def to_patch(self, site: "_Usage") -> Patch:
        """Build the result. `site` has the runs and workers of every workflow sharing this call."""
        point = self.point
        low, high = point.min_supported, point.max_supported
        removing = low == high
        in_use = [
            position.version
            for position in site.counts
            if position.is_open and position.version is not None
        ]
        in_use += [
            DEFAULT_VERSION if p.point is None else p.point.max_supported for p in site.peers
        ]
        floor = high if removing else min(max(min(in_use, default=high), low + 1), high)
        positions, peers = site._blockers(floor, removing)
        runs = [position for position in positions if position.is_open]
        step: Step = (
            "keep"
            if runs or peers
            else "remove"
            if removing
            else "deprecate_patch"
            if point.kind == "patched"
            else "raise_min_supported"
        )
        return Patch(
            workflow=self.definition.name,
            change_id=point.change_id,
            kind=point.kind,
            min_supported=low,
            max_supported=high,
            location=point.location,
            open=self._by_version(True, True),
            not_reached=self._by_version(True, False),
            closed=self._by_version(False, True),
            unreplayable=sum(n for position, n in self.counts.items() if position.version is None),
            next_step=step,
            next_min_supported=floor if step == "raise_min_supported" else None,
            edit=_edit(point, step, floor),
            blocking_runs=sum(site.counts[position] for position in runs),
            blocking_examples=[id for position in runs for id in site.examples[position]][
                :_EXAMPLES
            ],
            blocking_workers=sorted({peer.worker.id: peer.worker.name for peer in peers}.values()),
            breaks_closed=sum(
                site.counts[position] for position in positions if not position.is_open
            ),
        )


def _call_source(point: ChangePoint, low: int) -> str:
    """Return the call as source code, with `low` as its lowest supported version."""
    least = "DEFAULT_VERSION" if low == DEFAULT_VERSION else low
    bounds = f", {least}, {point.max_supported}" if point.kind == "get_version" else ""
    flag = ", in_flight=True" if point.in_flight else ""
    return f"{point.kind}({_quoted(point.change_id)}{bounds}{flag})"


def _quoted(text: str) -> str:
    return repr(text) if '"' in text else f'"{repr(text)[1:-1]}"'


def _edit(point: ChangePoint, step: Step, floor: int) -> str:
    call = _call_source(point, point.min_supported)
    if step == "keep":
        return f"Keep {call} as it is."
    if step == "remove":
        return f"Delete {call}, and never use its id again."
    if step == "deprecate_patch":
        new = f"deprecate_patch({_quoted(point.change_id)})"
        return f"Replace {call} with {new}, and keep only the new branch."
    return (
        f"Replace {call} with {_call_source(point, floor)}, and delete the branches below {floor}."
    )


class PatchCounter:
    """Replays the runs that `patches` adds, and counts them at each change point of the app."""

    def __init__(
        self, app: App, marker: str | None, live_workers: Sequence[WorkerInfo], lineage: Lineage
    ) -> None:
        self._marker = marker
        self._lineage = lineage
        self._usages = {
            name: [
                _Usage(definition, point, self._peers(live_workers, name, id))
                for id, point in definition.change_points.items()
            ]
            for name, definition in app.workflows.items()
            if definition.change_points
        }
        self.types = list(self._usages)
        self._live_workers = live_workers
        self._elsewhere: list[_Usage] = []
        """The uses of the same change ids by workflows that this app does not have."""

    def add_other_workflow(self, type: str, runs: Sequence[RunGroup]) -> None:
        """Count another app's workflow, which may share a helper. Its runs cannot be replayed."""
        own = {usage.point: usage for usages in self._usages.values() for usage in usages}
        for point, usage in own.items():
            id = point.change_id
            if self._lineage.has_had(type, id):
                other = _Usage(usage.definition, point, self._peers(self._live_workers, type, id))
                for group in runs:
                    other.add(self._stored_position(group, point), group.examples, group.count)
                self._elsewhere.append(other)

    def _stored_position(self, runs: RunGroup, point: ChangePoint) -> _Position:
        """Tell from their rows alone where runs stand. In doubt, they are on the old branch."""
        id, lineage = point.change_id, self._lineage
        born = lineage.points(runs.type, runs.fingerprint).get(id)
        if id in runs.versions:
            return _Position(True, True, runs.versions[id], born is None or not born.is_settled)
        if runs.fingerprint is None or lineage.has_removed(runs.type, runs.fingerprint, id):
            return _Position(True, False, point.max_supported, False)
        if born is None or (runs.marker and id not in lineage.build_points(runs.type, runs.marker)):
            return _Position(True, False, DEFAULT_VERSION, False)
        return _Position(True, False, born.max_supported, False)

    def _peers(
        self, live_workers: Sequence[WorkerInfo], type: str, change_id: str
    ) -> list[_LiveDefinition]:
        return [
            _LiveDefinition(
                worker, fingerprint, self._lineage.points(type, fingerprint).get(change_id)
            )
            for worker in live_workers
            for name, fingerprint in zip(worker.workflows, worker.fingerprints, strict=True)
            if name == type and not self._lineage.has_removed(type, fingerprint, change_id)
        ]

    def add(self, runs: Iterable[Export]) -> None:
        with WATCHDOG:
            for run in runs:
                self._add(run, self._usages[run.type])

    def add_stored(self, rows: Sequence[StoredRun], envelope: PayloadEnvelope) -> None:
        readable = (row for row in rows if not isinstance(row.error, BlobError))
        self.add(stored_runs.export_of(row, self._lineage, envelope) for row in readable)
        for row in rows:
            if isinstance(row.error, BlobError) and row.status in OPEN:
                # It may be on any branch once its blob is restored.
                for usage in self._usages[row.type]:
                    usage.add(_Position(True, False, None, False), [row.workflow_id])

    def _add(self, run: Export, usages: list[_Usage]) -> None:
        is_open = run.status in OPEN
        replayed = replay_run(run, usages[0].definition, compare=False)
        if not is_open and not replayed.complete:
            return  # It cannot be queried even now, so no edit can make it worse.
        multi_version = {
            event.change_id
            for turn in run.turns
            for event in turn.events
            if type(event) is VersionMarkerRecorded and event.min_supported != event.max_supported
        }
        for usage in usages:
            id = usage.point.change_id
            version = replayed.answers.get(id) if replayed.complete else None
            reached = version is not None
            if self._lineage.has_removed(run.type, run.fingerprint, id) and version == -1:
                version = usage.point.max_supported
            if not reached and replayed.complete:
                if not is_open or id in replayed.out_of_reach:
                    continue
                version = self._predict_version(run, usage)
            usage.add(_Position(is_open, reached, version, id in multi_version), [run.workflow_id])

    def _predict_version(self, run: Export, usage: _Usage) -> int:
        """Return the oldest version that this code, or any worker that may take the run, gives."""
        marker = run.compatibility or NO_MARKER
        versions = [p.version_for(run) for p in usage.peers if p.worker.serves(run.queue, marker)]
        own = predict_version(run, usage.point, usage.definition.fingerprint, self._marker)
        return min([own, *versions])

    def patches(self) -> list[Patch]:
        usages = [usage for usages in self._usages.values() for usage in usages]
        # A call in a helper or a base class is shared by several workflows. It is one line to edit,
        # so the advice must be safe for all of them.
        sites: dict[ChangePoint, _Usage] = {}
        for usage in (*usages, *self._elsewhere):
            empty = _Usage(usage.definition, usage.point, [])
            sites.setdefault(usage.point, empty).merge(usage)
        return [usage.to_patch(sites[usage.point]) for usage in usages]


async def patches(
    client: Client,
    *served: Served,
    markers: Iterable[str] | str = EVERY_MARKER,
    closed: bool = True,
    progress: Progress | None = None,
) -> list[Patch]:
    """Report how each `patched()` or `get_version()` call in this code is used, by replaying runs.

    Nothing is written. `markers` limits the count to the runs and workers of those compatibility
    markers, plus the runs that have none. `closed=False` leaves out closed runs.

    ```python
    for patch in await patches(client, orders):
        print(patch.change_id, patch.edit)
    ```
    """
    app, database = app_of(served), await connector_of(client).database()
    named = [NO_MARKER, *load_markers("", markers)[1]]
    live_workers = [
        worker
        for worker in await workers.live(database)
        if EVERY_MARKER in named or worker.marker in named
    ]
    ids = [id for definition in app.workflows.values() for id in definition.change_points]
    others = [t for t in await builds.types_with_changes(database, ids) if t not in app.workflows]
    lineage = await stored_runs.lineage_of(database, [*app.workflows, *others])
    counter = PatchCounter(app, client.settings.compatibility, live_workers, lineage)
    for type in others:
        counter.add_other_workflow(type, await builds.open_runs(database, [type], named))
    scope = RunScope(markers=named, types=counter.types, closed=closed)
    async for page in stored_runs.pages(
        database, await histories.select(database, scope), progress
    ):
        counter.add_stored(page, database.envelope)
    return counter.patches()
