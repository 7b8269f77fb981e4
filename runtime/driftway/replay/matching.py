"""Making sure that a recorded result goes only to the call that produced it.

The journal matches steps by kind, order and name. This module judges a step that matches in those
and has other arguments, or another timer length. docs/versioning.md has the rules as a table.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Literal

from msgspec import Struct

from driftway.definition import Definition
from driftway.definition.call_sites import CallSite
from driftway.model.errors import PayloadError
from driftway.model.events import ActivityScheduled, ChildStarted, SideEffectRecorded, TimerStarted
from driftway.model.signatures import NO_KEYWORDS
from driftway.replay import loop
from driftway.replay.arguments import Call, Encoded, show_call
from driftway.replay.journal import Journal

Recorded = ActivityScheduled | ChildStarted

_LOOP_GLOBALS = vars(loop)
_NOT_REPEATABLE = (
    "The code has not changed, so it depends on something that replay cannot repeat, such as the "
    "order of a set, a clock or state shared between runs. Get that value from an activity or "
    "side_effect(), or use sorted()."
)
_VOLATILE = " If the value is meant to differ, name it in the call's volatile= option."


class Difference(Struct, frozen=True):
    """A step that an edit has changed in place. The run keeps what history has."""

    kind: Literal["arguments", "timer"]
    name: str
    history: str
    code: str


class _Replaced(Struct, frozen=True):
    """A recorded step that replay gave to a call with other arguments."""

    step: int
    history: str
    code: str
    recorded_sites: list[CallSite]
    sites: list[CallSite]

    def explains(self, later: list[CallSite]) -> bool:
        """Whether a later call with the recorded arguments is one that was always separate."""
        if not (later and self.recorded_sites):
            return False
        if _digests(self.sites) == _digests(self.recorded_sites):
            return _digests(later) != _digests(self.sites)
        successors = {each.digest for site in self.recorded_sites for each in site.successors}
        return not successors.isdisjoint(_digests(later))


class CallMatcher:
    """Owned by one execution. `Steps` and `Timers` show it every step, live or replayed."""

    on_difference: Callable[[Difference], None] | None = None
    # By meaning: what history had, and what the code asked for, in steps that differed.
    _recorded: dict[bytes, _Replaced] | None = None
    _asked: dict[bytes, _Replaced] | None = None

    def __init__(self, definition: Definition, journal: Journal) -> None:
        self._revision = definition.revision
        self._sites = definition.call_sites
        self._journal = journal

    def origin(self) -> str:
        """The revision, then the call site of each running frame of workflow code."""
        by_line, origin = self._sites.by_line, self._revision
        frame: FrameType | None = sys._getframe(2)
        in_workflow_code = False
        while frame is not None:
            namespace = frame.f_globals
            if (lines := by_line.get(id(namespace))) is not None:
                in_workflow_code = True
                if site := lines.get(frame.f_lineno):
                    origin = f"{origin} {site}"
            elif in_workflow_code and namespace is _LOOP_GLOBALS:
                break
            frame = frame.f_back
        return origin

    @property
    def has_differences(self) -> bool:
        return self._recorded is not None

    def check_new(self, step: int, call: Call, asked: Encoded) -> None:
        """Block a new step that repeats a recorded one whose result went to another call."""
        self._check_repeat(step, call.meaning(asked), _parse(self.origin())[1])

    def check_timer(self, recorded: TimerStarted, seconds: float) -> None:
        """Judge a replayed timer that has another length."""
        history, code = f"{recorded.seconds:.15g} s", f"{seconds:.15g} s"
        described = f"a timer of {history}", f"a timer of {code}"
        revision, before = _parse(recorded.origin)
        now = _parse(self.origin())[1]
        if revision == self._revision:
            raise self._journal.diverge(recorded.step, *described, _NOT_REPEATABLE)
        # Lengths that trade places, as in 1 and 3 days becoming 3 and 7, move nothing.
        if [site.position for site in before] != [site.position for site in now]:
            self._check_sites(recorded.step, *described, before, now)
        if self.on_difference is not None:
            self.on_difference(Difference("timer", "", history, code))

    def check_side_effect(self, recorded: SideEffectRecorded) -> None:
        """Judge a replayed side effect. It has no arguments, so only the source can tell."""
        revision, before = _parse(recorded.origin)
        if before and revision != self._revision:
            now = _parse(self.origin())[1]
            self._check_sites(recorded.step, "a side effect", "another side effect", before, now)

    def check_call(self, recorded: Recorded, call: Call) -> None:
        """Judge a replayed activity or child whose arguments are not plainly the same."""
        stored = recorded.args, getattr(recorded, "keywords", NO_KEYWORDS)
        # Types run user code as they are decoded, and it must not draw from the run's generator.
        outer, self._journal.reader = self._journal.reader, "a payload's type"
        try:
            compared = _compare(call, stored)
        finally:
            self._journal.reader = outer
        if compared is None:
            return
        had, asked, code = compared
        step, history = recorded.step, show_call(call.name, stored)
        revision, before = _parse(recorded.origin)
        now = _parse(self.origin())[1]
        if revision == self._revision:
            raise self._journal.diverge(step, history, code, _NOT_REPEATABLE + _VOLATILE)
        self._check_sites(step, history, code, before, now)
        self._check_repeat(step, asked, now)
        if self._recorded is None or self._asked is None:
            self._recorded, self._asked = {}, {}
        if (earlier := self._asked.get(had)) is not None and not earlier.explains(before):
            raise self._shifted(earlier, f"History has that call at step {step}")
        replaced = _Replaced(step, history, code, before, now)
        self._recorded.setdefault(had, replaced)
        self._asked.setdefault(asked, replaced)
        if self.on_difference is not None:
            self.on_difference(Difference("arguments", call.name, history, code))

    def _check_sites(
        self, step: int, history: str, code: str, before: list[CallSite], now: list[CallSite]
    ) -> None:
        """Block if the source shows that the asking call is not the recorded one, edited."""
        cure = self._journal.cure()
        for site in before:
            if site.statement.digest not in _digests(now) and (
                location := self._sites.location_of(site.statement)
            ):
                moved = f"The recorded call is now at {location}, so steps were added or reordered."
                raise self._journal.diverge(step, history, code, cure, cause=moved)
        successors = {each.digest: each.copies for site in before for each in site.successors}
        for site in now:
            digest, copies = site.statement.digest, site.statement.copies
            if digest not in _digests(before) and copies <= successors.get(digest, 0):
                moved = "This call came after the recorded one, so a step was removed."
                raise self._journal.diverge(step, history, code, cure, cause=moved)

    def _check_repeat(self, step: int, asked: bytes, sites: list[CallSite]) -> None:
        earlier = self._recorded and self._recorded.get(asked)
        if earlier and not earlier.explains(sites):
            raise self._shifted(earlier, f"The code makes the recorded call at step {step}")

    def _shifted(self, earlier: _Replaced, evidence: str) -> Exception:
        cause = f"{evidence}, so steps have shifted or swapped."
        journal = self._journal
        return journal.diverge(earlier.step, earlier.history, earlier.code, journal.cure(), cause)


def _compare(call: Call, stored: Encoded) -> tuple[bytes, bytes, str] | None:
    """None if the call means what history has. Else both meanings, and the call as text."""
    try:
        encoded = call.encode()
    except PayloadError as error:
        return call.meaning(stored), b"", f"{call.name} with arguments that are refused ({error})"
    if encoded == stored:
        return None
    had, asked = call.meaning(stored), call.meaning(encoded)
    if had != asked:
        # The recorded value may no longer decode, and a user's `__eq__` may raise anything.
        with suppress(Exception):
            had = call.meaning(call.in_todays_form(stored))
            if call.decodes_equal(stored, encoded):
                return None
    return None if had == asked else (had, asked, show_call(call.name, encoded))


def _parse(origin: str) -> tuple[str, list[CallSite]]:
    revision, *sites = origin.split(" ")
    return revision, [CallSite.parse(site) for site in sites]


def _digests(sites: list[CallSite]) -> list[str]:
    return [site.statement.digest for site in sites]
