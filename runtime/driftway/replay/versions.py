"""The version rule, and one run's answers under it."""

from collections.abc import Mapping
from types import FrameType

from msgspec import Struct

from driftway.definition import Definition, check_call_site
from driftway.model.changes import DEFAULT_VERSION, ChangeKind, ChangePoint
from driftway.model.errors import DefinitionError, NondeterminismError, VersionNotSupportedError
from driftway.model.events import VersionMarkerRecorded, WorkflowStarted
from driftway.model.locations import place
from driftway.replay.journal import Journal


class Deployment(Struct, frozen=True):
    """What the version rule needs to know of the process that takes a live turn."""

    compatibility: str | None = None
    """Its current marker."""
    stored: Mapping[str, Mapping[str, ChangePoint]] = {}
    """The change points of stored definitions, by fingerprint."""


class Question(Struct, frozen=True, kw_only=True):
    min_supported: int
    max_supported: int
    recorded: int | None
    """The version in this turn's marker for the id."""
    replaying: bool
    in_flight: bool
    run_marker: str | None
    worker_marker: str | None
    run_fingerprint: str | None
    loaded_fingerprint: str
    born_with: ChangePoint | None
    """The change point as the run's own definition had it."""


def resolve(q: Question) -> tuple[int, bool]:
    """The version, and whether to write a marker. docs/versioning.md has this as a table."""
    if q.recorded is not None:
        return q.recorded, False
    if q.replaying:
        return DEFAULT_VERSION, False
    if q.in_flight:
        return q.max_supported, True
    foreign = q.run_marker and q.worker_marker and q.run_marker != q.worker_marker
    if foreign and q.min_supported <= DEFAULT_VERSION <= q.max_supported:
        return DEFAULT_VERSION, False
    if q.run_fingerprint == q.loaded_fingerprint:
        return q.max_supported, True
    if q.born_with is not None:
        return max(q.min_supported, min(q.born_with.max_supported, q.max_supported)), True
    return DEFAULT_VERSION, False


class Versions:
    def __init__(self, definition: Definition, deployment: Deployment, journal: Journal) -> None:
        self._definition = definition
        self._deployment = deployment
        self._journal = journal
        self.answers: dict[str, int] = {}
        self._sites: dict[str, tuple[str, int]] = {}
        self.markers: dict[str, VersionMarkerRecorded] = {}
        """Those of the turn being replayed that the code has not yet asked for."""
        self._passed: set[str] = set()
        self.deprecated_early: list[str] = []
        self.decided: list[tuple[str, int]] = []
        """Answers that were given live. Those that write no marker are nowhere else."""

    def ask(
        self,
        run: WorkflowStarted,
        kind: ChangeKind,
        change_id: str,
        low: int,
        high: int,
        in_flight: bool,
        at: FrameType,
    ) -> int:
        site = (at.f_code.co_filename, at.f_lineno)
        if self._sites.setdefault(change_id, site) != site:
            raise DefinitionError(
                f"The change id {change_id!r} is used at {place(*self._sites[change_id])} and at "
                f"{place(*site)}. Ask once and keep the answer, or give each place its own id."
            )
        version = self.answers.get(change_id)
        if version is None:
            if change_id not in self._definition.change_points:
                check_call_site(at)
            version = self._decide(run, kind, change_id, low, high, in_flight)
            self.answers[change_id] = version
        if kind != "deprecate_patch" and not low <= version <= high:
            raise VersionNotSupportedError(
                f"The run is on version {version} of the change {change_id!r}, and this code "
                f"supports {low} to {high}. Deploy code that supports version {version}."
            )
        return version

    def _decide(
        self,
        run: WorkflowStarted,
        kind: ChangeKind,
        change_id: str,
        low: int,
        high: int,
        in_flight: bool,
    ) -> int:
        marker = self.markers.pop(change_id, None)
        if change_id in self._passed:
            raise NondeterminismError(self._moved(change_id))
        if marker is not None and (marker.kind == "get_version") != (kind == "get_version"):
            raise NondeterminismError(
                f"The change {change_id!r} was recorded by {marker.kind}(), and the code now asks "
                f"with {kind}(). Put the old call back, and use a new id for the new one."
            )
        fingerprint = run.workflow_definition_fingerprint
        version, write = resolve(
            Question(
                min_supported=low,
                max_supported=high,
                recorded=None if marker is None else marker.version,
                replaying=self._journal.replaying,
                # Only the new branch is left, so every run that gets here live takes it.
                in_flight=in_flight or kind == "deprecate_patch",
                run_marker=run.compatibility,
                worker_marker=self._deployment.compatibility,
                run_fingerprint=fingerprint,
                loaded_fingerprint=self._definition.fingerprint,
                born_with=self._deployment.stored.get(fingerprint or "", {}).get(change_id),
            )
        )
        if not self._journal.replaying:
            self.decided.append((change_id, version))
        if write:
            self._journal.record(VersionMarkerRecorded(change_id, version, low, high, kind))
        if kind == "deprecate_patch" and version == DEFAULT_VERSION:
            self.deprecated_early.append(change_id)
        return version

    def end_turn(self) -> None:
        for change_id, marker in self.markers.items():
            required = marker.min_supported != marker.max_supported
            if change_id in self.answers or (
                required and change_id in self._definition.change_points
            ):
                raise NondeterminismError(self._moved(change_id))
            if required:
                raise NondeterminismError(
                    f"History has a marker for the change {change_id!r}, and the code no longer "
                    f"asks for it. Put the {marker.kind}() call back until such runs close."
                )
            self._passed.add(change_id)
        self.markers.clear()

    def cure(self) -> str | None:
        """The likely cause of a divergence, where the run's versions point to one."""
        if self.deprecated_early:
            return (
                f"The patch {self.deprecated_early[-1]!r} was deprecated too early: this run took "
                "the old branch. Put patched() and that branch back until such runs close."
            )
        for change_id, marker in self.markers.items():
            if change_id in self.answers:
                return self._moved(change_id)
            if marker.min_supported != marker.max_supported:
                return (
                    f"The run is on version {marker.version} of the change {change_id!r}, which "
                    f"this code has not asked for. Deploy code that has that {marker.kind}() call."
                )
        return None

    def _moved(self, change_id: str) -> str:
        site = self._sites.get(change_id)
        where = place(*site) if site else self._definition.change_points[change_id].location
        return (
            f"The call for the change {change_id!r} ({where}) is no longer reached in the turn "
            "that recorded it. Move it back to where it was."
        )
