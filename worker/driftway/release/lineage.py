"""The definitions that workers have loaded, in the order that they first did."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from driftway.definition import Definition
from driftway.model.changes import ChangePoint
from driftway.release.findings import Problem
from driftway.store.reads.histories import StoredDefinition

Points = Mapping[str, ChangePoint]


class Lineage:
    def __init__(self, stored: Iterable[StoredDefinition] = (), live: Iterable[str] = ()) -> None:
        self._live = frozenset(live)
        """The fingerprints that live workers have."""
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
        """Whether that definition lacks the call because only its new branch was left."""
        return change_id in self._removed.get((type, fingerprint or ""), ())

    def misuses(self, definition: Definition) -> list[Problem]:
        """Change ids that this definition gives another meaning than they have had."""
        before: list[tuple[str, Points]] = []
        for fingerprint, points in self._types[definition.name].items():
            if fingerprint == definition.fingerprint:
                break  # To go back to a build is not to bring its ids back.
            before.append((fingerprint, points))
        problems = []
        for id, point in definition.change_points.items():
            had = [(fingerprint, points[id]) for fingerprint, points in before if id in points]
            if not had:
                continue
            first = had[0][1]
            if (first.kind == "get_version") != (point.kind == "get_version"):
                cause = f"The change {id!r} began with {first.kind}(), and now uses {point.kind}()."
                cure = "Put the old call back, and use a new id for the new one."
                was = f"{first.kind}({id!r})"
            elif id not in before[-1][1] and self._live.isdisjoint(dict(had)):
                cause = f"The change id {id!r} was removed, and has come back."
                cure, was = "Use a new id: old runs' markers would answer for this one.", "no call"
            else:
                continue
            now = f"{point.kind}({id!r})"
            problems.append(
                Problem("misused change id", definition.name, point.location, cause, cure, was, now)
            )
        return problems
