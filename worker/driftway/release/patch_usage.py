"""The ledger: which runs are on which version of each change, and the next safe edit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from driftway.client import Client
from driftway.definition import App, Definition
from driftway.model.changes import DEFAULT_VERSION, ChangeKind, ChangePoint
from driftway.model.config.settings import load_markers
from driftway.model.events import VersionMarkerRecorded
from driftway.model.exports import Export
from driftway.model.names import EVERY_MARKER, NO_MARKER
from driftway.model.status import OPEN
from driftway.release import stored_runs
from driftway.release.lineage import Lineage
from driftway.release.replay import forecast, replay_run
from driftway.release.stored_runs import Progress
from driftway.store.reads import histories
from driftway.store.reads.histories import Scope
from driftway.store.writes import workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.worker import Served, app_of
from driftway.worker.workflows.watchdog import WATCHDOG

Step = Literal["keep", "raise_min_supported", "deprecate_patch", "remove"]

_EXAMPLES = 5


class Patch(Struct, frozen=True, kw_only=True):
    workflow: str
    change_id: str
    kind: ChangeKind
    min_supported: int
    max_supported: int
    location: str
    open: dict[int, int]
    """Open runs that have reached it, by version."""
    not_reached: dict[int, int]
    """Open runs that have not, by the version that they will get."""
    closed: dict[int, int]
    """Closed runs that a query would replay through it, by version."""
    unreplayable: int
    """Open runs that this code cannot replay. Any of them may need an old branch."""
    next_step: Step
    """It is safe for open runs."""
    next_min_supported: int | None
    edit: str
    blocking_runs: int
    """With `keep`: the open runs in the way of the next edit."""
    blocking_examples: list[str]
    blocking_workers: list[str]
    """With `keep`: the live workers whose code still starts such runs."""
    breaks_closed: int
    """Closed runs that could no longer be queried after the next edit."""


class _Position(Struct, frozen=True):
    """Where a run stands at one change point. The version is None if its replay failed first."""

    is_open: bool
    reached: bool
    version: int | None
    needs_call: bool
    """Its marker allowed other versions too, so it cannot replay without a call."""


class _Peer(Struct, frozen=True):
    """A live worker's definition of the same workflow, where it is not past this change."""

    member: WorkerInfo
    fingerprint: str
    point: ChangePoint | None

    def gives(self, run: Export) -> int:
        if self.point is None:
            return DEFAULT_VERSION
        return forecast(run, self.point, self.fingerprint, self.member.marker or None)


class _Account:
    def __init__(self, definition: Definition, point: ChangePoint, peers: list[_Peer]) -> None:
        self.definition = definition
        self.point = point
        self.peers = peers
        self.counts: Counter[_Position] = Counter()
        self.examples: dict[_Position, list[str]] = {}

    def add(self, workflow_id: str, position: _Position) -> None:
        self.counts[position] += 1
        if self.counts[position] <= _EXAMPLES:
            self.examples.setdefault(position, []).append(workflow_id)

    def _by_version(self, is_open: bool, reached: bool) -> dict[int, int]:
        counts: Counter[int] = Counter()
        for at, count in self.counts.items():
            if (at.is_open, at.reached) == (is_open, reached) and at.version is not None:
                counts[at.version] += count
        return dict(sorted(counts.items()))

    def absorb(self, other: "_Account") -> None:
        self.peers += other.peers
        self.counts += other.counts
        for position, ids in other.examples.items():
            self.examples.setdefault(position, []).extend(ids)

    def _in_the_way(self, floor: int, removing: bool) -> tuple[list[_Position], list[_Peer]]:
        """Of dropping the versions below `floor` and, if `removing`, the call too."""
        positions = [
            at
            for at in self.counts
            if at.version is None or at.version < floor or (removing and at.needs_call)
        ]
        peers = [
            peer
            for peer in self.peers
            if (point := peer.point) is None
            or point.max_supported < floor
            or (removing and point.min_supported != point.max_supported)
        ]
        return positions, peers

    def close(self, site: "_Account") -> Patch:
        """`site` has the runs and workers of every workflow that shares this call."""
        point = self.point
        low, high = point.min_supported, point.max_supported
        removing = low == high
        in_use = [at.version for at in site.counts if at.is_open and at.version is not None]
        in_use += [
            DEFAULT_VERSION if p.point is None else p.point.max_supported for p in site.peers
        ]
        floor = high if removing else min(max(min(in_use, default=high), low + 1), high)
        positions, peers = site._in_the_way(floor, removing)
        runs = [at for at in positions if at.is_open]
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
            unreplayable=sum(n for at, n in self.counts.items() if at.version is None),
            next_step=step,
            next_min_supported=floor if step == "raise_min_supported" else None,
            edit=_edit(point, step, floor),
            blocking_runs=sum(site.counts[at] for at in runs),
            blocking_examples=[id for at in runs for id in site.examples[at]][:_EXAMPLES],
            blocking_workers=sorted({peer.member.id: peer.member.name for peer in peers}.values()),
            breaks_closed=sum(site.counts[at] for at in positions if not at.is_open),
        )


