"""Find a value that a run has already acted on, and that an edit changes before its next use.

A changed argument alone is harmless, because the step keeps what history has. But if the run
charged 45, and the new code believes that it charged 49, then it will refund 49.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.exports import Export
from driftway.model.payloads.serializer import decode_shown
from driftway.release.findings import Problem
from driftway.release.lookahead.explorer import Explorer, Reached
from driftway.release.lookahead.inputs import Doubt, Inputs
from driftway.release.lookahead.places import Place
from driftway.replay import Blocked, Deployment, Difference, Execution
from driftway.worker.workflows.watchdog import WATCHDOG

_SEARCHES = 30
_MOVES = 100
_CURE = (
    "Guard the new value with patched(), so that these runs keep the one that they have used. "
    "If the two may differ, accept this finding."
)

Scalar = str | int | float


class _Change(Struct, frozen=True):
    """One value in a past call, which this build computes differently."""

    call: Difference
    now: Scalar


def reused_changes(
    definition: Definition,
    inputs: Inputs,
    marker: str | None,
    runs: Iterable[tuple[Export, Place]],
) -> Iterator[tuple[Reached, Problem]]:
    """Yield the futures in which a changed value goes to another step, or into the result."""
    searched: set[tuple[Place, frozenset[str]]] = set()
    for run, place in runs:
        changes = _changes_in(run, definition)
        key = place, frozenset(change.call.location for change in changes)
        if not changes or key in searched:
            continue
        if len(searched) == _SEARCHES:
            return
        searched.add(key)
        for reached in Explorer(definition, inputs, marker, _MOVES).explore([run]):
            if (problem := _reuse(reached, changes)) is not None:
                yield reached, problem
                break


def _changes_in(run: Export, definition: Definition) -> list[_Change]:
    differences: list[Difference] = []
    execution = Execution(definition, Deployment(), differences.append)
    with WATCHDOG, suppress(Blocked):  # The main search reports a run that replays only at times.
        try:
            execution.replay_all(WATCHDOG.each(run.turns, execution))
        finally:
            execution.discard()
            WATCHDOG.watch(None)
    return [
        _Change(difference, now)
        for difference in differences
        if difference.canonical is not None
        for now in _replaced(*map(msgspec.json.decode, difference.canonical))
    ]


def _replaced(was: object, now: object) -> Iterator[Scalar]:
    """Yield each value of `now` that stands where `was` has another. An added value is not one."""
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was.keys() & now.keys():
            yield from _replaced(was[key], now[key])
    elif isinstance(was, list) and isinstance(now, list):
        for pair in zip(was, now, strict=False):
            yield from _replaced(*pair)
    elif was != now:
        yield from _scalars(now)


def _scalars(value: object) -> Iterator[Scalar]:
    """Yield the values in some JSON, apart from those so common that a match would be chance."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, Scalar) and value not in ("", 0, 1):
        yield value


def _reuse(reached: Reached, changes: list[_Change]) -> Problem | None:
    # A made-up input is built from the code's constants, so it could equal the value by itself.
    if reached.crash is not None or reached.doubt >= Doubt.MADE_UP:
        return None
    added = reached.run.turns[len(reached.origin.turns) :]
    for event in added[-1].events if added else ():
        match event:
            case e.ActivityScheduled(name=name):
                use, payloads = f"pass it to {name}", [event.args, event.keywords]
            case e.ChildStarted(name=name) | e.SignalSent(name=name):
                use, payloads = f"pass it to {name}", [event.args]
            case e.WorkflowCompleted():
                name, use, payloads = "", "return it", [event.result]
            case _:
                continue
        values = _values_in(payloads)
        # Calling the same step again with the new value is how a new price or text takes effect.
        repeated = {change.now for change in changes if change.call.name == name}
        for change in changes:
            if change.now in values and change.now not in repeated:
                call = change.call
                cause = (
                    f"These runs have called {call.name} with a value that this build computes "
                    f"differently. They will {use} as if they had used the new one."
                )
                type = reached.origin.type
                return Problem(
                    "changed past", type, call.location, cause, _CURE, call.history, call.code
                )
    return None


def _values_in(payloads: list[Raw]) -> set[Scalar]:
    return {value for payload in payloads if payload for value in _scalars(decode_shown(payload))}
