"""The stored definitions of each workflow, and what can be told about their ancestry.

The order in which workers loaded them is not enough: a hotfix of an old build is loaded after
builds that it does not descend from.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from driftway.definition import Definition
from driftway.model.changes import Points
from driftway.model.contracts import StoredContract
from driftway.release.findings import Problem
from driftway.store.reads.builds import BuiltDefinition, points_of_build


class Lineage:
    """Knows which change points each stored definition of a workflow, and each build, had."""

    def __init__(
        self,
        stored: Iterable[BuiltDefinition] = (),
        live: Iterable[str] = (),
        contracts: Sequence[StoredContract] = (),
    ) -> None:
        self._contracts = contracts
        self._live = frozenset(live)
        """The fingerprints of the definitions that live workers have."""
        self._types: defaultdict[str, dict[str, BuiltDefinition]] = defaultdict(dict)
        self._builds: dict[tuple[str, str], Points] = {}
        self._removed: dict[tuple[str, str | None, str], bool] = {}
        for definition in stored:
            self._types[definition.type][definition.fingerprint] = definition

    def is_live(self, fingerprint: str | None) -> bool:
        """Return whether a live worker has that definition."""
        return fingerprint in self._live

    def points(self, type: str, fingerprint: str | None) -> Points:
        found = self._types[type].get(fingerprint or "")
        return {} if found is None else found.change_points

    def build_points(self, type: str, marker: str) -> Points:
        """Return the change points that the build with this compatibility marker has had."""
        if (type, marker) not in self._builds:
            self._builds[type, marker] = points_of_build(list(self._types[type].values()), marker)
        return self._builds[type, marker]

    def contracts(self, type: str) -> list[StoredContract]:
        return [found for found in self._contracts if found.name == type]

    def loaded_since(self, type: str, fingerprint: str | None) -> list[str]:
        """Return this fingerprint and those first loaded after it, or all if it is unknown."""
        loaded = list(self._types[type])
        return loaded[loaded.index(fingerprint) :] if fingerprint in loaded else loaded

    def has_had(self, type: str, change_id: str) -> bool:
        return any(change_id in stored.change_points for stored in self._types[type].values())

    def has_removed(self, type: str, fingerprint: str | None, change_id: str) -> bool:
        """Return whether that definition lacks the call because the change was completed.

        In doubt the answer is no, so its runs count as being on the old branch.
        """
        key = type, fingerprint, change_id
        if key not in self._removed:
            found = self._types[type].get(fingerprint or "")
            self._removed[key] = found is not None and _has_only_new_branch(
                found, self._before(type, found.fingerprint), change_id
            )
        return self._removed[key]

    def _before(self, type: str, fingerprint: str) -> list[BuiltDefinition]:
        """Return the definitions that were first loaded before this one."""
        stored = self._types[type]
        end = list(stored).index(fingerprint) if fingerprint in stored else None
        return list(stored.values())[:end]

    def misuses(self, definition: Definition) -> list[Problem]:
        """Return a problem for each change id that this definition uses with a new meaning."""
        name = definition.name
        # Rolling back to an earlier build does not count as reusing its ids.
        before = self._before(name, definition.fingerprint)
        problems = []
        for id, point in definition.change_points.items():
            uses = [earlier for earlier in before if id in earlier.change_points]
            if not uses:
                continue
            first = uses[0].change_points[id]
            if (first.kind == "get_version") != (point.kind == "get_version"):
                cause = f"The change {id!r} began with {first.kind}(), and now uses {point.kind}()."
                cure = "Put the old call back, and use a new id for the new one."
                was = f"{first.kind}({id!r})"
            elif (
                not point.is_settled
                and self.has_removed(name, before[-1].fingerprint, id)
                and self._live.isdisjoint(use.fingerprint for use in uses)
            ):
                cause = f"The change id {id!r} was removed, and has come back."
                cure = "Use a new id: old runs' version markers would decide this change too."
                was = "no call"
            else:
                continue
            now = f"{point.kind}({id!r})"
            problems.append(
                Problem("misused change id", name, point.location, cause, cure, was, now)
            )
        return problems


def _has_only_new_branch(
    candidate: BuiltDefinition, before: Sequence[BuiltDefinition], change_id: str
) -> bool:
    """Return whether the code has the lines that a change added, and none that it took away."""
    uses = [earlier for earlier in before if change_id in earlier.change_points]
    if change_id in candidate.change_points or not uses:
        return False
    first, last = uses[0], uses[-1]
    if not (last.change_points[change_id].is_settled and candidate.lines and last.lines):
        return False
    predecessors = before[: before.index(first)]
    original = predecessors[-1].lines if predecessors else frozenset()
    if original is None or first.lines is None:
        return False
    added, dropped = last.lines - original, original - last.lines
    if first is not last:  # Leave out unrelated edits that were made in between.
        added, dropped = added & first.lines, dropped & first.lines
    lost = added - candidate.lines
    # If the call never changed, its own line is among the added ones, and is meant to be lost.
    return (
        len(lost) <= (first is last)
        and bool(added - lost or dropped)
        and dropped.isdisjoint(candidate.lines)
    )
