"""Cancel, signal or repair all the open runs that match a filter."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from driftway.client.connector import Connector
from driftway.client.errors import InboxFullError, RunClosedError, RunNotFoundError
from driftway.client.messages import encode_signal
from driftway.client.run import Run
from driftway.client.views import RunSummary, summary_of
from driftway.model.errors import UsageError
from driftway.model.events import SignalReceived
from driftway.model.limits import SELECTED_RUNS
from driftway.model.payloads.serializer import UNTYPED
from driftway.model.status import OPEN
from driftway.store.batcher import BATCH_MEMBERS
from driftway.store.reads import lists
from driftway.store.reads.lists import RunFilter
from driftway.store.writes import runs


class Tally(Struct, frozen=True):
    """The outcome of an action on a `Selection`."""

    done: int
    skipped: int
    """How many runs had closed since they were selected or, for a repair, were not blocked."""
    full: list[str] = []
    """The ids of the runs that refused the signal because their inbox was full."""


class Selection:
    """The open runs that matched a filter at one moment. Runs that match later are not affected.

    ```python
    late = await client.select(type="Order", attributes={"tenant": "acme"})
    if input(f"Cancel {late.count} runs? ") == "yes":
        await late.cancel("The tenant has left")
    ```
    """

    def __init__(self, connector: Connector, runs: list[RunSummary]) -> None:
        self._connector = connector
        self.runs = runs
        """The newest first."""
        self.count = len(runs)

    def __repr__(self) -> str:
        return f"<Selection of {self.count:,} runs>"

    def only(self, cursors: Container[str]) -> "Selection":
        """Narrow the selection to the runs whose `cursor` is among these, with no I/O."""
        return Selection(self._connector, [run for run in self.runs if run.cursor in cursors])

    async def cancel(self, reason: str = "") -> Tally:
        """Ask each run to stop, as `Run.cancel` does."""
        return await self._each(lambda run: run.cancel(reason))

    async def signal(self, handler: Any, /, *args: object, message_id: str | None = None) -> Tally:
        """Signal each run. With a `message_id`, repeating the call signals no run twice."""
        if isinstance(handler, str):  # Refuse the signal before any run has it.
            name, data = encode_signal(handler, args)
            known_builds = self._connector.connection().known_builds
            for type in sorted({run.type for run in self.runs}):
                await known_builds.check(type, SignalReceived("", name, data))
        return await self._each(lambda run: run.signal(handler, *args, message_id=message_id))

    async def repair(self) -> Tally:
        """Have the workers retry each run that is blocked."""
        connection, done = self._connector.connection(), 0
        for batch in self._batches():
            retried = await runs.retry(await connection.database(), [run.cursor for run in batch])
            connection.notify(retried.notifications)
            done += len(retried.runs)
        return Tally(done, self.count - done)

    def _batches(self) -> Iterator[Sequence[RunSummary]]:
        return (self.runs[n : n + BATCH_MEMBERS] for n in range(0, self.count, BATCH_MEMBERS))

    async def _each(self, send: Callable[[Run[Any]], Awaitable[None]]) -> Tally:
        skipped, full = 0, []
        for batch in self._batches():
            # An open run's cursor is its chain, so a later run that reuses the id is safe.
            sends = [send(Run(self._connector, run.id, UNTYPED, run.cursor)) for run in batch]
            errors = await asyncio.gather(*sends, return_exceptions=True)
            for run, error in zip(batch, errors, strict=True):
                if isinstance(error, RunClosedError | RunNotFoundError):
                    skipped += 1
                elif isinstance(error, InboxFullError):
                    full.append(run.id)
                elif error is not None:
                    raise error
        return Tally(self.count - skipped - len(full), skipped, full)


async def select(connector: Connector, by: RunFilter) -> Selection:
    if by == RunFilter():
        raise UsageError(
            "Give at least one filter. For every running run, give the status running."
        )
    if by.status not in (None, *OPEN):
        raise UsageError(f"Only open runs can be selected. Drop the status {by.status}.")
    database = await connector.database()
    rows = await lists.page(database, replace(by, open=True), None, SELECTED_RUNS + 1)
    if len(rows) > SELECTED_RUNS:
        raise UsageError(
            f"More than {SELECTED_RUNS:,} open runs match, which is the limit. Narrow the filter."
        )
    return Selection(connector, [summary_of(row) for row in rows])
