"""Count a judge's mistakes, and print them by kind of edit and in all."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from benchmarks.edits.trials import Verdict
from benchmarks.support import table

FALSE_ALARM_GOAL = 0.02


@dataclass(frozen=True)
class Score:
    harmful: int
    passed: int
    """Harmful edits that the judge passed."""
    harmless: int
    failed: int
    """Harmless edits that the judge failed."""

    @classmethod
    def of(cls, verdicts: Sequence[Verdict], judge: Literal["check", "replay"]) -> Self:
        harmful = [getattr(v, judge) is None for v in verdicts if v.harm is not None]
        harmless = [getattr(v, judge) is not None for v in verdicts if v.harm is None]
        return cls(len(harmful), sum(harmful), len(harmless), sum(harmless))

    @property
    def meets_goal(self) -> bool:
        return not self.passed and self.failed / max(self.harmless, 1) < FALSE_ALARM_GOAL

    def __str__(self) -> str:
        return (
            f"passed {_share(self.passed, self.harmful)} harmful edits, "
            f"and failed {_share(self.failed, self.harmless)} harmless ones"
        )


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / max(whole, 1):.1%})"


def _row(title: str, verdicts: Sequence[Verdict]) -> list[str]:
    check, replay = Score.of(verdicts, "check"), Score.of(verdicts, "replay")
    counts = check.harmful, check.passed, replay.passed, check.harmless, check.failed, replay.failed
    return [title, *map(str, counts)]


def by_kind(verdicts: Sequence[Verdict]) -> str:
    head = "Harmful", "Check passed", "Replay passed", "Harmless", "Check failed", "Replay failed"
    rows = [
        _row(kind, [verdict for verdict in verdicts if verdict.edit.kind == kind])
        for kind in dict.fromkeys(verdict.edit.kind for verdict in verdicts)
    ]
    return table(["Kind of edit", *head], [*rows, _row("All", verdicts)])


def is_mistake(verdict: Verdict) -> bool:
    return (verdict.harm is None) != (verdict.check is None)


def describe(verdict: Verdict) -> str:
    edit = verdict.edit
    return (
        f"{edit.kind} in {edit.application}\n"
        f"  Harm   {verdict.harm or 'none'}\n"
        f"  Check  {verdict.check or 'passed'}\n"
        f"{textwrap.indent(edit.diff(), '    ')}\n"
    )
