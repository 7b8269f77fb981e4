"""Perform an action on runs: lock them, apply it, and log it, in one transaction."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import anyio
from msgspec import Struct

from driftway.client.connection import Connection
from driftway.client.errors import ActionRefusedError, RunNotFoundError, closed
from driftway.model.envelopes import SealedError
from driftway.model.errors import DriftwayError, SchemaError, UnavailableError
from driftway.model.failures import storable
from driftway.model.ids import new_id
from driftway.model.names import check_name
from driftway.model.operators import operator_of
from driftway.model.status import OPEN
from driftway.store.database import Database
from driftway.store.reads.run_rows import RunRow
from driftway.store.results import Notification
from driftway.store.writes import action_log, actions
from driftway.store.writes.action_log import NewEntry, Note

NOT_ABOUT_ONE_RUN = (UnavailableError, SchemaError, SealedError)
"""The errors that stop an action on many runs. Any other only skips its run."""

_PAUSE_SECONDS = 0.2


class ActionResult(Struct, frozen=True):
    """What an action did to one run.

    ```python
    result = await run.retry()
    print(result.summary, result.undone)
    ```
    """

    summary: str
    """What was done, as text to show. The run's log has the same text."""
    undone: list[str] = []
    """For a retry: the undo and clean-up steps that had already run, whose effects remain."""
    repeated: bool = False
    """An earlier call with the same `request_id` did this, so this call changed nothing."""


class Actor(Struct, frozen=True):
    """Who acts, and the id by which a repeat of their request is recognized."""

    operator: str
    request_id: str | None = None

    @classmethod
    def of(cls, operator: str | None, request_id: str | None = None) -> "Actor":
        id = None if request_id is None else check_name(request_id, "request id")
        return cls(operator_of(operator), id)

    def entry(self, action: str, summary: str, reason: str = "", given: str = "") -> NewEntry:
        note = Note(storable(reason), storable(given))
        return NewEntry(self.request_id or new_id(), self.operator, action, storable(summary), note)


def for_one_call(actor: Actor | None) -> Actor:
    """Fill in the default operator and a new request id, which makes resending safe."""
    actor = actor or Actor.of(None)
    return Actor(actor.operator, actor.request_id or new_id())


class Effect(Struct, frozen=True):
    summary: str
    notifications: Sequence[Notification] = ()
    given: str = ""
    """The values that the operator gave. Unlike `summary`, a payload codec encodes this."""
    undone: Sequence[str] = ()
    descendants: Sequence[str] = ()
    """The other runs that it changed. Their logs get an entry too."""


class Target(Struct, frozen=True):
    """A locked run, and the transaction that holds the lock."""

    run: RunRow
    transaction: Database
    connection: Connection

    def require_open(self) -> None:
        if self.run.status not in OPEN:
            raise closed(self.run.workflow_id)

    def refusal(self, why: str) -> ActionRefusedError:
        error = ActionRefusedError(f"Nothing was done to {self.run.workflow_id}. {why}")
        error.why = why
        return error


class Action(Struct, frozen=True):
    name: str
    apply: Callable[[Target], Awaitable[Effect]]
    reason: str = ""
    runs_per_transaction: int = 1
    """If it is more than one, `apply` must refuse a run before it writes anything."""
    locks_family: bool = False


class _NothingDone(Exception):
    """Rolls back whatever a refused action had written."""


Results = dict[str, ActionResult | DriftwayError]


async def perform(
    connection: Connection, actor: Actor, action: Action, chains: Sequence[str]
) -> Results:
    """Apply the action to each run, in one transaction. Return each one's result or refusal."""
    database = await connection.database()
    deadline = time.monotonic() + database.retry_seconds
    first_try = True
    while True:
        try:
            return await _attempt(connection, database, actor, action, chains, first_try)
        except UnavailableError:
            # If the commit's reply was lost, the next attempt finds the request in the log.
            if time.monotonic() >= deadline:
                raise
        first_try = False
        await anyio.sleep(_PAUSE_SECONDS)


async def _attempt(
    connection: Connection,
    database: Database,
    actor: Actor,
    action: Action,
    chains: Sequence[str],
    first_try: bool,
) -> Results:
    assert actor.request_id is not None
    results: Results = {}
    effects: dict[str, Effect] = {}
    with suppress(_NothingDone):
        async with database.transaction() as transaction:
            rows = await actions.lock(transaction, chains, related=action.locks_family)
            earlier = await action_log.of_request(
                transaction, actor.request_id, action.name, chains
            )
            for chain in chains:
                try:
                    if chain in earlier:
                        results[chain] = ActionResult(earlier[chain], repeated=first_try)
                    elif chain not in rows:
                        raise RunNotFoundError("The run has been pruned.")
                    else:
                        effects[chain] = await action.apply(
                            Target(rows[chain], transaction, connection)
                        )
                except NOT_ABOUT_ONE_RUN:
                    raise
                except DriftwayError as error:
                    results[chain] = error
            if not (effects or earlier):
                raise _NothingDone
            entries = {
                chain: actor.entry(action.name, effect.summary, action.reason, effect.given)
                for chain, effect in effects.items()
            }
            for chain, effect in effects.items():
                summary = f"Went on with the {action.name} of {rows[chain].workflow_id}."
                entry = actor.entry(f"{action.name}_with_parent", summary, action.reason)
                entries |= dict.fromkeys(effect.descendants, entry)
            await action_log.record(transaction, entries)
    for chain, effect in effects.items():
        connection.results.distrust(chain)
        connection.notify(list(effect.notifications))
        results[chain] = ActionResult(effect.summary, list(effect.undone))
    return results
