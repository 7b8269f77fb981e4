"""The version rule behind `patched()` and `get_version()`, and one run's answers under it.

docs/versioning.md has the rule as a table.
"""

from collections.abc import Callable, Container, Mapping
from types import FrameType

from msgspec import Raw, Struct

from driftway.definition import Definition, check_call_site, unseen_call_error
from driftway.model.changes import DEFAULT_VERSION, ChangeKind, ChangePoint, Points
from driftway.model.errors import DefinitionError, NondeterminismError, VersionNotSupportedError
from driftway.model.events import VersionMarkerRecorded, WorkflowStarted
from driftway.model.locations import format_location
from driftway.model.payloads.serializer import Serializer


class Deployment(Struct, frozen=True):
    """What a live turn needs to know about the worker that takes it."""

    compatibility: str | None = None
    """The worker's current compatibility marker."""
    stored: Mapping[str, Points] = {}
    """The change points of stored definitions, by fingerprint."""
    stub_side_effect: Callable[[str, Serializer], tuple[Raw, str | None]] | None = None
    """If set, no side effect runs. Given a step's origin, this returns its result and type."""
    builds: Mapping[tuple[str, str], Points] = {}
    """The change points that builds are known to have, by workflow and compatibility marker."""
    workflow_names: Container[str] = frozenset()
    """The names of this build's activities that some other build has given to a workflow."""


class VersionCall(Struct, frozen=True):
    """A call to `patched`, `get_version` or `deprecate_patch`."""

    kind: ChangeKind
    change_id: str
    min_supported: int
    max_supported: int
    in_flight: bool


class Question(Struct, frozen=True, kw_only=True):
    """Everything that the version rule depends on."""

    min_supported: int
    max_supported: int
    recorded: int | None
    """The version in this turn's version marker for the change, if history has one."""
    replaying: bool
    in_flight: bool
    run_marker: str | None
    worker_marker: str | None
    """This and `run_marker` are compatibility markers."""
    run_fingerprint: str | None
    loaded_fingerprint: str
    born_with: ChangePoint | None
    """The change point in the definition that the run started with."""
    in_run_build: ChangePoint | None
    """The change point in the build that `run_marker` names, if that is known to have it."""


def resolve(q: Question) -> tuple[int, bool]:
    """Return the version, and whether to record a version marker."""
    if q.recorded is not None:
        return q.recorded, False
    if q.replaying:
        return DEFAULT_VERSION, False
    if q.in_flight:
        return q.max_supported, True
    other_build = q.run_marker and q.worker_marker and q.run_marker != q.worker_marker
    newest = q.max_supported
    if other_build:
        if q.in_run_build is not None:
            newest = min(newest, q.in_run_build.max_supported)  # That build must still replay it.
        elif q.min_supported <= DEFAULT_VERSION <= q.max_supported:
            return DEFAULT_VERSION, False
    if q.run_fingerprint == q.loaded_fingerprint:
        return max(q.min_supported, newest), True
    if q.born_with is not None:
        return max(q.min_supported, min(q.born_with.max_supported, newest)), True
    return DEFAULT_VERSION, False


