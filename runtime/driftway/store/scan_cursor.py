"""Keeping periodic scans of due times cheap while Postgres cannot remove dead rows.

A sweep reads an index from its earliest due time. Postgres normally marks the entries of finished
work as dead on the way, and skips them afterwards. While any old snapshot exists, such as a dump's,
it may not, so each scan would read all the work that has finished since the snapshot was taken.
"""

import time

import msgspec
from msgspec import Struct

from driftway.store.database import Database
from driftway.store.results import Row, call

FULL_SCAN_SECONDS = 120.0
"""How often a bounded scan starts from the beginning anyway. That notices that the old snapshot
has gone. No work waits for it, because the routines keep to `not_before` (scans.sql)."""
_DEAD_ENTRIES = 1000
"""A scan that reads fewer dead entries than this is cheap enough."""
_MARGIN_SECONDS = 1.0
"""A writer may read the clock this long before its transaction shows as running."""


class _Report(Struct, frozen=True):
    """What the routine `scan_report` says about one scan. Times are seconds since the epoch."""

    now: float
    oldest: float | None
    """The earliest due time of any work that the scan saw, or `now`. None if it is unknown."""
    wasted: int
    """How many more index entries it read than a bounded scan would have."""
    running: list[int]
    """The transactions that were in progress."""
    unfinished_from: int
    """No transaction from this id onward had ended. Postgres does not list those."""


class ScanCursor:
    """The earliest due time that one polling loop still has to read.

    There is no bound until two full scans in a row are wasteful. The bound then follows the oldest
    waiting work. A transaction can commit work whose due time is long past, so whenever one ends,
    the bound moves back to the time at which it began.
    """

    def __init__(self) -> None:
        self.turns = "{}"
        """For a sweep: which limit keys are next, as JSON that only order.sql reads."""
        self._scope: object = None
        self._bound: float | None = None
        self._wasteful_scans = 0
        self._full_scan_at = 0.0
        self._began: dict[int, float] = {}
        """When each running transaction began. The highest id stands for all the later ones too."""

    @property
    def bounded(self) -> bool:
        """Whether the next scan may be a bounded one."""
        return self._bound is not None

    @property
    def in_doubt(self) -> bool:
        """Whether to scan again at once, to see if the dead entries that it read are now gone."""
        return self._wasteful_scans == 1

    def since(self, scope: object = None) -> float | None:
        """Return where the next scan starts, or None for a full scan. So does a new `scope`."""
        if scope != self._scope or time.monotonic() >= self._full_scan_at:
            self._scope, self._bound = scope, None
        return self._bound

    def advance(self, rows: list[Row]) -> None:
        """Move the bound, given the rows that the scan returned."""
        [text] = [item for kind, _, item, *_ in rows if kind == "scan"]
        self.turns = next((item for kind, _, item, *_ in rows if kind == "turns"), self.turns)
        report = msgspec.json.decode(text, type=_Report)
        ended = self._earliest_ended(report) - _MARGIN_SECONDS
        oldest = (self._bound or 0.0) if report.oldest is None else report.oldest - _MARGIN_SECONDS
        if self._bound is None:
            wasteful = report.wasted > _DEAD_ENTRIES
            self._wasteful_scans = self._wasteful_scans + 1 if wasteful else 0
            self._full_scan_at = time.monotonic() + FULL_SCAN_SECONDS
        if self._wasteful_scans > 1:
            self._bound = min(oldest, ended)

    def _earliest_ended(self, report: _Report) -> float:
        """Return when the earliest transaction began, of those that ended since the last scan."""
        before = self._began
        unlisted_began = before[max(before)] if before else 0.0
        self._began = {id: before.get(id, unlisted_began) for id in report.running}
        self._began[report.unfinished_from] = before.get(report.unfinished_from, report.now)
        return min((before[id] for id in before.keys() - self._began.keys()), default=report.now)


async def scan(
    database: Database,
    cursor: ScanCursor | None,
    statement: str,
    *args: object,
    scope: object = None,
) -> list[Row]:
    """Call a routine whose last argument is `_since`. With no cursor, the scan is a full one."""
    cursor = cursor or ScanCursor()
    # A lost connection may mean a failover, or a claim whose reply never came. Look at everything.
    rows, _ = await call(database, statement, *args, cursor.since((scope, database.interruptions)))
    cursor.advance(rows)
    return rows
