"""What a worker knows about the change points of other builds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from driftway.definition import Definition
from driftway.model.changes import ChangePoint, Points
from driftway.model.errors import VersionNotSupportedError
from driftway.model.status import Block
from driftway.replay import Deployment
from driftway.store.database import Database
from driftway.store.reads import builds
from driftway.store.reads.builds import BuiltDefinition
from driftway.store.writes import workers
from driftway.store.writes.turns import LoadedRun
from driftway.store.writes.workers import WorkerInfo

_Origin = tuple[str, str | None, str, str]
"""A run's type, fingerprint, compatibility marker and queue."""


class KnownChanges:
    """Supplies the version rule's `Deployment`, and finds the runs that are newer than this build.

    `RunLoader` owns it, and calls `learn` with the rows of each load.
    """

    def __init__(
        self, workflows: Mapping[str, Definition], database: Database, compatibility: str | None
    ) -> None:
        self._workflows = workflows
        self._database = database
        self._marker = compatibility or ""
        self._stored: dict[str, Points] = {
            definition.fingerprint: definition.change_points for definition in workflows.values()
        }
        self._builds: dict[tuple[str, str], Points] = {}
        self._settled: set[_Origin] = set()
        """The origins about which Postgres can have nothing new to say."""
        self._blocks: dict[_Origin, Block | None] = {}
        self._workflow_names: set[str] = set()
        self.deployment = Deployment(
            compatibility, self._stored, builds=self._builds, workflow_names=self._workflow_names
        )

    async def learn(self, rows: Sequence[LoadedRun]) -> None:
        origins = {(row.type, row.fingerprint, row.marker, row.queue) for row in rows}
        unsettled: defaultdict[str, list[_Origin]] = defaultdict(list)
        for origin in origins - self._settled:
            type, fingerprint, marker, _ = origin
            if type not in self._workflows:
                continue
            if self._workflows[type].activity is not None:
                if await builds.definitions(self._database, [type]):
                    self._workflow_names.add(type)
                self._settled.add(origin)
                continue
            if fingerprint and fingerprint not in self._stored:
                points = await workers.change_points(self._database, type, fingerprint)
                self._stored[fingerprint] = points
            if self._missing(origin) or self._unknown_to_build(origin):
                unsettled[type].append(origin)
            else:
                self._settled.add(origin)
        for type, group in unsettled.items():
            stored = await builds.definitions(self._database, [type])
            live = await workers.live(self._database) if any(map(self._missing, group)) else []
            for origin in group:
                marker = origin[2]
                self._builds[type, marker] = builds.points_of_build(stored, marker)
                self._blocks[origin] = self._block(origin, stored, live)

    def block_for(self, row: LoadedRun) -> Block | None:
        """Return why this build must leave a loaded run alone, if it must."""
        if not self._blocks:
            return None
        return self._blocks.get((row.type, row.fingerprint, row.marker, row.queue))

    def _born_with(self, origin: _Origin) -> Points:
        type, fingerprint, _, _ = origin
        return self._stored[fingerprint or self._workflows[type].fingerprint]

    def _missing(self, origin: _Origin) -> list[ChangePoint]:
        """Return the changes that these runs started with, and that this build would skip."""
        own = self._workflows[origin[0]].change_points
        return [point for point in self._born_with(origin).values() if _skips(own, point)]

    def _unknown_to_build(self, origin: _Origin) -> bool:
        """Return whether the runs' own build is not known to have all that they started with."""
        type, _, marker, _ = origin
        if not (marker and self._marker and marker != self._marker):
            return False
        known = self._builds.get((type, marker), {})
        return any(not _has(known, point) for point in self._born_with(origin).values())

    def _block(
        self, origin: _Origin, stored: Sequence[BuiltDefinition], live: Sequence[WorkerInfo]
    ) -> Block | None:
        type, fingerprint, marker, queue = origin
        serving = {id for w in live if w.serves(queue, marker) for id in w.fingerprints}
        order = [each.fingerprint for each in sorted(stored, key=lambda d: d.loaded_at or 0)]
        own = self._workflows[type].fingerprint
        for point in self._missing(origin):
            if marker and not _has(self._builds[type, marker], point):
                continue  # The run's compatibility marker keeps it on the old branch anyway.
            offered = any(d.fingerprint in serving and _has(d.change_points, point) for d in stored)
            # A worker that merely outlived the newer ones is no sign that anyone chose to go back.
            rolled_back = own in order and fingerprint in order[: order.index(own)]
            if offered or not rolled_back:
                message = (
                    f"The run started with version {point.max_supported} of the change "
                    f"{point.change_id!r}, which this build lacks. Start a worker that has it. To "
                    "roll the change back, stop those workers and then restart one of this build."
                )
                return Block(VersionNotSupportedError.__name__, message, point.location, own)
        return None


def _has(points: Points, point: ChangePoint) -> bool:
    found = points.get(point.change_id)
    return found is not None and found.max_supported >= point.max_supported


def _skips(points: Points, point: ChangePoint) -> bool:
    # A call with one version left is there to be removed.
    return not _has(points, point) and (point.change_id in points or not point.is_settled)