def _spelled(point: ChangePoint, low: int) -> str:
    least = "DEFAULT_VERSION" if low == DEFAULT_VERSION else low
    bounds = f", {least}, {point.max_supported}" if point.kind == "get_version" else ""
    flag = ", in_flight=True" if point.in_flight else ""
    return f"{point.kind}({_quoted(point.change_id)}{bounds}{flag})"


def _quoted(text: str) -> str:
    return repr(text) if '"' in text else f'"{repr(text)[1:-1]}"'


def _edit(point: ChangePoint, step: Step, floor: int) -> str:
    call = _spelled(point, point.min_supported)
    if step == "keep":
        return f"Keep {call} as it is."
    if step == "remove":
        return f"Delete {call}, and never use its id again."
    if step == "deprecate_patch":
        new = f"deprecate_patch({_quoted(point.change_id)})"
        return f"Replace {call} with {new}, and keep only the new branch."
    return f"Replace {call} with {_spelled(point, floor)}, and delete the branches below {floor}."


class PatchCounter:
    def __init__(
        self, app: App, marker: str | None, members: Sequence[WorkerInfo], lineage: Lineage
    ) -> None:
        self._marker = marker
        self._lineage = lineage
        self._accounts = {
            name: [
                _Account(definition, point, self._peers(members, name, id))
                for id, point in definition.change_points.items()
            ]
            for name, definition in app.workflows.items()
            if definition.change_points
        }
        self.types = list(self._accounts)

    def _peers(self, members: Sequence[WorkerInfo], type: str, change_id: str) -> list[_Peer]:
        return [
            _Peer(member, fingerprint, self._lineage.points(type, fingerprint).get(change_id))
            for member in members
            for name, fingerprint in zip(member.workflows, member.fingerprints, strict=True)
            if name == type and not self._lineage.has_removed(type, fingerprint, change_id)
        ]

    def add(self, runs: Iterable[Export]) -> None:
        with WATCHDOG:
            for run in runs:
                self._add(run, self._accounts[run.type])

    def _add(self, run: Export, accounts: list[_Account]) -> None:
        is_open = run.status in OPEN
        replayed = replay_run(run, accounts[0].definition, compare=False)
        if not is_open and not replayed.complete:
            return  # It cannot be queried as it is.
        wide = {
            event.change_id
            for turn in run.turns
            for event in turn.events
            if type(event) is VersionMarkerRecorded and event.min_supported != event.max_supported
        }
        for account in accounts:
            id = account.point.change_id
            version = replayed.answers.get(id) if replayed.complete else None
            reached = version is not None
            if self._lineage.has_removed(run.type, run.fingerprint, id) and version == -1:
                version = account.point.max_supported
            if not reached and replayed.complete:
                if not is_open:
                    continue
                version = self._will_get(run, account)
            account.add(run.workflow_id, _Position(is_open, reached, version, id in wide))

    def _will_get(self, run: Export, account: _Account) -> int:
        """The oldest version that this code, or any worker that may take the run, would give."""
        marker = run.compatibility or NO_MARKER
        versions = [p.gives(run) for p in account.peers if p.member.serves(run.queue, marker)]
        own = forecast(run, account.point, account.definition.fingerprint, self._marker)
        return min([own, *versions])

    def close(self) -> list[Patch]:
        accounts = [account for accounts in self._accounts.values() for account in accounts]
        # A call in a helper or a base class is one line to edit, for every workflow that has it.
        sites: dict[ChangePoint, _Account] = {}
        for account in accounts:
            empty = _Account(account.definition, account.point, [])
            sites.setdefault(account.point, empty).absorb(account)
        return [account.close(sites[account.point]) for account in accounts]


async def patches(
    client: Client,
    *served: Served,
    markers: Iterable[str] | str = EVERY_MARKER,
    closed: bool = True,
    progress: Progress | None = None,
) -> list[Patch]:
    """Every change point of this code, counted by replay. Nothing is written.

    `markers` narrows it to the runs and workers of those markers, and to runs with none.

        for patch in await patches(client, orders):
            print(patch.change_id, patch.edit)
    """
    app, database = app_of(served), await client.connection().database()
    named = [NO_MARKER, *load_markers("", markers)[1]]
    members = [
        member
        for member in await workers.live(database)
        if EVERY_MARKER in named or member.marker in named
    ]
    lineage = await stored_runs.lineage_of(database, list(app.workflows))
    ledger = PatchCounter(app, client.settings.compatibility, members, lineage)
    scope = Scope(markers=named, types=ledger.types, closed=closed)
    async for page in stored_runs.pages(
        database, await histories.select(database, scope), progress
    ):
        ledger.add(stored_runs.export_of(row, lineage, database.seals) for row in page)
    return ledger.close()