class Versions:
    """Owns one run's answers. `WorkflowRuntime` asks, and `Execution` supplies history."""

    def __init__(self, definition: Definition, deployment: Deployment) -> None:
        self._definition = definition
        self._deployment = deployment
        self.answers: dict[str, int] = {}
        self._sites: dict[str, tuple[str, int]] = {}
        self._expected: dict[str, VersionMarkerRecorded] = {}
        """The replayed turn's version markers that the code has not asked for yet."""
        self._passed: set[str] = set()
        """Changes whose optional version marker was replayed without the code asking for it."""
        self._deprecated_early: list[str] = []
        self._decided: list[tuple[str, int]] = []
        """Answers given in live turns. History lacks those that record no version marker."""

    def expect(self, marker: VersionMarkerRecorded) -> None:
        self._expected[marker.change_id] = marker

    def take_decisions(self) -> list[tuple[str, int]]:
        decided, self._decided = self._decided, []
        return decided

    def ask(
        self, run: WorkflowStarted, call: VersionCall, at: FrameType, replaying: bool
    ) -> tuple[int, VersionMarkerRecorded | None]:
        """Return the run's version of a change, and a version marker if one must be recorded."""
        change_id, low, high, marker = call.change_id, call.min_supported, call.max_supported, None
        site = (at.f_code.co_filename, at.f_lineno)
        if self._sites.setdefault(change_id, site) != site:
            raise DefinitionError(
                f"The change id {change_id!r} is used at "
                f"{format_location(*self._sites[change_id])} and at "
                f"{format_location(*site)}. Ask once and keep the answer, or give each place its "
                "own id."
            )
        version = self.answers.get(change_id)
        if version is None:
            if change_id not in self._definition.change_points:
                check_call_site(at)
                if not (replaying or call.in_flight or call.kind == "deprecate_patch"):
                    raise unseen_call_error(format_location(*site), call.kind, change_id)
            version, marker = self._decide(run, call, replaying)
            self.answers[change_id] = version
        if call.kind != "deprecate_patch" and not low <= version <= high:
            raise VersionNotSupportedError(
                f"The run is on version {version} of the change {change_id!r}, and this code "
                f"supports {low} to {high}. Deploy code that supports version {version}."
            )
        return version, marker

    def _decide(
        self, run: WorkflowStarted, call: VersionCall, replaying: bool
    ) -> tuple[int, VersionMarkerRecorded | None]:
        kind, change_id, low, high = (
            call.kind,
            call.change_id,
            call.min_supported,
            call.max_supported,
        )
        marker = self._expected.pop(change_id, None)
        if change_id in self._passed:
            raise NondeterminismError(self._moved_message(change_id))
        if marker is not None and (marker.kind == "get_version") != (kind == "get_version"):
            raise NondeterminismError(
                f"The change {change_id!r} was recorded by {marker.kind}(), and the code now asks "
                f"with {kind}(). Put the old call back, and use a new id for the new one."
            )
        fingerprint = run.workflow_definition_fingerprint
        build = self._deployment.builds.get((self._definition.name, run.compatibility or ""), {})
        version, write = resolve(
            Question(
                min_supported=low,
                max_supported=high,
                recorded=None if marker is None else marker.version,
                replaying=replaying,
                # Only the new branch is left, so every run that gets here live takes it.
                in_flight=call.in_flight or kind == "deprecate_patch",
                run_marker=run.compatibility,
                worker_marker=self._deployment.compatibility,
                run_fingerprint=fingerprint,
                loaded_fingerprint=self._definition.fingerprint,
                born_with=self._deployment.stored.get(fingerprint or "", {}).get(change_id),
                in_run_build=build.get(change_id),
            )
        )
        if not replaying:
            self._decided.append((change_id, version))
        if kind == "deprecate_patch" and version == DEFAULT_VERSION:
            self._deprecated_early.append(change_id)
        marker = VersionMarkerRecorded(change_id, version, low, high, kind) if write else None
        return version, marker

    def end_turn(self) -> None:
        """Raise if the code has not asked for a required version marker of the replayed turn."""
        for change_id, marker in self._expected.items():
            required = marker.min_supported != marker.max_supported
            if change_id in self.answers or (
                required and change_id in self._definition.change_points
            ):
                raise NondeterminismError(self._moved_message(change_id))
            if required:
                raise NondeterminismError(
                    f"History has a version marker for the change {change_id!r}, and the code no "
                    f"longer asks for it. Put the {marker.kind}() call back until such runs close."
                )
            self._passed.add(change_id)
        self._expected.clear()

    def divergence_advice(self) -> str | None:
        """Explain a divergence from history, if the run's versions suggest a cause."""
        if self._deprecated_early:
            return (
                f"The patch {self._deprecated_early[-1]!r} was deprecated too early: this run took "
                "the old branch. Put patched() and that branch back until such runs close."
            )
        for change_id, marker in self._expected.items():
            if change_id in self.answers:
                return self._moved_message(change_id)
            if change_id in self._definition.change_points:
                return (
                    f"If you moved or skipped the call for the change {change_id!r}, put it back. "
                    "Otherwise guard the change with patched() and a new id."
                )
            if marker.min_supported != marker.max_supported:
                return (
                    f"The run is on version {marker.version} of the change {change_id!r}, which "
                    f"this code has not asked for. Deploy code that has that {marker.kind}() call."
                )
        return None

    def _moved_message(self, change_id: str) -> str:
        site = self._sites.get(change_id)
        where = (
            format_location(*site) if site else self._definition.change_points[change_id].location
        )
        return (
            f"The call for the change {change_id!r} ({where}) is no longer reached in the turn "
            "that recorded it. Move it back to where it was."
        )
