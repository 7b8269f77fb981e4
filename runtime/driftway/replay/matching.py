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
from driftway.definition.moved_steps import always_separate, how_moved, items_reordered, same_items
from driftway.model.errors import PayloadError
from driftway.model.events import ActivityScheduled, ChildStarted, SideEffectRecorded, TimerStarted
from driftway.model.payloads.signatures import NO_KEYWORDS
from driftway.replay import loop
from driftway.replay.arguments import Call, Encoded, show_call
from driftway.replay.journal import Journal

_LOOP_GLOBALS = vars(loop)
_NOT_REPEATABLE = (
    "The code has not changed, so it depends on something that replay cannot repeat, such as the "
    "order of a set, a clock or state shared between runs. Get that value from an activity or "
    "side_effect(), or use sorted()."
)
_OTHER_HASH_SEED = (
    "The run began on an older release, where the order of a decoded set depends on Python's hash "
    "seed. Run it on a worker with the PYTHONHASHSEED and the code that began it, or reset it."
)
_VOLATILE = " If the value is meant to differ, name it in the call's volatile= option."


class Difference(Struct, frozen=True):
    """A step that an edit has changed in place. The run keeps what history has."""

    kind: Literal["arguments", "timer"]
    name: str
    history: str
    code: str


class _Mismatch(Struct, frozen=True):
    """A recorded step, and the different call that replay has paired it with."""

    step: int
    history: str
    code: str
    recorded_sites: list[CallSite]
    sites: list[CallSite]


class CallMatcher:
    """Owned by one execution. `Steps` and `Timers` show it every step, live or replayed."""

    on_difference: Callable[[Difference], None] | None = None
    depends_on_hash_seed = False
    """The run has decoded a set whose order differs between processes."""
    # The steps that differed, by the meaning of what history had and of what the code asked for.
    _recorded: dict[bytes, _Mismatch] | None = None
    _asked: dict[bytes, _Mismatch] | None = None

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
        self._check_repeat(step, call.meaning(asked), _sites_in(self.origin()))

    def check_timer(self, recorded: TimerStarted, seconds: float) -> None:
        """Judge a replayed timer that has another length."""
        history, code = f"{recorded.seconds:.15g} s", f"{seconds:.15g} s"
        found = self._mismatch(recorded, f"a timer of {history}", f"a timer of {code}")
        if self._is_unchanged(recorded.origin):
            raise self._block(found, cure=_NOT_REPEATABLE)
        if cause := how_moved(self._sites, found.recorded_sites, found.sites, is_timer=True):
            raise self._block(found, cause)
        if self.on_difference is not None:
            self.on_difference(Difference("timer", "", history, code))

    def check_side_effect(self, recorded: SideEffectRecorded) -> None:
        """Judge a replayed side effect. It has no arguments, so only the source can tell."""
        if recorded.origin and not self._is_unchanged(recorded.origin):
            found = self._mismatch(recorded, "a side effect", "another side effect")
            before, now = found.recorded_sites, found.sites
            if cause := how_moved(self._sites, before, now, loops=items_reordered):
                raise self._block(found, cause)

    def check_call(self, recorded: ActivityScheduled | ChildStarted, call: Call) -> None:
        """Judge a replayed activity or child whose arguments are not plainly the same."""
        stored = recorded.args, getattr(recorded, "keywords", NO_KEYWORDS)
        unchanged = self._is_unchanged(recorded.origin)
        # Types run user code as they are decoded, and it must not draw from the run's generator.
        outer, self._journal.reader = self._journal.reader, "a payload's type"
        try:
            compared = _compare(call, stored, key_order_counts=unchanged)
        finally:
            self._journal.reader = outer
        if compared is None:
            return
        had, asked, code = compared
        found = self._mismatch(recorded, show_call(call.name, stored), code)
        if unchanged:
            raise self._block(found, cure=_NOT_REPEATABLE + _VOLATILE)
        if self.depends_on_hash_seed and not recorded.origin:
            raise self._block(found, cure=_OTHER_HASH_SEED)
        if cause := how_moved(self._sites, found.recorded_sites, found.sites):
            raise self._block(found, cause)
        # With the same items in the loop, values that coincide with another step's mean nothing.
        if not same_items(found.recorded_sites, found.sites):
            self._check_values(found, had, asked)
        if self.on_difference is not None:
            self.on_difference(Difference("arguments", call.name, found.history, code))

    def _is_unchanged(self, origin: str) -> bool:
        return origin.partition(" ")[0] == self._revision

    def _mismatch(
        self,
        recorded: ActivityScheduled | ChildStarted | TimerStarted | SideEffectRecorded,
        history: str,
        code: str,
    ) -> _Mismatch:
        before, now = _sites_in(recorded.origin), _sites_in(self.origin())
        return _Mismatch(recorded.step, history, code, before, now)

    def _check_values(self, found: _Mismatch, had: bytes, asked: bytes) -> None:
        """Block if two steps have exchanged arguments. Else remember this one for later steps."""
        self._check_repeat(found.step, asked, found.sites)
        if self._recorded is None or self._asked is None:
            self._recorded, self._asked = {}, {}
        earlier = self._asked.get(had)
        if earlier and not always_separate(
            earlier.recorded_sites, earlier.sites, found.recorded_sites
        ):
            cause = f"History has that call at step {found.step}, so steps have shifted or swapped."
            raise self._block(earlier, cause)
        self._recorded.setdefault(had, found)
        self._asked.setdefault(asked, found)

    def _check_repeat(self, step: int, asked: bytes, sites: list[CallSite]) -> None:
        earlier = self._recorded and self._recorded.get(asked)
        if earlier and not always_separate(earlier.recorded_sites, earlier.sites, sites):
            cause = f"The code makes that call at step {step}, so steps have shifted or swapped."
            raise self._block(earlier, cause)

    def _block(self, found: _Mismatch, cause: str = "", cure: str = "") -> Exception:
        journal = self._journal
        return journal.diverge(found.step, found.history, found.code, cure or journal.cure(), cause)


def _compare(
    call: Call, stored: Encoded, *, key_order_counts: bool
) -> tuple[bytes, bytes, str] | None:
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
        same = had == asked
    else:
        # A dict that was built from a set has another order, and so may the activity's result.
        same = not key_order_counts or call.as_written(stored) == call.as_written(encoded)
    return None if same else (had, asked, show_call(call.name, encoded))


def _sites_in(origin: str) -> list[CallSite]:
    return [CallSite.parse(site) for site in origin.split(" ")[1:]]
