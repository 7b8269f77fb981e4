"""Act on all the runs that match a filter."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from driftway.client.actions.methods import Actions, repair_action
from driftway.client.actions.performing import (
    Action,
    ActionResult,
    Actor,
    for_one_call,
    perform,
)
from driftway.client.connector import Connector
from driftway.client.errors import (
    ActionRefusedError,
    InboxFullError,
    RunClosedError,
    RunNotFoundError,
)
from driftway.client.messages import encode_signal
from driftway.client.run import Run
from driftway.client.views import RunSummary, summary_of
from driftway.model.errors import UnavailableError, UsageError
from driftway.model.events import SignalReceived
from driftway.model.limits import SELECTED_RUNS
from driftway.model.payloads.serializer import UNTYPED
from driftway.model.status import OPEN, RETRYABLE
from driftway.store.batcher import BATCH_MEMBERS
from driftway.store.reads import lists
from driftway.store.reads.lists import RunFilter
from driftway.store.writes import action_log

_SKIPS_A_MESSAGE = (RunClosedError, RunNotFoundError, InboxFullError)

_Outcome = ActionResult | BaseException | None
_Act = Callable[[Actor, Sequence[RunSummary]], Awaitable[Sequence[_Outcome]]]


@dataclass(frozen=True)
class Tally:
    """The outcome of an action on a `Selection`."""

    done: int
    """How many runs it was done to, counting earlier calls with the same `request_id`."""
    skipped: int
    """How many runs it did not apply to."""
    full: list[str] = field(default_factory=list)
    """The ids of the runs that refused the signal because their inbox was full."""
    reasons: dict[str, list[str]] = field(default_factory=dict, compare=False, repr=False)
    """The ids of the skipped runs, by the reason for skipping them."""
    undone: list[str] = field(default_factory=list, compare=False, repr=False)
    """The ids of the retried runs in which undo or clean-up steps had already run."""


class PartlyDoneError(UnavailableError):
    """Postgres failed during an action on a `Selection`. Each run was changed wholly or not at all.

    ```python
    try:
        await chosen.retry()
    except PartlyDoneError as error:
        await chosen.acting_as(None, request_id=error.request_id).retry()
    ```
    """

    done: int
    """How many runs it is known to have been done to."""
    request_id: str
    """Repeat the action with this id to finish it. No run is then acted on twice."""


class Selection(Actions[Tally]):
    """The runs that matched a filter at one moment. Runs that match later are not affected.

    ```python
    late = await client.select(type="Order", attributes={"tenant": "acme"})
    if input(f"Cancel {late.count} runs? ") == "yes":
        await late.cancel("The tenant has left")
    ```
    """

    def __init__(
        self, connector: Connector, runs: list[RunSummary], actor: Actor | None = None
    ) -> None:
        self._actor = actor
        self._connector = connector
        self.runs = runs
        """The newest first."""
        self.count = len(runs)

    def __repr__(self) -> str:
        return f"<Selection of {self.count:,} runs>"

    def only(self, cursors: Container[str]) -> "Selection":
        """Narrow the selection to the runs whose `cursor` is among these, with no I/O."""
        runs = [run for run in self.runs if run.cursor in cursors]
        return Selection(self._connector, runs, self._actor)

    def acting_as(self, operator: str | None, *, request_id: str | None = None) -> "Selection":
        """Return the same runs, with actions logged under this name. See `Run.acting_as`."""
        return Selection(self._connector, self.runs, Actor.of(operator, request_id))

    async def cancel(self, reason: str = "") -> Tally:
        """Ask each run to stop, as `Run.cancel` does."""
        return await self._send("cancel", lambda run: run.cancel(reason))

    async def terminate(self, reason: str = "") -> Tally:
        """Close each run immediately, as `Run.terminate` does."""
        return await self._send("terminate", lambda run: run.terminate(reason), at_once=4)

    async def signal(self, handler: Any, /, *args: object, message_id: str | None = None) -> Tally:
        """Signal each run. With a `message_id`, repeating the call signals no run twice."""
        if isinstance(handler, str):  # Refuse the signal before any run has it.
            name, data = encode_signal(handler, args)
            known_builds = self._connector.connection().known_builds
            for type in sorted({run.type for run in self.runs}):
                await known_builds.check(type, SignalReceived("", name, data))
        return await self._send(
            "signal", lambda run: run.signal(handler, *args, message_id=message_id)
        )

    async def repair(self) -> Tally:
        """Have the workers retry each run that is blocked."""
        return await self._perform(repair_action())

    async def _perform(self, action: Action) -> Tally:
        async def act(actor: Actor, batch: Sequence[RunSummary]) -> list[_Outcome]:
            chains = [run.cursor for run in batch]
            results = await perform(self._connector.connection(), actor, action, chains)
            return [results[chain] for chain in chains]

        return await self._tally(action.name, act, action.runs_per_transaction)

    async def _send(
        self, name: str, send: Callable[[Run[Any]], Awaitable[None]], at_once: int = BATCH_MEMBERS
    ) -> Tally:
        async def act(actor: Actor, batch: Sequence[RunSummary]) -> Sequence[_Outcome]:
            # A selected run's cursor is its chain, so a later run that reuses the id is safe.
            handle = partial(Run, self._connector, codec=UNTYPED, actor=actor)
            sends = [send(handle(id=run.id, chain=run.cursor)) for run in batch]
            outcomes = await asyncio.gather(*sends, return_exceptions=True)
            for outcome in outcomes:
                if outcome is not None and not isinstance(outcome, _SKIPS_A_MESSAGE):
                    raise outcome
            return outcomes

        return await self._tally(name, act, at_once)

    async def _tally(self, name: str, act: _Act, size: int) -> Tally:
        actor = for_one_call(self._actor)
        assert actor.request_id is not None
        database = await self._connector.database()
        earlier = await action_log.of_request(database, actor.request_id, name)
        runs = [run for run in self.runs if run.cursor not in earlier]
        done, full, undone = len(earlier), [], []
        reasons: dict[str, list[str]] = {}
        for batch in (runs[n : n + size] for n in range(0, len(runs), size)):
            try:
                outcomes = await act(actor, batch)
            except UnavailableError as error:
                raise _partly_done(error, done, self.count, actor.request_id) from error
            for run, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, InboxFullError):
                    full.append(run.id)
                elif isinstance(outcome, BaseException):
                    reasons.setdefault(_why_skipped(outcome), []).append(run.id)
                else:
                    done += 1
                    undone += [run.id] if outcome and outcome.undone else []
        return Tally(done, sum(map(len, reasons.values())), full, reasons, undone)


def _why_skipped(error: BaseException) -> str:
    if isinstance(error, RunClosedError | RunNotFoundError):
        return "It has closed."
    return error.why if isinstance(error, ActionRefusedError) else str(error)


def _partly_done(cause: Exception, done: int, count: int, request_id: str) -> PartlyDoneError:
    error = PartlyDoneError(
        f"Stopped after at least {done:,} of {count:,} runs. {cause} To finish without acting on "
        f"any run twice, repeat this with the request id {request_id}."
    )
    error.done, error.request_id = done, request_id
    return error


async def select(connector: Connector, by: RunFilter) -> Selection:
    if by == RunFilter():
        raise UsageError(
            "Give at least one filter. For every running run, give the status running."
        )
    if by.status not in (None, *OPEN, *RETRYABLE):
        raise UsageError(
            "Only open runs can be selected, or those that failed or timed out. "
            f"Drop the status {by.status}."
        )
    database = await connector.database()
    by = by if by.status in RETRYABLE else replace(by, open=True)
    rows = await lists.page(database, by, None, SELECTED_RUNS + 1)
    if len(rows) > SELECTED_RUNS:
        raise UsageError(
            f"More than {SELECTED_RUNS:,} runs match, which is the limit. Narrow the filter."
        )
    # A run that has been retried leaves an archived copy, which still has the status `failed`.
    return Selection(connector, [summary_of(row) for row in rows if row.key == row.chain])
