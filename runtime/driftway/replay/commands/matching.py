"""Makes sure that a recorded result goes only to the call that produced it.

The journal matches steps by kind, order and name. This module decides about a step that matches in
those but has different arguments, or a different timer length: either an edit changed it in place,
which is harmless, or steps have moved, which blocks the run. docs/versioning.md has the rules.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Literal

from msgspec import Struct

from driftway.definition.call_sites import CallSite
from driftway.definition.moved_steps import always_separate, how_moved, items_reordered, same_items
from driftway.model.errors import PayloadError
from driftway.model.events import (
    ActivityScheduled,
    ChildStarted,
    Send,
    SideEffectRecorded,
    SignalSent,
    StepCommand,
    TimerStarted,
)
from driftway.model.payloads.signatures import NO_KEYWORDS
from driftway.replay.commands.arguments import Call, Encoded, show_call
from driftway.replay.commands.journal import Journal
from driftway.replay.loop import event_loop
from driftway.replay.stack import locate
from driftway.replay.state import ExecutionState

_LOOP_GLOBALS = vars(event_loop)
_ENGINE_FRAMES = 4
"""`origin`, the command, the `WorkflowRuntime` method, and the function that the code called."""
_NOT_REPEATABLE = (
    "The code has not changed, so it depends on something that replay cannot repeat, such as the "
    "order of a set, a clock or state shared between runs. Get that value from an activity or "
    "side_effect(), or use sorted()."
)
_OTHER_HASH_SEED = (
    "The run began on an older release, where the order of a decoded set depends on Python's hash "
    "seed. Run it on a worker with the PYTHONHASHSEED and the code that began it, or reset it."
)
_SORT_THE_SET = (
    "The recorded result may follow the recorded order. Give every worker the hash seed that "
    "recorded it, and pass sorted() lists in new code."
)
_VOLATILE = " If the value is meant to differ, name it in the call's volatile= option."


class Difference(Struct, frozen=True):
    """A step that an edit has changed in place. The run keeps the recorded step."""

    kind: Literal["arguments", "timer"]
    name: str
    history: str
    code: str
    location: str
    canonical: tuple[bytes, bytes] | None = None
    """For a call: its recorded and its new arguments as JSON, in full."""


class _Mismatch(Struct, frozen=True):
    """A recorded step, and the different call that replay has paired it with."""

    step: int
    history: str
    code: str
    recorded_sites: list[CallSite]
    sites: list[CallSite]


class _SetOrder:
    """Only the order of a set differs, and the items of the result may follow that order."""


class CallMatcher:
    """Owns the steps of one run that have differed from history so far.

    Steps, timers and side effects ask it for their `origin` when live, and have it check them when
    replayed.
    """

    def __init__(
        self,
        state: ExecutionState,
        journal: Journal,
        on_difference: Callable[[Difference], None] | None,
    ) -> None:
        self._state = state
        self._revision = state.definition.revision
        self._sites = state.definition.call_sites
        self._journal = journal
        self._on_difference = on_difference
        # Both are keyed by canonical arguments: those in history, and those that the code gave.
        self.by_recorded: dict[bytes, _Mismatch] = {}
        self._by_asked: dict[bytes, _Mismatch] = {}
        self._depends_on_hash_seed = False

    def note_hash_seed_dependence(self) -> None:
        """Call when the run has decoded a set whose order differs between processes."""
        self._depends_on_hash_seed = True

    def origin(self) -> str:
        """Return the code's revision, followed by the call site of each running workflow frame."""
        by_line, origin = self._sites.by_line, self._revision
        # This runs for every step, and each `id()` calls the audit hook, so skip what we can.
        frame: FrameType | None = sys._getframe(_ENGINE_FRAMES)
        in_workflow_code = False
        while frame is not None:
            namespace = frame.f_globals
            if namespace is _LOOP_GLOBALS:
                if in_workflow_code:
                    break
            elif (lines := by_line.get(id(namespace))) is not None:
                in_workflow_code = True
                if site := lines.get(frame.f_lineno):
                    origin = f"{origin} {site}"
            frame = frame.f_back
        return origin

    def check_new(self, step: int, call: Call, asked: Encoded) -> None:
        """Block a new step that repeats a recorded one whose result went to another call."""
        self._check_repeat(step, call.canonical(asked), _sites_in(self.origin()))

    def check_timer(self, recorded: TimerStarted, seconds: float) -> None:
        """Check a replayed timer whose length differs from the recorded one."""
        history, code = f"{recorded.seconds:.15g} s", f"{seconds:.15g} s"
        found = self._mismatch(recorded, f"a timer of {history}", f"a timer of {code}")
        if self._is_unchanged(recorded.origin):
            raise self._block(found, advice=_NOT_REPEATABLE)
        if cause := how_moved(self._sites, found.recorded_sites, found.sites, is_timer=True):
            raise self._block(found, cause)
        self._report("timer", "", history, code)

    def check_side_effect(self, recorded: SideEffectRecorded) -> None:
        """Check a replayed side effect. It has no arguments, so only its call site can differ."""
        if recorded.origin and not self._is_unchanged(recorded.origin):
            found = self._mismatch(recorded, "a side effect", "another side effect")
            before, now = found.recorded_sites, found.sites
            if cause := how_moved(self._sites, before, now, loops=items_reordered):
                raise self._block(found, cause)

    def check_target(self, recorded: Send, workflow_id: str) -> None:
        """Check a replayed signal or cancel that the code now sends to another workflow id."""
        history, code = (f"{recorded.name} to {id!r}" for id in (recorded.workflow_id, workflow_id))
        found = self._mismatch(recorded, history, code)
        if self._is_unchanged(recorded.origin):
            raise self._block(found, advice=_NOT_REPEATABLE)
        if cause := how_moved(self._sites, found.recorded_sites, found.sites):
            raise self._block(found, cause)
        self._report("arguments", recorded.name, history, code)

    def check_call(
        self, recorded: ActivityScheduled | ChildStarted | SignalSent, call: Call
    ) -> None:
        """Check a replayed step whose arguments may differ from the recorded ones."""
        stored = recorded.args, getattr(recorded, "keywords", NO_KEYWORDS)
        unchanged = self._is_unchanged(recorded.origin)
        # Decoding runs the user's validators, which must not draw from the run's random generator.
        compared = self._state.call_read_only("a payload's type", _compare, call, stored, unchanged)
        if compared is None:
            return
        if isinstance(compared, _SetOrder):
            history = show_call(call.name, stored)
            found = self._mismatch(recorded, history, "the same call with a set in another order")
            raise self._block(found, advice=_SORT_THE_SET)
        had, asked, code = compared
        found = self._mismatch(recorded, show_call(call.name, stored), code)
        if unchanged:
            has_option = not isinstance(recorded, SignalSent)
            raise self._block(found, advice=_NOT_REPEATABLE + (_VOLATILE if has_option else ""))
        if self._depends_on_hash_seed and not recorded.origin:
            raise self._block(found, advice=_OTHER_HASH_SEED)
        if cause := how_moved(self._sites, found.recorded_sites, found.sites):
            raise self._block(found, cause)
        # If the loop's items are unchanged, sharing values with another step is a coincidence.
        if not same_items(found.recorded_sites, found.sites):
            self._check_values(found, had, asked)
        self._report("arguments", call.name, found.history, code, (had, asked) if asked else None)

    def _report(
        self,
        kind: Literal["arguments", "timer"],
        name: str,
        had: str,
        code: str,
        canonical: tuple[bytes, bytes] | None = None,
    ) -> None:
        if self._on_difference is not None:
            main = self._state.main
            location = locate(None, self._state.definition, main and main.get_coro())
            self._on_difference(Difference(kind, name, had, code, location, canonical))

    def _is_unchanged(self, origin: str) -> bool:
        return origin.partition(" ")[0] == self._revision

    def _mismatch(
        self,
        recorded: StepCommand | TimerStarted | SideEffectRecorded,
        history: str,
        code: str,
    ) -> _Mismatch:
        before, now = _sites_in(recorded.origin), _sites_in(self.origin())
        return _Mismatch(recorded.step, history, code, before, now)

    def _check_values(self, found: _Mismatch, had: bytes, asked: bytes) -> None:
        """Block if two steps have exchanged arguments. Otherwise remember this step."""
        self._check_repeat(found.step, asked, found.sites)
        earlier = self._by_asked.get(had)
        if earlier and not always_separate(
            earlier.recorded_sites, earlier.sites, found.recorded_sites
        ):
            cause = f"History has that call at step {found.step}, so steps have shifted or swapped."
            raise self._block(earlier, cause)
        self.by_recorded.setdefault(had, found)
        self._by_asked.setdefault(asked, found)

    def _check_repeat(self, step: int, asked: bytes, sites: list[CallSite]) -> None:
        earlier = self.by_recorded.get(asked)
        if earlier and not always_separate(earlier.recorded_sites, earlier.sites, sites):
            cause = f"The code makes that call at step {step}, so steps have shifted or swapped."
            raise self._block(earlier, cause)

    def _block(self, found: _Mismatch, cause: str = "", advice: str = "") -> Exception:
        return self._journal.diverge(found.step, found.history, found.code, cause, advice)


def _compare(
    call: Call, stored: Encoded, key_order_counts: bool
) -> tuple[bytes, bytes, str] | _SetOrder | None:
    """Return None if the call is the recorded one, or else both canonical forms and its text."""
    try:
        encoded = call.encode()
    except PayloadError as error:
        return call.canonical(stored), b"", f"{call.name} with arguments that are refused ({error})"
    if encoded == stored:
        return None
    had, asked = call.canonical(stored), call.canonical(encoded)
    if had != asked:
        # The recorded value may no longer decode, and a user's `__eq__` may raise anything.
        with suppress(Exception):
            had = call.canonical(call.reencode(stored))
            if had != asked and call.decodes_equal(stored, encoded):
                return (
                    _SetOrder() if call.signature and call.signature.may_return_sequence else None
                )
        same = had == asked
    else:
        # A dict that was built from a set has another order, and so may the activity's result.
        same = not key_order_counts or call.as_written(stored) == call.as_written(encoded)
    return None if same else (had, asked, show_call(call.name, encoded))


def _sites_in(origin: str) -> list[CallSite]:
    return [CallSite.parse(site) for site in origin.split(" ")[1:]]
