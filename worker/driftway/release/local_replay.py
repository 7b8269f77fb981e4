"""Replay one run with local code, to find out why it is stuck or has failed."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from driftway.client.timeline import timeline
from driftway.client.views import HistoryEvent, TimelineEntry, utc_time
from driftway.model import events as e
from driftway.model.errors import DefinitionError, UsageError
from driftway.model.exports import Export
from driftway.model.failures import Failure, failure_of
from driftway.model.stacks import Stack
from driftway.model.status import OPEN
from driftway.replay import Blocked, CancelMissed, Deployment, Execution
from driftway.worker.worker import Served, app_of
from driftway.worker.workflows.watchdog import WATCHDOG


class LocalReplay(Struct, frozen=True, kw_only=True):
    """What `replay_locally` found."""

    turns: int
    """How many turns of the history replayed."""
    next_turn: list[TimelineEntry]
    """The events that this code would commit next, if the run has input waiting."""
    stack: Stack
    """Where the tasks wait afterwards. Its `block` is set if this code would block the run."""
    failure: Failure | None
    """The error with which the code fails the run."""


class _SideEffectNotRunError(UsageError):
    """The next turn called `side_effect`, and the caller has not allowed that."""


def _refuse_side_effect(*_: object) -> NoReturn:
    raise _SideEffectNotRunError(
        "The history replays, but the next turn calls side_effect(), whose function would run on "
        "this machine. Allow that with --side-effects, or side_effects=True."
    )


def replay_locally(
    run: Export,
    *served: Served,
    side_effects: bool = False,
    before: Callable[[Execution], None] = lambda execution: None,
    after: Callable[[Execution, LocalReplay], None] = lambda execution, found: None,
) -> LocalReplay:
    """Replay a run, and then take its next turn in memory. No activity runs, and nothing is stored.

    A bug blocks a run in a turn that is never committed, so history alone would not show it. That
    turn calls `side_effect` functions only with `side_effects=True`, and otherwise this raises
    `UsageError`. A debugger uses `before` and `after`, which are called around the replay, while
    the code's frames still exist.

    ```python
    found = replay_locally(await client.run("order-7").export(), orders)
    print(found.stack.block)
    ```
    """
    definitions = app_of(served).definitions
    if (definition := definitions.get(run.type)) is None:
        raise DefinitionError(
            f"Run {run.workflow_id} is of the type {run.type}, which this app does not have. "
            "Give the app that its workers load."
        )
    deployment = Deployment(
        run.compatibility,
        {run.fingerprint or "": run.change_points},
        None if side_effects else _refuse_side_effect,
    )

    def attempt(cancel_first: bool) -> LocalReplay:
        execution = Execution(definition, deployment)
        try:
            before(execution)
            with WATCHDOG:
                found = _replay(run, execution, cancel_first)
            if isinstance(execution.error, _SideEffectNotRunError):
                raise UsageError(str(execution.error))
            after(execution, found)
            return found
        finally:
            execution.discard()

    try:
        return attempt(cancel_first=False)
    except CancelMissed:
        return attempt(cancel_first=True)


def _replay(run: Export, execution: Execution, cancel_first: bool) -> LocalReplay:
    replayed, at, events = 0, time.time(), list[e.Event]()
    with suppress(Blocked):
        for turn in WATCHDOG.each(run.turns, execution):
            execution.replay(turn)
            replayed += 1
        if run.status in OPEN:
            inputs: list[e.Input] = list(run.unread)
            if (start := run.start) is not None:
                definition = execution.definition
                is_activity = definition.activity is not None
                started = run.first_event(start, definition.fingerprint, is_activity)
                inputs[:0] = started, *start.carried
            if execution.reading_inbox:
                inputs.append(e.InboxPageRead(last=True))
            WATCHDOG.watch(execution)
            events = execution.advance(at, inputs, cancel_first=cancel_first)
    WATCHDOG.watch(None)
    names = {
        event.step: event.name
        for turn in run.turns
        for event in turn.events
        if isinstance(event, e.StepCommand)
    }
    failure = execution.failure
    return LocalReplay(
        turns=replayed,
        next_turn=timeline((HistoryEvent(replayed + 1, utc_time(at), x) for x in events), names),
        stack=replace(execution.stack(), replayed=replayed == len(run.turns)),
        failure=None if failure is None else failure_of(failure),
    )
