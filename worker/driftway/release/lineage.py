"""The history of each workflow's definitions, in the order that workers first loaded them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from driftway.definition import Definition
from driftway.model.changes import ChangePoint
from driftway.release.findings import Problem
from driftway.store.reads.histories import StoredDefinition

Points = Mapping[str, ChangePoint]


class Lineage:
    """Knows which change points each stored definition of a workflow had."""

    def __init__(self, stored: Iterable[StoredDefinition] = (), live: Iterable[str] = ()) -> None:
        self._live = frozenset(live)
        """The fingerprints of the definitions that live workers have."""
        self._types: defaultdict[str, dict[str, Points]] = defaultdict(dict)
        self._removed: dict[tuple[str, str], frozenset[str]] = {}
        last: defaultdict[str, dict[str, ChangePoint]] = defaultdict(dict)
        for type, fingerprint, points in stored:
            self._types[type][fingerprint] = points
            last[type] |= points
            self._removed[type, fingerprint] = frozenset(
                id
                for id, point in last[type].items()
                if id not in points and point.min_supported == point.max_supported
            )

    def points(self, type: str, fingerprint: str | None) -> Points:
        return self._types[type].get(fingerprint or "", {})

    def has_removed(self, type: str, fingerprint: str | None, change_id: str) -> bool:
        """Return whether that definition lacks the call because the change was completed.

        That is so if the last definition with the call supported only the new branch.
        """
        return change_id in self._removed.get((type, fingerprint or ""), ())

    def misuses(self, definition: Definition) -> list[Problem]:
        """Return a problem for each change id that this definition uses with a new meaning."""
        before: list[tuple[str, Points]] = []
        for fingerprint, points in self._types[definition.name].items():
            if fingerprint == definition.fingerprint:
                break  # Rolling back to an earlier build does not count as reusing its ids.
            before.append((fingerprint, points))
        problems = []
        for id, point in definition.change_points.items():
            earlier_uses = [
                (fingerprint, points[id]) for fingerprint, points in before if id in points
            ]
            if not earlier_uses:
                continue
            first = earlier_uses[0][1]
            if (first.kind == "get_version") != (point.kind == "get_version"):
                cause = f"The change {id!r} began with {first.kind}(), and now uses {point.kind}()."
                cure = "Put the old call back, and use a new id for the new one."
                was = f"{first.kind}({id!r})"
            elif id not in before[-1][1] and self._live.isdisjoint(dict(earlier_uses)):
                cause = f"The change id {id!r} was removed, and has come back."
                cure = "Use a new id: old runs' version markers would decide this change too."
                was = "no call"
            else:
                continue
            now = f"{point.kind}({id!r})"
            problems.append(
                Problem("misused change id", definition.name, point.location, cause, cure, was, now)
            )
        return problems
