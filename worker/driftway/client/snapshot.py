"""Several bounded reads of one run, as a page of a user interface needs them."""

from collections.abc import Sequence
from typing import Any

from driftway.client.describe import describe
from driftway.client.handlers import contract_of
from driftway.client.history_pages import (
    FIRST,
    LAST,
    EventPosition,
    HistoryPage,
    read_events,
    with_step_starts,
)
from driftway.client.run import Run
from driftway.client.views import Description, RunSummary, check_limit, summary_of
from driftway.model.contracts import Contract
from driftway.model.errors import UsageError
from driftway.model.ids import run_id_of
from driftway.model.status import Status
from driftway.store.reads import run_rows
from driftway.store.reads.history_pages import HistoryReader
from driftway.store.writes import workers


class RunSnapshot:
    """One run, with its history as it was when `client.admin.snapshot` found it.

    Its reads may run concurrently, and they fetch a very large turn only once between them.

    ```python
    snapshot = await client.admin.snapshot("order-7")
    page = await snapshot.history_page(limit=50)
    while page.earlier:
        page = await snapshot.history_page(page.earlier, limit=50)
    ```
    """

    def __init__(
        self, reader: HistoryReader, handle: Run[Any], last_generation: int, own_marker: str | None
    ) -> None:
        self._reader = reader
        self._own_marker = own_marker
        row = reader.run
        self.summary = summary_of(row)
        """The run, as `Client.list` would return it."""
        self.handle = handle
        """A handle that never reaches a later run that reuses the workflow id."""
        self.turns = row.seq - row.base_seq
        """The number of turns in its history."""
        self.last_generation = last_generation
        """The newest generation of its continue-as-new chain."""
        self.parent_run_id = row.parent and run_id_of(row.parent, row.parent_generation or 0)
        """The run id of its parent, or None."""

    def run_id_of(self, generation: int) -> str:
        """Return the run id of another generation of the same chain."""
        return run_id_of(self._reader.run.chain, generation)

    async def describe(
        self, *, limit: int | None = None, timeline: bool = True, raw_payloads: bool = False
    ) -> Description:
        """Describe the run, as `Run.describe` does.

        `timeline=False` leaves the timeline empty. With `raw_payloads`, arguments and results are
        not decoded, and come as `msgspec.Raw` JSON.
        """
        return await describe(
            self._reader, self._own_marker, limit, with_timeline=timeline, raw_payloads=raw_payloads
        )

    async def contract(self) -> Contract | None:
        """Return the contract of the code that serves the run, or None if none is stored."""
        database = self._reader.database
        return await contract_of(database, self._reader.run, await workers.live(database))

    async def history_page(
        self,
        start: EventPosition | None = None,
        *,
        limit: int = 100,
        backwards: bool = True,
        type: str = "",
        step_starts: bool = True,
    ) -> HistoryPage:
        """Read up to `limit` events that end at `start`, or by default the latest events.

        With `backwards=False` the page begins at `start`, or at the first event. `type` keeps the
        events whose type's name begins with it, such as `Activity` or `TimerFired`. A page of very
        large events may be shorter than `limit`. `step_starts=False` skips the search that fills
        in the page's `step_starts`.
        """
        limit = check_limit(limit, "events")
        start = start or (LAST if backwards else FIRST)
        page = await read_events(self._reader, start, limit, backwards=backwards, type=type)
        return await with_step_starts(self._reader, page) if step_starts else page

    async def child_counts(self) -> dict[Status, int]:
        """Count the run's children by status, the rarest status first."""
        return await run_rows.child_counts(self._reader.database, self._reader.run)

    async def children(
        self, *, limit: int = 100, offset: int = 0, ids: Sequence[str] | None = None
    ) -> list[RunSummary]:
        """List the run's children, or those with these workflow ids.

        Those that have failed or are blocked come first, and those that have completed last.
        """
        if not 0 <= offset < 2**63:
            raise UsageError(f"The offset is {offset}. Give a number of runs, 0 or more.")
        limit = check_limit(limit, "runs")
        rows = await run_rows.children_by_attention(
            self._reader.database, self._reader.run, limit, offset, ids
        )
        return [summary_of(row) for row in rows]
