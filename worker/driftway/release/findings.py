"""The results of a check: each run's problems, grouped by cause into findings."""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Final, Literal

from msgspec import Struct

from driftway.release.statements import statement_at

Kind = Literal[
    "divergence",
    "unsupported version",
    "does not decode",
    "unreadable blob",
    "error in workflow code",
    "missing workflow",
    "missing activity",
    "dropped queue",
    "stale lock file",
    "misused change id",
    "will block later",
    "deprecated too early",
    "changed meaning",
    "changed past",
    "breaks senders",
    "may break callers",
    "stub differs",
    "unused default",
    "changed arguments",
    "changed timer",
    "old branch by marker",
    "rolled back change",
    "new branch by deprecation",
    "activity on another queue",
    "already blocked",
    "undeliverable message",
    "still blocked",
    "blocks ahead",
    "broken query",
    "busy loop",
    "mixed results",
    "may block ahead",
    "blocks in both builds",
    "old workers could diverge",
    "new runs could diverge",
    "different future",
    "future may differ",
    "different for new runs",
]
Severity = Literal["error", "warning", "note"]

_SEVERITIES: Final[dict[Kind, Severity]] = {
    "may break callers": "warning",
    "stub differs": "warning",
    "unused default": "warning",
    "changed arguments": "warning",
    "changed timer": "warning",
    "stale lock file": "warning",
    "old branch by marker": "note",
    "rolled back change": "note",
    "new branch by deprecation": "note",
    "activity on another queue": "note",
    "already blocked": "note",
    "undeliverable message": "note",
    "still blocked": "note",
    "may block ahead": "note",
    "blocks in both builds": "note",
    "new runs could diverge": "warning",
    "future may differ": "warning",
    "different for new runs": "note",
}
ID_LENGTH: Final = 10
_EXAMPLES = 5
_MAX_CAUSES = 500
_POSITIONS = re.compile(r"(?<=[Ss]tep )\d+|(?<=\[)\d+(?=\])|\S+\.py:\d+")


class Problem(Struct, frozen=True):
    """One thing that is wrong with one run. Problems with the same cause form a `Finding`."""

    kind: Kind
    workflow: str
    location: str
    cause: str
    cure: str
    history: str = ""
    code: str = ""
    guard: str = ""
    path: str = ""

    @property
    def severity(self) -> Severity:
        return _SEVERITIES.get(self.kind, "error")

    def fails(self, strict: bool) -> bool:
        return self.severity == "error" or (strict and self.severity == "warning")


class Finding(Struct, kw_only=True):
    """One cause of trouble, with the details of the first run that showed it.

    ```python
    for finding in report.findings:
        print(finding.severity, finding.location, finding.cause, finding.cure)
    ```
    """

    id: str
    """Names the finding, to accept it. It changes only if the cause or the statement does."""
    accepted: bool
    """Whether the caller accepted it, so that it does not fail the check."""
    kind: Kind
    severity: Severity
    """An error fails the check, a warning fails only a strict check, and a note never does."""
    workflow: str
    location: str
    """`file:line`, or empty if the finding has no location."""
    cause: str
    history: str
    """What the run's history recorded."""
    code: str
    """What this build does instead."""
    cure: str
    guard: str
    """For an unguarded change: the code to write at `location`."""
    path: str
    """For a finding of the look-ahead: where a run waits, and the inputs that lead from there."""
    count: int
    """The number of runs affected. It is 0 for a fault in the definition itself."""
    examples: list[str]
    """The workflow ids of up to five affected runs."""


class Coverage(Struct, frozen=True, kw_only=True):
    """How far a check looked ahead.

    ```python
    assert not report.look_ahead.incomplete
    ```
    """

    places: int
    """The distinct places at which open runs wait."""
    runs: int
    """The open runs that were driven forward. They stand for the others at their places."""
    turns: int
    """The turns that were simulated."""
    reached: int
    """The distinct places that those turns led to."""
    compared: int
    """The turns of the old build that were compared with this one."""
    incomplete: list[str]
    """The workflows whose search stopped at its limit, with a place still unexplored."""


class Report(Struct, frozen=True, kw_only=True):
    """The result of `check` or `check_histories`.

    ```python
    report = await check(client, orders)
    print(report.ok, f"{report.failed} of {report.replayed} runs failed")
    ```
    """

    ok: bool
    replayed: int
    failed: int
    """The number of runs with a finding that fails the check."""
    skipped: dict[str, int]
    """Counts of open runs left out, by the compatibility marker that this build does not serve."""
    findings: list[Finding]
    look_ahead: Coverage | None = None
    """None if the check did not look ahead."""
    unmatched: list[str] = []
    """The accepted ids that match no finding."""
    accepted_by: str | None = None
    """The operator, if a finding was accepted."""
    logged: bool = False
    """Whether that is in the rollout log, which needs a database and a role that can write."""


class Findings:
    """Groups the problems of many runs by cause, and decides which of them fail the check."""

    def __init__(self, strict: bool = False, accepted: frozenset[str] = frozenset()) -> None:
        self._strict = strict
        self._accepted = accepted
        self._by_cause: dict[tuple[str, str], Finding] = {}
        self.failing = False
        """Whether any problem that was added fails the check."""

    def faults(self, problems: Sequence[Problem]) -> list[Problem]:
        """Return the problems that fail the check: those that are serious and not accepted."""
        serious = [problem for problem in problems if problem.fails(self._strict)]
        if not self._accepted:
            return serious  # Computing an id reads the source file's time, which adds up.
        return [problem for problem in serious if self._id(problem) not in self._accepted]

    def add(self, workflow_id: str | None, problems: Sequence[Problem]) -> bool:
        """Add the problems of one run, or of the build. Return whether any fails the check."""
        counted, fails = set(), bool(self.faults(problems))
        self.failing |= fails
        for problem in problems:
            id = self._id(problem)
            key = id, problem.location
            if key not in self._by_cause:
                self._by_cause[key] = _finding(problem, id, id in self._accepted)
            if workflow_id is not None and key not in counted:
                counted.add(key)
                finding = self._by_cause[key]
                finding.count += 1
                if len(finding.examples) < _EXAMPLES:
                    finding.examples.append(workflow_id)
        return fails

    def worst_first(self) -> list[Finding]:
        ranks = ("error", "warning", "note")
        return sorted(
            self._by_cause.values(), key=lambda f: (f.accepted, ranks.index(f.severity), -f.count)
        )

    def unmatched(self) -> list[str]:
        """Return the accepted ids that no finding has."""
        return sorted(self._accepted - {id for id, _ in self._by_cause})

    def _id(self, problem: Problem) -> str:
        statement = statement_at(problem.location)
        place = (problem.kind, problem.workflow)
        where = () if statement is None else (*statement.scope, statement.canonical)
        exact = _digest(*place, *where, _POSITIONS.sub("", problem.cause))
        # An error's text may quote each run's own data, so the number of distinct causes is
        # capped. Past the cap, problems are grouped by kind and location alone.
        known = exact in self._accepted or (exact, problem.location) in self._by_cause
        return exact if known or len(self._by_cause) < _MAX_CAUSES else _digest(*place, *where)


@lru_cache(maxsize=1024)
def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:ID_LENGTH]


def _finding(problem: Problem, id: str, accepted: bool) -> Finding:
    return Finding(
        id=id,
        accepted=accepted,
        kind=problem.kind,
        severity=problem.severity,
        workflow=problem.workflow,
        location=problem.location,
        cause=problem.cause,
        history=problem.history,
        code=problem.code,
        cure=problem.cure,
        guard=problem.guard,
        path=problem.path,
        count=0,
        examples=[],
    )
