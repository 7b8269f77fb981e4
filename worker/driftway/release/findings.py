"""The results of a check: each run's problems, grouped by cause into findings."""

import re
from typing import Final, Literal

from msgspec import Struct

Kind = Literal[
    "divergence",
    "unsupported version",
    "does not decode",
    "error in workflow code",
    "missing workflow",
    "missing activity",
    "dropped queue",
    "misused change id",
    "will block later",
    "deprecated too early",
    "changed arguments",
    "changed timer",
    "old branch by marker",
    "new branch by deprecation",
    "activity on another queue",
    "already blocked",
]
Severity = Literal["error", "warning", "note"]

_SEVERITIES: Final[dict[Kind, Severity]] = {
    "changed arguments": "warning",
    "changed timer": "warning",
    "old branch by marker": "note",
    "new branch by deprecation": "note",
    "activity on another queue": "note",
    "already blocked": "note",
}
_EXAMPLES = 5
_MAX_CAUSES = 500
_POSITIONS = re.compile(r"(?<=[Ss]tep )\d+|(?<=\[)\d+(?=\])")


class Problem(Struct, frozen=True):
    """One thing that is wrong with one run. Problems with the same cause form a `Finding`."""

    kind: Kind
    workflow: str
    location: str
    cause: str
    cure: str
    history: str = ""
    code: str = ""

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
    count: int
    """The number of runs affected. It is 0 for a fault in the definition itself."""
    examples: list[str]
    """The workflow ids of up to five affected runs."""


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


class Findings:
    """Groups the problems of many runs by cause."""

    def __init__(self) -> None:
        self._by_cause: dict[tuple[str, ...], Finding] = {}

    def add(self, workflow_id: str | None, problems: list[Problem]) -> None:
        counted = set()
        for problem in problems:
            key: tuple[str, ...] = (problem.kind, problem.workflow, problem.location)
            exact = (*key, _POSITIONS.sub("", problem.cause))
            # An error's text may quote each run's own data, so the number of distinct causes is
            # capped. Past the cap, problems are grouped by kind and location alone.
            if exact in self._by_cause or len(self._by_cause) < _MAX_CAUSES:
                key = exact
            if key not in self._by_cause:
                self._by_cause[key] = _finding(problem)
            if workflow_id is not None and key not in counted:
                counted.add(key)
                finding = self._by_cause[key]
                finding.count += 1
                if len(finding.examples) < _EXAMPLES:
                    finding.examples.append(workflow_id)

    def worst_first(self) -> list[Finding]:
        ranks = ("error", "warning", "note")
        return sorted(self._by_cause.values(), key=lambda f: (ranks.index(f.severity), -f.count))


def _finding(problem: Problem) -> Finding:
    return Finding(
        kind=problem.kind,
        severity=problem.severity,
        workflow=problem.workflow,
        location=problem.location,
        cause=problem.cause,
        history=problem.history,
        code=problem.code,
        cure=problem.cure,
        count=0,
        examples=[],
    )
